"""Operators that draw random numbers. Paddle's kernels do all the drawing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from sot.autodiff.vjp import attach_gradient
from sot.backend.ops.binder import round_to_float32, to_list
from sot.backend.ops.op_def import DERIVED, OpContext, RngUse, StatementParts, select_args_from
from sot.backend.ops.registry import register_op, register_opaque_op
from sot.backend.ops.shape_rules import infer_from_shape_argument, infer_same_shape
from sot.backend.ops.statements import create_variable, derive_statement
from sot.backend.paddle_api.internals import core, get_paddle_dtype, ops
from sot.ir.dtype import DType
from sot.ir.function_graph import Effect, Statement, TensorMeta, Variable
from sot.ir.primitives import Node, require_supported, where
from sot.ir.pytree import find_variables
from sot.symbolic.expr import SymInt

APPLY_DROPOUT = "dropout.apply"


def _split_dropout(
    statement: Statement, is_needed: Callable[[Variable], bool]
) -> StatementParts | None:
    if not statement.effects & Effect.RANDOM:
        return None
    x, *options = statement.args
    require_supported(type(statement.result) is Variable and not statement.kwargs)
    require_supported(not find_variables(options))
    draw = build_mask_statement(statement, statement.metas[x], options)
    args = (x, draw.result)
    apply = derive_statement(statement, APPLY_DROPOUT, apply_mask_eagerly, args, statement.result)
    return StatementParts([apply], before=[draw])


@register_op(
    "dropout",
    effects=Effect.NONE,
    gradient=DERIVED,
    rng=RngUse({5: 1, 6: True}, condition=lambda args: not args[3]),
    split_rule=_split_dropout,
    static_gradient_condition=lambda args: False,  # it reads a mask, which evaluation omits
)
def dropout(
    ctx: OpContext,
    x: Node,
    seed_tensor: None,
    p: float,
    is_test: bool,
    mode: str,
    seed: int,
    fix_seed: bool,
) -> Node:
    ctx.declare_shape(x.shape)
    require_supported(is_test)
    return x if mode == "upscale_in_train" else x * round_to_float32(1 - round_to_float32(p))


@register_op(APPLY_DROPOUT, effects=Effect.NONE, gradient=DERIVED, is_internal=True)
def _apply_mask(ctx: OpContext, x: Node, mask: Node) -> Node:
    return attach_gradient(where(mask.equals(0), 0, x * mask), [x], lambda g: [g * mask])


def build_mask_statement(source: Statement, meta: TensorMeta, options: Sequence[Any]) -> Statement:
    """Return a statement that draws a scaled mask like `meta`, by Paddle's dropout of ones."""
    require_supported(meta.dtype in (DType.FLOAT32, DType.FLOAT64))
    args = (list(meta.shape), get_paddle_dtype(meta.dtype), *options)
    mask = create_variable(meta.shape, meta.dtype)
    draw = derive_statement(source, "dropout.draw", _draw_mask, args, mask)
    return replace(draw, effects=Effect.RANDOM)


def _draw_mask(shape: list[int], dtype: Any, *options: Any) -> Any:
    return ops.dropout(ops.full(shape, 1.0, dtype, core.CPUPlace()), *options)


def apply_mask_eagerly(x: Any, mask: Any) -> Any:
    """Return `x * mask`, through an identity dropout that rejects a second order as eager does."""
    return ops.dropout(ops.multiply(x, mask), None, 0.0, True, "upscale_in_train", 0, False)


def _create_empty(shape: Any, dtype: Any, out: Any = None) -> Any:
    return ops.empty(shape, dtype, core.CPUPlace(), out=out)


def _infer_randint_shape(
    ctx: OpContext,
    low: int | SymInt,
    high: int | SymInt,
    shape: Sequence[int | SymInt],
    *options: Any,
) -> None:
    require_supported(low < high)
    ctx.declare_shape(to_list(shape))


_INT64 = core.DataType.INT64
_PROBE_EMPTY_LIKE = RngUse(probe_target=lambda x: _create_empty(x.shape, x.dtype))
_PROBE_FILL = RngUse(probe_target=lambda x, *options: ops.fill_(x, 1.0))

for _name, _seed_position in (("gaussian", 3), ("uniform", 4)):
    register_opaque_op(
        _name,
        effects=Effect.NONE,
        rng=RngUse({_seed_position: 1}),
        shape_rule=infer_from_shape_argument,
        shape_args=select_args_from(0),
        data_operand_count=0,
        creates_autograd_meta=False,
    )
register_opaque_op(
    "randint",
    rng=RngUse(probe_target=lambda low, high, shape, dtype, place: _create_empty(shape, dtype)),
    shape_rule=_infer_randint_shape,
    shape_args=select_args_from(0),
    creates_autograd_meta=False,
)
register_opaque_op(
    "randperm",
    rng=RngUse(probe_target=lambda n, dtype, place, out=None: _create_empty([n], dtype, out)),
    shape_rule=infer_from_shape_argument,
    creates_autograd_meta=False,
)
register_opaque_op(
    "bernoulli", rng=_PROBE_EMPTY_LIKE, shape_rule=infer_same_shape, creates_autograd_meta=False
)
register_opaque_op(
    "poisson",
    rng=RngUse(probe_target=lambda x: ops.scale(x, 1.0, 0.0, True)),
    shape_rule=infer_same_shape,
)
register_opaque_op(
    "multinomial",
    rng=RngUse(
        probe_target=lambda x, n, _, out=None: _create_empty([*x.shape[:-1], n], _INT64, out)
    ),
)
register_opaque_op("binomial", rng=RngUse(probe_target=lambda n, _: _create_empty(n.shape, _INT64)))
register_opaque_op(
    "gumbel_softmax", rng=RngUse(probe_target=lambda x, _, hard, axis: ops.softmax(x, axis))
)
register_opaque_op("dirichlet standard_gamma", rng=_PROBE_EMPTY_LIKE)
register_opaque_op("exponential", rng=_PROBE_FILL, shape_rule=infer_same_shape)
register_opaque_op("random_", rng=_PROBE_FILL, is_inplace=True)
register_opaque_op(
    "gaussian_inplace uniform_inplace", rng=RngUse({3: 1}), shape_rule=infer_same_shape
)
register_opaque_op("truncated_gaussian_random", rng=RngUse({3: 1}), creates_autograd_meta=False)
register_opaque_op("fused_dropout_add", rng=RngUse({6: 1, 7: True}))
register_opaque_op("fractional_max_pool2d fractional_max_pool3d", rng=RngUse({3: 0.5}))
register_opaque_op("rrelu", rng=RngUse({3: True}))
# No deterministic call has the metadata of these.
register_opaque_op(
    """class_center_sample dpsgd fused_attention fused_feedforward graph_khop_sampler
    graph_sample_neighbors nce pyramid_hash seed shuffle_batch tdm_sampler top_p_sampling
    weighted_sample_neighbors""",
    is_stateful=True,
)
