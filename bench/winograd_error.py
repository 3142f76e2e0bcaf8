"""Prints the error of a 3 x 3 convolution, eager and native, on inputs of a large dynamic range."""

import numpy as np
import paddle

import sot


def convolve(image, weight):
    return paddle.nn.functional.conv2d(image, weight, padding=1)


def run_in_dtype(function, image, weight, dtype):
    tensors = (paddle.to_tensor(array.astype("float32").astype(dtype)) for array in (image, weight))
    return function(*tensors).numpy()


def create_cases():
    random = np.random.RandomState(0)
    image, weight = random.randn(1, 64, 32, 32), random.randn(64, 64, 3, 3) / 24
    masked_weight = weight * np.array([0, 1, 1])[:, None]

    def replace_pixels(index, value):
        result = image.copy()
        result[index] = value
        return result

    pixel, block = np.s_[0, :, 10, 10], np.s_[0, 0, 10:12, 10:12]
    scales = np.exp(5 * random.randn(32, 32))
    return {
        "Normal inputs and weights": (image, weight),
        "Pixels scaled by `exp(5 * normal)`": (image * scales, weight),
        "One pixel of 1e8": (replace_pixels(pixel, 1e8), weight),
        "One pixel of 1e4, and a filter row of zeros": (replace_pixels(pixel, 1e4), masked_weight),
        "One pixel of 1e8, and a filter row of zeros": (replace_pixels(pixel, 1e8), masked_weight),
        "Filter columns scaled by 1, 1e-6 and 1e6": (image, weight * [1, 1e-6, 1e6]),
        "Four inputs of 3e38, which overflow the transform": (
            replace_pixels(block, 3e38),
            weight / 1000,
        ),
    }


def main():
    compiled = sot.symbolic_translate(convolve, executor="native")
    print("| Case | Eager | `native` | `native`, in the 2-norm |\n|---|---|---|---|")
    for name, (image, weight) in create_cases().items():
        expected = run_in_dtype(convolve, image, weight, "float64")
        magnitude = run_in_dtype(convolve, abs(image), abs(weight), "float64")
        errors = [
            abs(run_in_dtype(f, image, weight, "float32") - expected) for f in (convolve, compiled)
        ]
        columns = [(error / magnitude).max() for error in errors]
        columns.append(np.linalg.norm(errors[1]) / np.linalg.norm(expected))
        print(f"| {name} | " + " | ".join(f"{column:.1e}" for column in columns) + " |")


if __name__ == "__main__":
    main()
