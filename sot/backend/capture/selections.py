"""Operators such as `nonzero`, whose results have sizes that depend on the values of a tensor."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from sot.backend.capture.probe import Call, OutputMeta, probe_call
from sot.backend.ops import get_op
from sot.diagnostics.reasons import GraphBreak, Reason
from sot.ir.dtype import DType
from sot.ir.function_graph import UNKNOWN_META, TensorMeta, Variable
from sot.ir.primitives import compute_contiguous_strides
from sot.ir.pytree import find_variables, tree_leaves
from sot.symbolic.expr import get_hint, is_symbolic
from sot.symbolic.shape_env import ShapeEnv

_MAX_SELECTOR_SIZE = 1 << 22  # elements; a larger one is not worth probing twice
_MIN_LARGE_WEIGHT_SIZE = 1 << 12  # elements


def find_selector(call: Call) -> Variable | None:
    """Return the one tensor whose values decide how much `call` selects, if it can be probed."""
    if get_op(call.name).selection_examples is None or find_variables(call.kwargs):
        return None
    tensors = get_op(call.name).get_shape_operands(call.args, call.kwargs)
    is_index = call.name == "Tensor.__getitem__"
    if not tensors or (is_index and [tensor.meta.dtype for tensor in tensors] != [DType.BOOL]):
        return None
    meta = tensors[-1].meta
    return (
        tensors[-1] if 1 < meta.size < _MAX_SELECTOR_SIZE and meta.dtype != DType.BFLOAT16 else None
    )


def probe_selection(
    call: Call, key: Hashable, selector: Variable, grad_enabled: bool
) -> tuple[Any, dict[OutputMeta, list[bool]]]:
    """Return the result of `call` when it selects all that it can, and for each tensor in that
    result, which axes have another size when it selects one element."""
    positions = np.arange(selector.meta.size).reshape(selector.meta.shape)
    build_examples = get_op(call.name).selection_examples
    assert build_examples is not None
    examples = build_examples(positions)
    largest, smallest = (
        probe_call(call, key, {selector: values.astype(selector.meta.dtype)}, grad_enabled).result
        for values in examples
    )
    selected_axes = {}
    for large, small in zip(tree_leaves(largest), tree_leaves(smallest), strict=True):
        if type(large) is OutputMeta:
            if not _is_new_tensor(large, small):
                raise make_unbacked_break(call)
            sizes = zip(large.meta.shape, small.meta.shape, strict=True)
            selected_axes[large] = [first != second for first, second in sizes]
    return largest, selected_axes


def make_unbacked_meta(
    env: ShapeEnv, meta: TensorMeta, selected_axes: list[bool], operand_metas: list[TensorMeta]
) -> TensorMeta:
    """Return `meta` with an unbacked symbol for each of the `selected_axes`, and for each size that
    may be one of the dynamic sizes in `operand_metas`."""
    if meta is UNKNOWN_META:
        return meta
    dynamic_sizes = {get_hint(n) for other in operand_metas for n in other.shape if is_symbolic(n)}

    def make_size(size: int, is_selected: bool) -> int:
        if is_selected:
            return env.create_unbacked_symbol()
        return env.create_unbacked_symbol(size) if size in dynamic_sizes else size

    shape = tuple(map(make_size, meta.shape, selected_axes))
    return meta._replace(shape=shape, strides=compute_contiguous_strides(shape))


def is_large_product(call: Call) -> bool:
    sizes = (variable.meta.size for variable in find_variables(call.args))
    return get_op(call.name).is_matmul and any(size >= _MIN_LARGE_WEIGHT_SIZE for size in sizes)


def make_unbacked_break(call: Call) -> GraphBreak:
    return GraphBreak(Reason.VALUE_DEPENDENT_SHAPE, call.name)


def _is_new_tensor(result: OutputMeta, other: OutputMeta) -> bool:
    is_compatible = (
        len(result.meta.shape) == len(other.meta.shape) and result.meta[2:] == other.meta[2:]
    )
    return is_compatible and result.same_as is None and result.view_of is None
