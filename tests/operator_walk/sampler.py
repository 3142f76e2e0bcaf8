"""Draws the shapes, dtypes, values and layouts of one call's tensors."""

import math
from dataclasses import dataclass

import numpy as np

FLOAT_DTYPES = ("float32", "float32", "float64")
INTEGER_DTYPES = ("int32", "int64", "int32", "int64", "uint8", "int8", "int16", "bool")
LAYOUTS = ("contiguous",) * 5 + ("transposed", "stepped", "reversed")
BREAKPOINTS = (0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, 2.5, 3.0, -3.0, 6.0, 8.0, 20.0)
SPECIAL_VALUES = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 1e-20, 100.0, -100.0)
EXTREME_VALUES = (3e30, -3e30, 1000.0, 1e-30, 2.0**29, 2.0**31)


@dataclass(eq=False)
class TensorSpec:
    name: str
    values: np.ndarray
    layout: str = "contiguous"
    requires_grad: bool = False

    def __repr__(self):
        return self.name

    @property
    def shape(self):
        return list(self.values.shape)

    @property
    def ndim(self):
        return self.values.ndim


class Sampler:
    def __init__(self, random):
        self.random = random
        self.rng = np.random.default_rng(random.getrandbits(32))
        self.tensors = []
        self.float_dtype = self.choose(*FLOAT_DTYPES)
        self.dtype = self.choose(*INTEGER_DTYPES) if self.flip(0.25) else self.float_dtype
        self.distribution = self.choose("normal", "normal", "breakpoints", "special", "zeros")
        self.derivative_order = self.choose(0, 0, 0, 1, 1, 2)
        self.allows_empty = self.flip(0.1)
        self.is_elementwise = False

    def choose(self, *options):
        return self.random.choice(options)

    def flip(self, probability=0.5):
        return self.random.random() < probability

    def draw_integer(self, low, high):
        return self.random.randint(low, high)

    def draw_integers(self, count, low, high):
        return [self.draw_integer(low, high) for _ in range(count)]

    def draw_float(self):
        return self.choose(0.0, 1.0, -1.0, 0.5, -0.5, 0.1, -0.3, 1.7, 2.0, 3.0)

    def draw_number(self):
        if self.flip(0.2):
            return self.choose(True, False, -0.0, math.inf, math.nan, 300, 2**24 + 1, 2**40, 1e40)
        return self.draw_float() if self.flip() else self.draw_integer(-3, 5)

    def draw_dtype(self):
        return self.choose(*FLOAT_DTYPES, *INTEGER_DTYPES)

    def draw_size(self):
        if self.allows_empty and self.flip(0.4):
            return 0
        return self.choose(16, 35) if self.flip(0.06) else self.choose(1, 1, 2, 3, 3, 4, 5, 9)

    def draw_shape(self, min_rank=0, max_rank=3):
        rank = max(self.draw_integer(min_rank, max_rank), self.draw_integer(min_rank, max_rank))
        return [self.draw_size() for _ in range(rank)]

    def draw_broadcastable_shape(self, shape):
        if self.flip():
            return list(shape)
        return [self.choose(1, size) for size in shape[self.draw_integer(0, len(shape)) :]]

    def draw_axis(self, rank):
        return self.draw_integer(-max(rank, 1), max(rank, 1) - 1)

    def draw_axis_list(self, rank):
        axes = self.random.sample(range(rank), self.draw_integer(0, rank))
        return [axis - rank * self.flip() for axis in axes]

    def draw_axes(self, rank):
        return self.choose(None, self.draw_axis(rank), self.draw_axis_list(rank))

    def draw_tensor(self, shape=None, dtype=None):
        """Return a new tensor, or sometimes an earlier one that has this `shape` and `dtype`."""
        shape, dtype = self.draw_shape() if shape is None else list(shape), dtype or self.dtype
        for tensor in self.tensors:
            if (tensor.shape, tensor.values.dtype) == (shape, dtype) and self.flip(0.15):
                return tensor
        return self.add_tensor(self._draw_values(shape, dtype))

    def draw_floats(self, shape=None):
        return self.draw_tensor(shape, self.float_dtype)

    def draw_optional_floats(self, shape):
        return self.draw_floats(shape) if self.flip(0.7) else None

    def draw_probabilities(self, shape):
        values = np.where(self.rng.random(shape) < 0.2, self.flip(), self.rng.random(shape))
        return self.add_tensor(values.astype(self.float_dtype))

    def draw_indices(self, shape, size, dtype=None):
        low = -size if self.flip(0.25) else 0
        values = self.rng.integers(low, max(size, 1), shape)
        return self.add_tensor(values.astype(dtype or self.choose("int32", "int64")))

    def draw_scalar_tensor(self, value, dtype=None):
        values = np.full(self.choose([], [1]), value).astype(dtype or self.dtype)
        return self.add_tensor(values)

    def add_tensor(self, values):
        values = np.asarray(values)
        layout = self.choose(*LAYOUTS) if values.ndim and values.size else "contiguous"
        requires_grad = values.dtype.kind == "f" and self.derivative_order > 0 and self.flip(0.85)
        self.tensors.append(TensorSpec(f"t{len(self.tensors)}", values, layout, requires_grad))
        return self.tensors[-1]

    def _draw_values(self, shape, dtype):
        rng = self.rng
        if dtype == "bool":
            return rng.random(shape) < 0.6
        if "int" in dtype:
            # Not the minimum: dividing it by -1 raises SIGFPE in Paddle's kernels.
            maximum = np.iinfo(dtype).max
            values = rng.integers(-9, 10, shape)
            outliers = (maximum, -maximum, maximum // 3, min(2**24 + 1, maximum))
        else:
            values = rng.normal(0, 1.5, shape)
            outliers = SPECIAL_VALUES + EXTREME_VALUES * self.is_elementwise
        if self.distribution == "normal":
            return np.asarray(values).astype(dtype)
        outliers, fraction = {
            "special": (outliers, 0.5 if self.is_elementwise else 0.15),
            "breakpoints": (BREAKPOINTS, 0.7),
            "zeros": ((-0.0, -0.0, -0.0, 0.0), self.choose(0.5, 1)),
        }[self.distribution]
        replacements = np.asarray(rng.choice(outliers, shape)).astype(np.asarray(values).dtype)
        return np.where(rng.random(shape) < fraction, replacements, values).astype(dtype)
