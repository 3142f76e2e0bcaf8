"""Paddle's operators, each defined once as an `OpDef` in the file of its family."""

from sot.backend.ops import (  # noqa: F401 (each module registers its operators)
    activations,
    arithmetic,
    creation,
    indexing,
    linear,
    losses,
    movement,
    normalization,
    opaque,
    random,
    recurrent,
    reductions,
    sampling,
    selection,
    spatial,
)
from sot.backend.ops.lowering import (
    apply_shape_rule,
    decompose,
    is_native,
    split_stateful_statement,
)
from sot.backend.ops.op_def import OpContext, OpDef
from sot.backend.ops.registry import OPS, get_base_name, get_op

__all__ = [
    "OPS",
    "OpContext",
    "OpDef",
    "apply_shape_rule",
    "decompose",
    "get_base_name",
    "get_op",
    "is_native",
    "split_stateful_statement",
]
