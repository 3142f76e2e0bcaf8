"""Random primitive graphs against numpy, with a guard page beside every buffer."""

import contextlib
import ctypes
import dataclasses
import functools
import math
import mmap
import random
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from sot.compiler.jit.target import LEVELS, get_host_target
from sot.compiler.program import compile_program
from sot.compiler.schedule import graph_lowering, memory_plan, planner, scheduler, views
from sot.compiler.schedule.attention import AttentionKernel
from sot.compiler.schedule.epilogue import ContractionKernel
from sot.ir.dtype import DType
from sot.ir.primitives import (
    ConvParams,
    PrimitiveGraph,
    Unsupported,
    apply_elementwise,
    compute_contiguous_strides,
    concat,
    require_supported,
    where,
)
from sot.ir.pytree import tree_map
from sot.symbolic.expr import SymbolTable, is_symbolic

KERNEL = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 2)
PAGE = mmap.PAGESIZE
SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 16, 17, 24, 32, 33, 48, 70)
mprotect = ctypes.CDLL(None).mprotect
mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class GuardPageAllocator:
    """Allocates arrays that begin, or end, at an inaccessible page."""

    def __init__(self, at_end, value):
        self.at_end, self.value, self.maps = at_end, value, []

    def allocate_array(self, shape, dtype):
        shape = list(map(self.value, shape))
        size = math.prod(shape) * np.dtype(dtype).itemsize
        pages = -(-size // PAGE) * PAGE
        memory = np.frombuffer(mmap.mmap(-1, pages + 2 * PAGE), DType.UINT8)
        memory[:] = 0xFF  # NaN, for whatever is read before it is written
        for guard_offset in (0, PAGE + pages):
            assert mprotect(memory.ctypes.data + guard_offset, PAGE, 0) == 0
        self.maps.append(memory)
        start = PAGE + (pages - size) * self.at_end
        return memory[start : start + size].view(dtype).reshape(shape)

    def plan_arena(self, uses):
        buffers = {buffer for kernel in uses for buffer in kernel}
        return {b: self.allocate_array([b.size], b.dtype).ctypes.data for b in buffers}, 0


def get_small_cache_target(level):
    """Return a target whose L2 is so small that even these matmuls are blocked."""
    return dataclasses.replace(get_host_target(level), l2_bytes=256)


def run_graph(
    graph,
    inputs,
    outputs,
    level="avx512",
    at_end=True,
    shared_arena=False,
    get_target=get_host_target,
    sizes=None,
    updates=None,
):
    """Return the outputs, then each input of `updates`, or None if the graph fails.

    `inputs` maps each input node to the contents of its memory.
    """
    updates = updates or {}
    value = sizes.evaluate if sizes else int
    allocator = GuardPageAllocator(at_end, value)
    with mock.patch.object(
        memory_plan, "plan_arena", memory_plan.plan_arena if shared_arena else allocator.plan_arena
    ):
        program = compile_program(graph, list(inputs), outputs, get_target(level), updates=updates)
    if sizes and not sizes.satisfy_assumptions():
        return None
    arrays = [allocator.allocate_array(array.shape, array.dtype) for array in inputs.values()]
    for array, source in zip(arrays, inputs.values(), strict=True):
        array[...] = source
    results = [allocator.allocate_array(node.shape, node.dtype) for node in outputs]
    slots = [array.ctypes.data for array in arrays + results]
    slots.append(
        allocator.allocate_array([program.arena_bytes], DType.UINT8).ctypes.data
        if shared_arena
        else 0
    )
    slots.append(0)  # for immediate arguments
    scratch = allocator.allocate_array([program.scratch_bytes], DType.UINT8).ctypes.data
    for launch in program.launches:
        addresses = np.array(
            [slots[slot] + value(offset) for slot, offset in launch.arguments], DType.INT64
        )
        middle = value(launch.task_count) // 2
        for begin, end in [(middle, value(launch.task_count)), (0, middle)][: 1 + bool(middle)]:
            if KERNEL(launch.code.address)(addresses.ctypes.data, scratch, begin, end):
                for array, original in zip(arrays, inputs.values(), strict=True):
                    np.testing.assert_array_equal(array, original)
                return None
    contents = {}
    for node, array in zip(inputs, arrays, strict=True):
        expected = np.array(inputs[node], array.dtype)
        if node in updates:
            shape = list(map(value, node.shape))
            strides = [value(stride) * array.itemsize for stride in node.attrs.strides]
            contents[node] = as_strided(array, shape, strides)
            as_strided(expected, shape, strides)[...] = contents[node]
        np.testing.assert_array_equal(array, expected)  # nothing else was written
    return [result.copy() for result in (*results, *map(contents.get, updates))]


BINARY_OPS = ["add", "sub", "mul", "maximum"]
FUNCTIONS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs,
    "maximum": np.maximum, "minimum": np.minimum, "<": np.less, "where": np.where,
    "max_or_nan": np.maximum, "min_or_nan": np.minimum,
}  # fmt: skip


