"""Time the generated kernels against the measured FLOP peak of one core.

    python -m bench.kernels [matmul] [convolution] [--level avx2] [--weights-mb 12]

Weights rotate through copies that fill `--weights-mb`, so that, like a model's, they are not
resident in L1 or L2.
"""

from __future__ import annotations

import argparse
import ctypes
import dataclasses
import math
import mmap
import time

import numpy as np

from sot.compiler import kernels
from sot.compiler.codegen.builder import IRBuilder
from sot.compiler.jit import linker
from sot.compiler.jit.target import LEVELS, get_host_target
from sot.ir.dtype import DType
from sot.ir.primitives import compute_contiguous_strides

# batch, rows, columns, depth, which operands are transposed
MATMULS = [
    (1, 1, 256, 256, ""), (1, 1, 768, 256, ""), (1, 1, 1000, 1024, ""), (1, 1, 1536, 576, ""),
    (1, 1, 4096, 576, "b"), (2 * 2, 1, 65, 64, "b"), (1, 2, 1024, 576, ""),
    (1, 8, 128, 128, ""), (1, 8, 768, 768, ""), (1, 8, 768, 768, "b"), (1, 16, 768, 768, ""),
    (1, 32, 1024, 1024, ""), (1, 32, 576, 96, "b"), (16, 64, 64, 64, "b"), (8, 128, 64, 128, ""),
    (1, 256, 256, 256, ""), (1, 256, 1024, 256, ""), (1, 256, 256, 1024, ""),
    (1, 256, 256, 1024, "b"), (1, 256, 1024, 256, "a"), (1, 197, 2304, 768, ""),
    (1, 2048, 72, 16, "b"), (1, 1024, 1024, 1024, ""), (1, 1024, 1024, 1024, "a"),
]  # fmt: skip


# images, input channels, output channels, groups, input size, window, stride
CONVOLUTIONS = [
    (2, 3, 64, 1, 128, 7, 2), (2, 64, 64, 1, 32, 3, 1), (2, 64, 128, 1, 32, 3, 2),
    (2, 64, 128, 1, 32, 1, 2), (2, 128, 128, 1, 16, 3, 1), (2, 256, 256, 1, 8, 3, 1),
    (2, 512, 512, 1, 4, 3, 1), (1, 64, 64, 1, 224, 3, 1), (1, 256, 256, 1, 14, 3, 1),
    (1, 512, 512, 1, 7, 3, 1), (1, 64, 256, 1, 56, 1, 1), (1, 2048, 512, 1, 7, 1, 1),
    (1, 128, 32, 1, 28, 3, 1), (1, 128, 128, 32, 56, 3, 1), (1, 512, 512, 32, 14, 3, 1),
    (2, 3, 16, 1, 128, 3, 2), (2, 16, 16, 16, 64, 3, 2), (2, 88, 88, 88, 16, 3, 1),
    (2, 240, 240, 240, 8, 5, 1), (2, 576, 576, 576, 4, 5, 1), (1, 144, 144, 144, 56, 3, 1),
    (1, 96, 96, 96, 112, 3, 2), (2, 88, 24, 1, 16, 1, 1), (2, 240, 40, 1, 8, 1, 1),
    (2, 576, 96, 1, 4, 1, 1), (2, 576, 144, 1, 1, 1, 1),
]  # fmt: skip


def allocate_random(count):
    """Return `count` random floats on normal pages, like Paddle's. NumPy requests huge pages."""
    memory = np.frombuffer(mmap.mmap(-1, 4 * count, mmap.MAP_PRIVATE), DType.FLOAT32)
    return np.random.default_rng(0).random(out=memory, dtype=DType.FLOAT32)


