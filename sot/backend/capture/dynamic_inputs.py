"""Decides which sizes and strides of an input tensor are symbols, and guards the others."""

from __future__ import annotations

import operator
from functools import partial, update_wrapper

from sot._core.sizes import ShapePattern, get_size, get_stride
from sot.backend.paddle_api import internals
from sot.backend.paddle_api.internals import DLPACK
from sot.guards.sources import Source
from sot.ir.function_graph import TensorMeta
from sot.ir.primitives import compute_contiguous_strides
from sot.ir.pytree import has_contiguous_strides
from sot.symbolic.expr import get_hint, is_symbolic
from sot.symbolic.shape_env import ShapeEnv

_get_size = update_wrapper(partial(get_size, DLPACK), get_size)
_get_stride = update_wrapper(partial(get_stride, DLPACK), get_stride)


def make_pattern(meta: TensorMeta, is_contiguous: bool = False) -> ShapePattern:
    """Return a predicate for `meta`, in which a symbolic size matches any positive size.
    It ignores strides unless `is_contiguous`."""
    sizes = [None if is_symbolic(size) else size for size in meta.shape]
    return ShapePattern(DLPACK, sizes, meta.dtype, meta.stop_gradient, meta.is_leaf, is_contiguous)


def make_dynamic_meta(env: ShapeEnv, source: Source, meta: TensorMeta) -> TensorMeta | None:
    """Return `meta` with a `SymInt` for each of the sizes and strides that change between calls, or
    None if there are none. The caller guards its `make_pattern`; this guards non-contiguous
    strides."""
    scalars = env.scalars
    guards, axes = scalars.guards, range(len(meta.shape))
    sizes = [
        guards.apply_function(_get_size, source, guards.get_constant_source(axis)) for axis in axes
    ]
    if scalars.allows_dynamic_graph and scalars.trusts_declarations:
        for axis in scalars.dynamic_axes.get(source.name) or internals.get_marked_axes(source.obj):
            if -len(sizes) <= axis < len(sizes):
                scalars.mark_dynamic(sizes[axis])
    strided_axes = () if has_contiguous_strides(meta) else axes
    strides = [
        guards.apply_function(_get_stride, source, guards.get_constant_source(axis))
        for axis in strided_axes
    ]
    changed = {number for number in (*sizes, *strides) if scalars.has_changed(number)}
    if not (changed and scalars.allows_dynamic_graph):
        return None
    shape = tuple(env.create_size(size) if size in changed else size.obj for size in sizes)
    if not strides:
        return meta._replace(shape=shape, strides=compute_contiguous_strides(shape))
    return meta._replace(shape=shape, strides=_make_strides(env, shape, strides, changed))


def _make_strides(
    env: ShapeEnv, shape: tuple[int, ...], sources: list[Source], changed: set[Source]
) -> tuple[int, ...]:
    """Return each stride as the span of an inner axis, or else as a symbol or a constant."""
    scalars, strides, spans = env.scalars, {}, dict[int, int]()
    for axis in sorted(range(len(shape)), key=lambda axis: (abs(sources[axis].obj), -axis)):
        source = sources[axis]
        stride = spans.get(source.obj, source.obj)
        if source in changed and not is_symbolic(stride):
            stride = env.create_symbol(source)
        scalars.guard_relation(operator.eq, scalars.get_value(source), env.to_value(stride))
        strides[axis], span = stride, stride * shape[axis]
        spans[get_hint(span)] = span
    return tuple(strides[axis] for axis in range(len(shape)))