def interpret_node(node, values):
    operands = [values[operand] for operand in node.operands]
    if node.op in FUNCTIONS:
        return FUNCTIONS[node.op](*operands)
    if node.op in ("constant", "symint"):
        return np.full(node.shape, node.attrs)
    if node.op == "iota":
        return np.arange(node.size)
    if node.op == "table":
        return np.array(node.attrs)
    if node.op == "concat":
        return np.concatenate(operands, node.attrs)
    if node.op == "matmul":
        return operands[0] @ operands[1]
    x = operands[0]
    if node.op == "gather":
        indices = operands[1].clip(0, x.shape[node.attrs] - 1).astype(int)
        return np.take_along_axis(x, indices, node.attrs)
    if node.op == "scatter":
        (kind, axis), result = node.attrs, x.copy()
        indices = list(np.indices(operands[1].shape))
        indices[axis] = operands[1].clip(0, x.shape[axis] - 1).astype(int)
        FUNCTIONS[kind].at(result, tuple(indices), operands[2])
        return result
    if node.op == "update_slice":
        shape, starts, steps = node.attrs
        axes = zip(starts, steps, operands[1].shape, strict=True)
        result = x.copy().reshape(shape)
        result[np.ix_(*(start + step * np.arange(size) for start, step, size in axes))] = operands[
            1
        ]
        return result.reshape(node.shape)
    if node.op == "reduce":
        return FUNCTIONS[node.attrs[0]].reduce(x, node.attrs[1], keepdims=True)
    if node.op == "slice":
        axis, start, step = node.attrs
        return x.take(start + step * np.arange(node.shape[axis]), axis)
    if node.op == "window":
        axis, stride, dilation = node.attrs
        windows = sliding_window_view(x, (node.shape[-1] - 1) * dilation + 1, axis)[..., ::dilation]
        return windows.take(stride * np.arange(node.shape[axis]), axis)
    if node.op == "convolution":
        windows = sliding_window_view(x, operands[1].shape[2], 1)
        return np.einsum("nwck,fck->nwf", windows, operands[1])
    if node.op == "transpose":
        return x.transpose(node.attrs)
    return np.broadcast_to(x, node.shape) if node.op == "broadcast" else x.reshape(node.shape)


