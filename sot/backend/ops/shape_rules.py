"""Shape rules that several operators without a decomposition share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sot.backend.ops.binder import to_list
from sot.backend.ops.op_def import OpContext
from sot.ir.primitives import Node
from sot.symbolic.expr import SymInt


def infer_same_shape(ctx: OpContext, x: Node, *options: Any) -> None:
    ctx.declare_shape(x.shape)


def infer_from_shape_argument(ctx: OpContext, shape: Sequence[int | SymInt], *options: Any) -> None:
    ctx.declare_shape(to_list(shape))