def time_kernel(builder, x, weights, out, copies=1):
    """Return the minimum seconds per call of the kernel, rotating through `copies` of weights."""
    code, driver = (
        linker.compile_kernel(builder.render_module(), builder.target),
        IRBuilder(builder.target),
    )
    pointers = [driver.add_pointer_argument(DType.FLOAT32) for _ in range(4)]
    slots, trip_count = driver.allocate_scratch(DType.INT64, 3), driver.add_size_argument()
    with driver.for_range(0, trip_count) as iteration:
        call_pointers = (
            pointers[0],
            pointers[1] + iteration % copies * (weights.size // copies),
            pointers[2],
        )
        for index, pointer in enumerate(call_pointers):
            driver.emit_line(f"store ptr {pointer.text}, ptr {(slots + index).text}")
        callee = driver.emit_pinned(f"inttoptr i64 {code.address} to ptr", DType.INT64, 1).text
        operands = f"ptr {slots.text}, ptr {pointers[3].text}, i64 0, i64 {builder.task_count}"
        driver.emit_line(f"call i32 {callee}({operands})")
    driver_code = linker.compile_kernel(driver.render_module(), builder.target)
    run = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(driver_code.address)
    buffers, driver_scratch = (
        (x, weights, out, allocate_random(builder.scratch_bytes // 4 + 1)),
        allocate_random(16),
    )

    def time_calls(count):
        arguments = np.array([buffer.ctypes.data for buffer in buffers] + [count])
        start = time.thread_time()
        run(arguments.ctypes.data, driver_scratch.ctypes.data)
        return (time.thread_time() - start) / count

    call_seconds = time_calls(copies)
    count = copies * math.ceil(1e-3 / call_seconds / copies)
    return min(time_calls(count) for _ in range(min(30, 3 + int(0.1 / call_seconds / count))))


def measure_peak_flops(target):
    builder, lanes, steps = IRBuilder(target), target.get_lane_count(DType.FLOAT32), 100_000
    x, _, out = (builder.add_pointer_argument(DType.FLOAT32) for _ in range(3))
    sums = [builder.allocate_variable(builder.load(x + i, lanes)) for i in range(12)]
    factor = builder.load(x, lanes)
    with builder.for_range(0, steps):
        for accumulator in sums:
            accumulator.store(builder.fma(factor, factor, accumulator.load()))
    for i, accumulator in enumerate(sums):
        builder.store(out + i * lanes, accumulator.load())
    return (
        2
        * 12
        * lanes
        * steps
        / time_kernel(builder, allocate_random(256), allocate_random(16), allocate_random(256))
    )


def emit_matmul_case(builder, x, weights, out, case):
    """Emit `case`, and return its FLOP count and the sizes of its three buffers."""
    batch, rows, columns, depth, transposed = case
    a = kernels.StridedArray(x, (rows * depth, *((1, rows) if "a" in transposed else (depth, 1))))
    b_strides = (1, depth) if "b" in transposed else (columns, 1)
    b = kernels.StridedArray(weights, (depth * columns, *b_strides))
    shape = (batch, rows, columns)
    kernels.emit_matmul(builder, shape, depth, a, b, make_store_epilogue(builder, out, shape))
    return (
        2 * math.prod(shape) * depth,
        batch * rows * depth,
        batch * depth * columns,
        math.prod(shape),
    )


def make_conv_problem(case):
    images, inputs, outputs, groups, size, window, stride = case
    geometry = (size, (size - 1) // stride + 1, window, stride, 1, window // 2)
    return kernels.ConvProblem(images, inputs, outputs, groups, *((n, n) for n in geometry))


def make_image_array(x, conv):
    shape = (conv.batch_size, *conv.input_size, conv.in_channels)
    strides = compute_contiguous_strides(shape)
    if conv.in_channels == 3:  # a network's input is channels-first
        strides = [strides[0], shape[2], 1, shape[1] * shape[2]]
    return kernels.StridedArray(x, strides)


def emit_conv_problem(builder, x, weights, out, conv):
    epilogue = make_store_epilogue(builder, out, (conv.pixel_count, conv.out_channels))
    kernels.emit_convolution(builder, conv, make_image_array(x, conv), weights, epilogue)
    return count_inputs(conv), count_weights(conv), conv.pixel_count * conv.out_channels


def count_inputs(conv):
    return conv.batch_size * math.prod(conv.input_size) * conv.in_channels


def count_weights(conv):
    return conv.out_channels * conv.group_in_channels * conv.tap_count


def emit_convolution_case(builder, x, weights, out, case):
    conv = make_conv_problem(case)
    return 2 * conv.multiply_count, *emit_conv_problem(builder, x, weights, out, conv)


def emit_input_gradient_case(builder, x, weights, out, case):
    conv = make_conv_problem(case)
    transposed = dataclasses.replace(
        conv,
        in_channels=conv.out_channels,
        out_channels=conv.in_channels,
        input_size=conv.output_size,
        output_size=conv.input_size,
        transposed=True,
    )
    return 2 * conv.multiply_count, *emit_conv_problem(builder, x, weights, out, transposed)


def emit_weight_gradient_case(builder, x, gradient, out, case):
    conv = make_conv_problem(case)
    output_gradient = kernels.StridedArray(gradient, (conv.out_channels, 1))
    epilogue = make_store_epilogue(
        builder, out, (conv.out_channels, conv.group_in_channels * conv.tap_count)
    )
    kernels.emit_weight_gradient(
        builder, conv, make_image_array(x, conv), output_gradient, epilogue
    )
    return (
        2 * conv.multiply_count,
        count_inputs(conv),
        conv.pixel_count * conv.out_channels,
        count_weights(conv),
    )


def make_store_epilogue(builder, out, shape):
    result = kernels.StridedArray(out, compute_contiguous_strides(shape))
    return lambda value, index, mask: builder.store(result.get_address(*index), value, mask)


def measure_case(target, emit, case, weight_bytes):
    """Return the seconds per call, the FLOP count and the compile seconds of `case`."""
    start, builder = time.thread_time(), IRBuilder(target)
    pointers = [
        builder.add_pointer_argument(DType.FLOAT32, constant) for constant in (True, True, False)
    ]
    flops, x, weights, out = emit(builder, *pointers, case)
    code = linker.compile_kernel(builder.render_module(), target)  # noqa: F841
    compile_seconds = time.thread_time() - start
    copies = max(1, min(weight_bytes // (4 * weights), int(4e9 / flops)))
    weights = -(-weights // 16) * 16
    return (
        time_kernel(
            builder,
            allocate_random(x),
            allocate_random(weights * copies),
            allocate_random(out),
            copies,
        ),
        flops,
        compile_seconds,
    )


SUITES = {
    "matmul": (emit_matmul_case, MATMULS),
    "convolution": (emit_convolution_case, CONVOLUTIONS),
    "input_gradient": (emit_input_gradient_case, CONVOLUTIONS[1:]),
    "weight_gradient": (emit_weight_gradient_case, CONVOLUTIONS),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=list(SUITES))
    parser.add_argument("--level", choices=LEVELS, default=LEVELS[0])
    parser.add_argument("--weights-mb", type=int, default=12)
    options = parser.parse_args()
    target = get_host_target(options.level)
    peak_flops = measure_peak_flops(target)
    print(f"{target.level}: peak {peak_flops / 1e9:.0f} GFLOPS")
    for suite in options.suites:
        emit, cases = SUITES[suite]
        print(f"{suite:48} {'µs':>9} {'GFLOPS':>7} {'of peak':>7} {'compile ms':>10}")
        for case in cases:
            seconds, flops, compile_seconds = measure_case(
                target, emit, case, options.weights_mb << 20
            )
            rate = flops / seconds
            figures = f"{seconds * 1e6:9.1f} {rate / 1e9:7.1f} {rate / peak_flops:7.0%}"
            print(f"{case!s:48} {figures} {compile_seconds * 1e3:10.0f}")


if __name__ == "__main__":
    main()