class RandomGraph:
    """A graph over small integers, so that every order of evaluation gives the same bits."""

    def __init__(self, rng):
        self.update_weight = rng.choice([1, 1, 12])
        self.rng, self.graph, self.memory, self.values = rng, PrimitiveGraph(), {}, {}
        self.dtype = rng.choice([DType.FLOAT32] * 4 + [DType.FLOAT64, DType.INT64, DType.INT32])
        self.pool = [self.add_first_input()]

    def add_first_input(self):
        return self.add_input([self.rng.choice(SIZES) for _ in range(self.rng.randint(1, 4))])

    def add_input(self, shape):
        rng = self.rng
        if math.prod(shape) > 40_000:
            shape = [min(size, 8) for size in shape]
        order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else None
        order = order or list(range(len(shape)))
        step = rng.choice([1, 1, 1, 1, 2, 5]) if math.prod(shape) else 1
        data = np.random.default_rng(rng.getrandbits(32)).integers(-3, 4, math.prod(shape) * step)
        data = data.astype(self.dtype)[: len(data) - step + 1]
        view = data[::step].reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
        node = self.graph.add_input(
            shape, self.dtype, tuple(s // view.itemsize for s in view.strides)
        )
        self.memory[node], self.values[node] = data, view.astype(DType.FLOAT64)
        return node

    def choose_operand(self, x):
        same = [node for node in self.pool if node.shape == x.shape]
        if self.rng.random() < 0.5:
            return self.rng.choice(same)
        return self.add_input([size if self.rng.random() < 0.7 else 1 for size in x.shape])

    def apply_random_op(self, x):
        rng, graph = self.rng, self.graph
        axis = rng.randrange(x.ndim)
        size, other = x.shape[axis], rng.choice(SIZES)
        factor = rng.choice([n for n in range(1, size + 1) if size % n == 0] or [1])
        start, stride = rng.randrange(size or 1), rng.choice([1, 1, 2, 3, -1, -2])
        count = rng.randint(0 if rng.random() < 0.1 else 1, len(range(size)[start::stride]) or 1)
        axes = [a for a in range(x.ndim) if a == axis or rng.random() < 0.2]
        kind = rng.choice(["add", "add", "max_or_nan", "minimum"])
        return rng.choice([
            *[lambda: apply_elementwise(rng.choice(BINARY_OPS), x, self.choose_operand(x))] * 4,
            lambda: where(x < 1, -x, self.choose_operand(x)),
            lambda: x + graph.add_iota(x.shape[-1], x.dtype),
            lambda: x.cast(DType.INT32).cast(x.dtype),
            lambda: x.transpose(rng.sample(range(x.ndim), x.ndim)),
            lambda: x.reshape((*x.shape[:axis], size // factor, factor, *x.shape[axis + 1 :])),
            lambda: x.reshape((*x.shape[:axis], -1, *x.shape[axis + 2 :])),
            lambda: x.reshape(x.shape[::-1]),
            lambda: x.unsqueeze(axis).broadcast((*x.shape[:axis], 3, *x.shape[axis:])),
            lambda: x.slice(axis, start, count, stride),
            lambda: concat(
                [x, self.add_input(x.replace_size(axis, other)), -x][: rng.randint(2, 3)], axis
            ),
            lambda: concat([x.slice(axis, start, size - start), x] * rng.randint(1, 3), axis),
            lambda: x.pad(axis, rng.randint(0, 2), rng.randint(0, 2), 2),
            lambda: x.pad(axis, 1, 1).slide_window(axis, 3, rng.randint(1, 2)).reduce(kind, [-1]),
            lambda: x.reduce(kind, axes),
            lambda: x - x.reduce(kind, axes),
            lambda: x - x.reduce(kind, [-1]),
            lambda: x.take(
                axis, graph.add_table(rng.choices(range(-1, size + 1), k=other), DType.INT64)
            ),
            lambda: x.gather(axis, self.choose_operand(x).cast(DType.INT32)),
            *[lambda: self.build_scatter(x, axis, other)] * 2,
            *[lambda: self.update_slices(x)] * self.update_weight,
            lambda: x @ self.add_input([x.shape[-1], other]),
            lambda: x @ x.move_axis(-1, -2),
            lambda: self.build_convolution(x, other),
        ])()  # fmt: skip

    def build_scatter(self, x, axis, size):
        """Return a scatter into `x` or of `x`, by whole slices or element by element."""
        rng, other = self.rng, self.add_input(x.replace_size(axis, size))
        base, updates = rng.sample([x, other], 2)
        probability = rng.choice([0, 0.7])
        shape = [
            n if a == axis or rng.random() < probability else 1 for a, n in enumerate(updates.shape)
        ]
        indices = (self.add_input(shape) + 2).cast(DType.INT64)
        require_supported(
            base.replace_size(axis, 1) == updates.replace_size(axis, 1)
            and indices.shape == tuple(shape)
        )
        for _ in range(rng.randint(1, 2)):
            base = base.scatter(axis, indices, updates, rng.choice(["add", "add", "maximum"]))
        return base

    def choose_range(self, size):
        """Return the start, length and step of a slice of an axis of `size` elements."""
        rng = self.rng
        if rng.random() < 0.5:
            return 0, size, 1
        if is_symbolic(size):
            half = size // 2
            return rng.choice([
                (size - 1, 1, 1), (0, 1, 1), (half, size - half, 1), (0, (size + 1) // 2, 2),
                (size - 1, size, -1),
            ])  # fmt: skip
        require_supported(size)
        start, step = rng.randrange(size), rng.choice([1, 1, 1, 1, 2, 3, -1, -2])
        return start, rng.randint(1, len(range(size)[start::step])), step

    def update_slices(self, x):
        """Return `x` after a few writes, of values that may be read from any of its versions."""
        rng, versions = self.rng, [x]
        for _ in range(rng.randint(1, 3)):
            shape = rng.choice([x.shape] * 5 + [(x.size,), x.shape[::-1]])
            starts, sizes, steps = zip(*map(self.choose_range, shape), strict=True)
            part = rng.choice([versions[-1], *versions]).reshape(shape)
            is_aligned = rng.random() < 0.5
            for axis, size in enumerate(sizes):
                start, step = (starts[axis], steps[axis]) if is_aligned else (0, 1)
                part = part.slice(axis, start, size, step)
            value = rng.choice([
                lambda x: x.full_like(2),
                lambda x: x,
                lambda x: x + 1,
                lambda x: x - x.reduce("max_or_nan", [-1]),
                lambda x: self.add_input(x.shape),
                lambda x: x @ self.add_input([x.shape[-1]] * 2),
            ])(part)  # fmt: skip
            require_supported(value.shape == sizes)
            versions.append(versions[-1].update_slice(value, starts, steps, shape))
            if rng.random() < 0.2:  # an old value that is read after the write
                require_supported(part.shape == sizes)
                versions.append(versions[-1].update_slice(-part, starts, steps, shape))
        return versions[-1]

    def choose_updates(self):
        """Return new values for some inputs, and add requirements that hold."""
        rng, updates = self.rng, {}
        for node in self.memory:
            candidates = [x for x in (*self.memory, *self.pool) if x.shape == node.shape]
            if rng.random() < (0.6 if node is self.pool[0] else 0.1):
                updates[node] = rng.choice([candidates[-1], *candidates])
        for node in rng.choices(self.pool, k=rng.choice([0, 0, 1, 2])):
            self.graph.add_requirement(node < 1000)
        return updates

    def build_convolution(self, x, filters):
        if x.ndim != 3 or x.shape[1] < 2:
            raise Unsupported
        weights = self.add_input([filters, x.shape[2], 2])
        if weights.shape[1] != x.shape[2]:
            raise Unsupported
        return x.convolve(weights, (x.shape[1] - 1,), ConvParams((1,), (1,), (0,), 1, False))

    def add_random_node(self):
        x = self.pool[-1] if self.rng.random() < 0.8 else self.rng.choice(self.pool)
        try:
            node = self.apply_random_op(x)
        except Unsupported:
            return
        if (
            node.size <= 100_000
            and node.ndim <= 6
            and abs(self.evaluate(node)).max(initial=0) < 300
        ):
            self.pool.append(node)

    def evaluate(self, node):
        if node not in self.values:
            for operand in node.operands:
                self.evaluate(operand)
            self.values[node] = interpret_node(node, self.values)
        return self.values[node]


def check_random_graph(seed):
    rng = random.Random(seed)
    case = RandomGraph(rng)
    for _ in range(rng.randint(1, 14)):
        case.add_random_node()
    outputs = [case.pool[-1], *rng.choices(case.pool, k=rng.randint(0, 2))]
    level = rng.choice((LEVELS[0], *LEVELS))
    options, updates = (level, rng.random() < 0.7, rng.random() < 0.3), case.choose_updates()
    must_fail = rng.random() < 0.05 and case.pool[-1].size > 0
    if must_fail:
        case.graph.add_requirement(case.pool[-1] > 1000)
    results = run_graph(case.graph, case.memory, outputs, *options, updates=updates)
    assert (results is None) == must_fail
    for node, result in zip([*outputs, *updates.values()], results or (), strict=not must_fail):
        np.testing.assert_array_equal(result, case.evaluate(node), f"seed {seed}")


@settings(max_examples=250, deadline=None, derandomize=True)
@given(st.integers(0, 2**32))
def test_random_graphs_are_exact_and_stay_inside_their_buffers(seed):
    check_random_graph(seed)


def test_plans_for_memory_are_exact_and_stay_inside_their_buffers(monkeypatch, soak):
    monkeypatch.setattr(planner, "_estimate_peak_bytes", lambda *_: math.inf)
    monkeypatch.setattr(planner.memory_plan, "NEGLIGIBLE_BYTES", 0)
    monkeypatch.setattr(planner.liveness, "MIN_FREED_BYTES", -64)
    for seed in range(1000 if soak else 40):
        check_random_graph(seed)
        if seed % 4 == 0:
            check_dynamic_graph(seed)


class SymbolicSizes:
    """Symbols that are compiled at some values and run at others."""

    def __init__(self, rng):
        self.symbols = SymbolTable()
        self.variables = [self.symbols.create_symbol(key, rng.choice(SIZES), 3) for key in range(3)]
        self.values = rng.choices((*SIZES, 101, 129), k=3)

    def evaluate(self, number):
        return (
            self.symbols.compile_evaluator([number])(*self.values)[0]
            if is_symbolic(number)
            else number
        )

    def satisfy_assumptions(self):
        return self.symbols.compile_guard(self.symbols.assumptions)(*self.values)


class RandomDynamicGraph(RandomGraph):
    def __init__(self, rng):
        self.sizes = SymbolicSizes(rng)
        super().__init__(rng)

    def choose_size(self):
        n, m = self.rng.sample(self.sizes.variables, 2)
        return self.rng.choice([n, n, n, n + 1, n + m, n * 2, n * 8, *self.rng.sample(SIZES, 4)])

    def add_input(self, shape):
        concrete = list(map(self.sizes.evaluate, shape))
        require_supported(math.prod(concrete) <= 100_000)
        order = self.rng.sample(range(len(shape)), len(shape)) if self.rng.random() < 0.3 else None
        node = self.graph.add_input(shape, self.dtype, compute_contiguous_strides(shape, order))
        data = np.random.default_rng(self.rng.getrandbits(32)).integers(-3, 4, concrete)
        self.memory[node] = data.transpose(order or range(len(shape))).astype(self.dtype).ravel()
        self.values[node] = data.astype(DType.FLOAT64)
        return node

    def apply_random_op(self, x):
        rng, graph, other = self.rng, self.graph, self.choose_size()
        axis = rng.randrange(x.ndim)
        size, kind = x.shape[axis], rng.choice(["add", "add", "max_or_nan", "minimum"])
        axes = [a for a in range(x.ndim) if a == axis or rng.random() < 0.2]
        node = rng.choice([
            *[lambda: apply_elementwise(rng.choice(BINARY_OPS), x, self.choose_operand(x))] * 3,
            lambda: where(graph.add_iota(x.shape[-1]) < other, x, -x),
            lambda: x.transpose(rng.sample(range(x.ndim), x.ndim)),
            lambda: x.reshape((*x.shape[:axis], -1, *x.shape[axis + 2 :])),
            lambda: x.reshape((*x.shape[:axis], -1, 2, *x.shape[axis + 1 :])),
            lambda: x.reshape(x.shape[::-1]),
            lambda: x.unsqueeze(axis).broadcast((*x.shape[:axis], other, *x.shape[axis:])),
            lambda: x.slice(axis, size // 2, size - size // 2),
            lambda: x.slice(axis, 0, (size + 1) // 2, 2),
            lambda: x.slice(axis, size - 1, rng.choice([1, size]), -1),
            lambda: x.slice(axis, 1, other),
            lambda: concat(
                [x, self.add_input(x.replace_size(axis, other)), -x][: rng.randint(2, 3)], axis
            ),
            lambda: x.pad(axis, rng.choice([0, 1, other]), rng.randint(0, 2), 2),
            lambda: x.reduce(kind, axes),
            lambda: x - x.reduce(kind, axes),
            lambda: x - x.reduce(kind, [-1]),
            lambda: x.take(axis, self.add_input([other]).cast(DType.INT64)),
            lambda: self.build_scatter(x, axis, other),
            *[lambda: self.update_slices(x)] * self.update_weight,
            lambda: x @ self.add_input([x.shape[-1], other]),
            lambda: x @ x.move_axis(-1, -2),
            lambda: self.build_attention(x, other),
            lambda: self.build_convolution(
                self.add_input([other, rng.choice(SIZES), 5]).move_axis(1, 2), 9
            ),
        ])()  # fmt: skip
        require_supported(
            self.sizes.satisfy_assumptions() and self.sizes.evaluate(node.size) <= 100_000
        )
        return node

    def build_attention(self, x, keys):
        scores = x @ self.add_input([*x.shape[:-2], x.shape[-1], keys])
        require_supported(self.sizes.evaluate(scores.size) <= 100_000)
        weights = apply_elementwise("maximum", scores - scores.reduce("max_or_nan", [-1]), -2)
        return weights @ self.add_input([*x.shape[:-2], keys, self.choose_size()])

    def add_random_node(self):
        assumed = len(self.sizes.symbols.assumptions)
        try:
            node = self.apply_random_op(self.pool[-1])
            require_supported(node.ndim <= 6 and abs(self.evaluate(node)).max() < 300)
            self.pool.append(node)
        except Unsupported:
            self.sizes.symbols.rollback_assumptions(assumed)

    def evaluate(self, node):
        if node not in self.values:
            for operand in node.operands:
                self.evaluate(operand)
            shape, attrs = tree_map(self.sizes.evaluate, (node.shape, node.attrs))
            concrete = dataclasses.replace(node, shape=shape, attrs=attrs)
            self.values[node] = interpret_node(concrete, self.values)
        return self.values[node]

    def add_first_input(self):
        while True:
            with contextlib.suppress(Unsupported):
                return self.add_input([self.choose_size() for _ in range(self.rng.randint(1, 4))])


def check_dynamic_graph(seed):
    """Check one dynamic graph, and return whether the compiler's assumptions let it run."""
    rng = random.Random(seed)
    case = RandomDynamicGraph(rng)
    for _ in range(rng.randint(1, 10)):
        case.add_random_node()
    outputs = [case.pool[-1], *rng.choices(case.pool, k=rng.randint(0, 1))]
    options = rng.choice(LEVELS), rng.random() < 0.7, rng.random() < 0.3
    get_target = rng.choice([get_host_target, get_small_cache_target])
    updates = case.choose_updates()
    results = run_graph(case.graph, case.memory, outputs, *options, get_target, case.sizes, updates)
    for node, result in zip([*outputs, *updates.values()], results or (), strict=False):
        np.testing.assert_array_equal(result, case.evaluate(node), f"seed {seed}")
    return results is not None


def test_dynamic_graphs_are_exact_and_stay_inside_their_buffers_at_other_sizes(soak):
    count = 3000 if soak else 80
    assert sum(map(check_dynamic_graph, range(count))) >= count * 0.97


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.FLOAT64])
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"])
def test_functions_are_within_three_ulp(name, dtype, level):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    sizes = np.exp(rng.uniform(np.log(info.smallest_subnormal), np.log(info.max) - 1, 20_000))
    edges = [0.0, math.inf, math.nan, 1.0, info.max, info.tiny, 88.7, 103.9, 709.7, 745.0]
    near_roots = np.outer(np.arange(1, 3000), [211, 60_013]).ravel() * math.pi / 2
    x = np.concatenate(
        [sizes, rng.uniform(0, 6, 20_000), rng.uniform(0, 110, 5000), near_roots, edges]
    )
    graph = PrimitiveGraph()
    node = graph.add_input([2 * len(x)], dtype)
    with np.errstate(all="ignore"):
        x = np.concatenate([x, -x]).astype(dtype)
        exact = np.vectorize(math.erf)(x) if name == "erf" else getattr(np, name)(x.astype("g"))
        rounded = exact.astype(dtype)
    (result,) = run_graph(graph, {node: x}, [apply_elementwise(name, node)], level)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(result[~finite], rounded[~finite])
    assert (abs(result[finite] - exact[finite]) / np.spacing(abs(rounded[finite]))).max() <= 3


@pytest.mark.parametrize("level", LEVELS)
def test_a_power_is_rounded_once(level):
    rng = np.random.default_rng(0)
    edges = [0.0, -0.0, 1.0, -1.0, -2.5, 3.0, 1e-44, 3e38, math.inf, -math.inf, math.nan]
    x, y = (grid.ravel().repeat(16) for grid in np.meshgrid(edges, edges))
    x = np.concatenate([x, np.exp(rng.uniform(-80, 80, 9000))]).astype(DType.FLOAT32)
    y = np.concatenate([y, rng.uniform(-2, 2, 9000)]).astype(DType.FLOAT32)
    graph = PrimitiveGraph()
    base, exponent = (graph.add_input(x.shape, DType.FLOAT32) for _ in range(2))
    (result,) = run_graph(
        graph, {base: x, exponent: y}, [apply_elementwise("pow", base, exponent)], level
    )
    with np.errstate(all="ignore"):
        expected = np.power(x, y, dtype=DType.FLOAT64).astype(DType.FLOAT32)
    np.testing.assert_allclose(result, expected, rtol=2e-7, atol=2e-45)


def test_a_requirement_fails_the_graph_for_any_element():
    graph = PrimitiveGraph()
    x = graph.add_input([37], DType.INT64)
    graph.add_requirement(x > 0)
    assert run_graph(graph, {x: np.ones(37, DType.INT64)}, [x.slice(0, 0, 1)]) is not None
    for index in (0, 20, 36):
        assert run_graph(graph, {x: (np.arange(37) != index) * 1}, [x.slice(0, 0, 1)]) is None


def test_a_long_float32_sum_does_not_drift():
    graph, data = PrimitiveGraph(), np.full(3_000_001, 0.1, DType.FLOAT32)
    x = graph.add_input(data.shape, DType.FLOAT32)
    (total,) = run_graph(graph, {x: data}, [x.sum(0)])
    np.testing.assert_allclose(total, data.astype(DType.FLOAT64).sum(), rtol=2e-7)


def test_thousands_of_operators_need_no_deep_recursion_and_few_kernels():
    graph = PrimitiveGraph()
    x = graph.add_input([19], DType.INT64)
    total = functools.reduce(lambda y, _: y * 3 - x, range(2000), x)
    data = np.arange(19)
    expected = functools.reduce(lambda y, _: y * 3 - data, range(2000), data)
    np.testing.assert_array_equal(run_graph(graph, {x: data}, [total])[0], expected)
    assert (
        len(
            {
                launch.code
                for launch in compile_program(graph, [x], [total], get_host_target()).launches
            }
        )
        < 5
    )


def schedule_graph(graph, outputs, get_target=get_host_target):
    inputs = [node for node in graph.nodes if node.op == "input"]
    return scheduler.schedule_kernels(
        graph_lowering.lower_graph(graph.nodes, inputs, outputs), get_target("avx512")
    )


def test_softmax_is_one_kernel_with_no_temporary_in_the_arena():
    graph = PrimitiveGraph()
    x = graph.add_input([4, 100, 96], DType.FLOAT32)
    weights = apply_elementwise("exp", x - x.reduce("maximum", [-1]))
    program = compile_program(graph, [x], [weights / weights.sum(-1)], get_host_target())
    assert (len(program.launches), program.arena_bytes) == (1, 0)


def test_bias_activation_and_a_split_into_heads_fuse_into_the_matmul():
    graph = PrimitiveGraph()
    x, weight, bias = (
        graph.add_input(shape, DType.FLOAT32) for shape in ([2, 9, 5], [5, 64], [64])
    )
    heads = (
        apply_elementwise("tanh", x @ weight + bias).reshape([2, 9, 2, 32]).transpose([0, 2, 1, 3])
    )
    (kernel,) = schedule_graph(graph, [heads])
    assert isinstance(kernel, ContractionKernel)
    assert [loop_var.extent for loop_var in kernel.loop_vars] == [18, 64]


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(("queries", "keys"), [(37, 97), (150, 128), (1, 150)])
def test_attention_is_one_kernel_unless_its_weights_are_an_output(queries, keys, level):
    case = RandomGraph(random.Random(0))
    case.dtype = DType.FLOAT32
    q, k, v = (case.add_input([2, 3, length, 16]) for length in (queries, keys, keys))
    scores = q @ k.move_axis(-1, -2) * 2 + case.add_input([2, 1, queries, keys])
    weights = apply_elementwise("maximum", scores - scores.reduce("max_or_nan", [-1]), -9)
    weights -= weights.sum(-1)
    output = (weights @ v).transpose([0, 2, 1, 3]).reshape([2, queries, 48])
    for outputs, is_fused in (([output], True), ([output, weights], False)):
        kinds = set(map(type, schedule_graph(case.graph, outputs, get_small_cache_target)))
        assert (kinds == {AttentionKernel}) == is_fused
        result = run_graph(
            case.graph, case.memory, outputs, level, get_target=get_small_cache_target
        )[0]
        np.testing.assert_array_equal(result, case.evaluate(output))


def test_attention_with_shared_heads_is_one_kernel():
    case = RandomGraph(random.Random(0))
    case.dtype = DType.FLOAT32
    q = case.add_input([50, 2, 3, 16]).transpose([1, 2, 0, 3])
    k, v = (case.add_input([2, 1, 100, 16]).broadcast([2, 3, 100, 16]) for _ in range(2))
    scores = q @ k.move_axis(-1, -2)
    output = apply_elementwise("maximum", scores - scores.reduce("max_or_nan", [-1]), -9) @ v
    assert list(map(type, schedule_graph(case.graph, [output], get_small_cache_target))) == [
        AttentionKernel
    ]
    result = run_graph(case.graph, case.memory, [output], get_target=get_small_cache_target)[0]
    np.testing.assert_array_equal(result, case.evaluate(output))


@pytest.mark.parametrize("is_before_second_matmul", [False, True])
def test_attention_reads_its_keys_before_they_are_overwritten(is_before_second_matmul):
    case = RandomGraph(random.Random(0))
    case.dtype = DType.FLOAT32
    q, k, v = (case.add_input([2, length, 16]) for length in (20, 100, 100))
    scores = q @ k.move_axis(-1, -2)
    weights = apply_elementwise("maximum", scores - scores.reduce("max_or_nan", [-1]), -9)
    result = None if is_before_second_matmul else weights @ v
    updates = {k: k.update_slice(k.graph.add_constant(9, k.dtype, (2, 1, 16)), (0, 7, 0))}
    output = (result or weights @ v) + 1
    actual, _ = run_graph(
        case.graph, case.memory, [output], get_target=get_small_cache_target, updates=updates
    )
    np.testing.assert_array_equal(actual, case.evaluate(output))


def test_shared_heads_are_not_copied():
    case = RandomGraph(random.Random(0))
    case.dtype = DType.FLOAT32
    q, k = case.add_input([2, 6, 1, 16]), case.add_input([2, 2, 16, 33])
    scores = views.build_grouped_matmul(
        q, k.unsqueeze(2).broadcast([2, 2, 3, 16, 33]).reshape([2, 6, 16, 33])
    )
    assert len(schedule_graph(case.graph, [scores])) == 1
    expected = case.evaluate(q) @ case.evaluate(k).repeat(3, 1)
    np.testing.assert_array_equal(run_graph(case.graph, case.memory, [scores])[0], expected)
