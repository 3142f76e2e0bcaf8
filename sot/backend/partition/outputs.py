"""Decides which tensors a partition's program materializes, and which views Paddle creates."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping

from sot.ir.function_graph import TensorMeta, Variable
from sot.ir.primitives import Node
from sot.ir.pytree import get_memory_order


def plan_outputs(
    required: Iterable[Variable],
    allocated: Container[Variable],
    parents: Mapping[Variable, Variable],
    metas: Mapping[Variable, TensorMeta],
) -> tuple[list[Variable], set[Variable]]:
    """Return the tensors to materialize and the views to create, so that `required` exist.

    `allocated` holds the base tensors that are no inputs. `parents` maps each view to its operand.
    """
    aliases_by_base: dict[Variable, list[Variable]] = {}
    for variable in required:
        aliases_by_base.setdefault(find_base(variable, parents), []).append(variable)
    materialized, views = [], set()
    for base, aliases in aliases_by_base.items():
        # The only view of a whole tensor is indistinguishable from a tensor with its own memory.
        meta = metas[aliases[0]]
        is_whole = get_memory_order(meta) is not None and meta.size == metas[base].size
        if base in allocated and len(aliases) == 1 and is_whole:
            materialized.append(aliases[0])
            continue
        if base in allocated:
            materialized.append(base)
        for variable in aliases:
            while variable is not base:
                views.add(variable)
                variable = parents[variable]
    return materialized, views


def find_base(variable: Variable, parents: Mapping[Variable, Variable]) -> Variable:
    """Return the last variable in the chain of `parents` that starts at `variable`."""
    while variable in parents:
        variable = parents[variable]
    return variable


def transpose_to_memory_order(value: Node, meta: TensorMeta) -> Node:
    """Return the node whose row-major elements fill a tensor of layout `meta` with `value`."""
    return value.transpose(get_memory_order(meta) or range(value.ndim))
