"""`OpDef`, the definition of one operator, and the types of its fields."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sot.ir.dtype import DType
from sot.ir.function_graph import Effect, Statement, Variable
from sot.ir.primitives import Node, PrimitiveGraph
from sot.ir.pytree import find_variables

Args: TypeAlias = tuple[Any, ...]
Kwargs: TypeAlias = dict[str, Any]
Function: TypeAlias = Callable[..., Any]
ArgSelector: TypeAlias = Callable[[Args, Kwargs], Any]  # returns a pytree of some arguments

UNKNOWN_EFFECTS = Effect.MAY_FAIL | Effect.MAY_CHANGE_METADATA


class OpContext(NamedTuple):
    """The first argument of a decomposition or a shape rule."""

    graph: PrimitiveGraph
    dtype: DType  # of the first result
    needs_only_shapes: bool = False
    statement: Statement | None = None
    differentiated: Collection[Variable] = ()  # the operands whose gradients are computed

    def declare_shape(self, *shapes: Sequence[int] | None) -> None:
        """Declare the results' `shapes`, which ends a decomposition that runs as a shape rule.

        The shapes are then known even if the rest of the decomposition is unsupported, and what
        the rest assumes does not become a guard.
        """
        if self.needs_only_shapes:
            raise ShapesDeclared(shapes)


class ShapesDeclared(Exception):
    """Ends a shape rule. The argument has a shape or None for each result."""


class Derived(NamedTuple):
    """A gradient that is derived from the primitives of a decomposition."""

    decomposition: Function | None = None  # replaces the operator's own in training


class Vjp(NamedTuple):
    """An explicit gradient for the first `operand_count` arguments.

    `rule` takes the result's gradient `g`, the result `y`, and then the decomposition's arguments.
    It returns a node for each operand, which may still have the broadcast shape.
    """

    rule: Callable[..., Node | Sequence[Node]]
    operand_count: int = 1


class NoGradient(NamedTuple):
    """No native gradient: a call that records a gradient runs on Paddle's kernel."""

    reason: str


Gradient: TypeAlias = Derived | Vjp | NoGradient
DERIVED = Derived()
DISCRETE_RESULT = NoGradient("the result is an integer or a boolean")
CONSTANT_RESULT = NoGradient("the result does not depend on the values of a float tensor")


class RngUse(NamedTuple):
    """How to probe a random operator.

    All threads share the generator, so a probe cannot draw from it and then restore its state.
    """

    # By position: arguments that make the operator use a private generator, or none.
    probe_args: Mapping[int, Any] = {}
    probe_target: Function | None = None  # a deterministic call with the same result metadata
    condition: Callable[[Args], object] = lambda args: True  # whether a call uses the generator


class StatementParts(NamedTuple):
    """A statement as pure statements, and the side effects that run before and after them."""

    pure: Sequence[Statement]
    before: Sequence[Statement] = ()  # random draws, which read no tensor of the graph
    after: Sequence[Statement] = ()  # writes, which can wait until their target is next read


@dataclass(frozen=True, kw_only=True)
class OpDef:
    """One row of the registry. Each default is conservative."""

    name: str
    gradient: Gradient
    decomposition: Function | None = None
    shape_rule: Function | None = None  # by default, the decomposition

    # Effects: what a probe cannot show, because it depends on tensor values.
    # NONE: success and the results' metadata follow from the arguments' metadata.
    # MAY_FAIL: an index or a probability can be out of range, but the metadata is fixed.
    effects: Effect = UNKNOWN_EFFECTS
    effects_rule: Callable[[Args, list[Variable]], Effect] | None = None  # replaces `infer_effects`
    # How many leading arguments are data, or None if all are. Paddle converts a tensor in a later
    # position to an attribute, and may reject its value.
    data_operand_count: int | None = 1
    shape_args: ArgSelector | None = None  # the arguments whose values decide a result's shape
    mutated_args: ArgSelector | None = None  # running statistics that a call updates
    workspace_args: slice | None = None  # used only as scratch memory, and maybe uninitialized
    inplace_arg: int = 0  # the argument that the in-place form writes
    is_inplace: bool = False
    rng: RngUse | None = None
    is_stateful: bool = False  # does more than compute tensors, so a call is a graph break

    # Probing.
    probe_args: Callable[[Args, Kwargs], Args] | None = None  # cheaper, with equal result metadata
    # Values for arguments that the kernel trusts to agree with the shapes of the others.
    example_values: Callable[[Args], dict[Variable, np.ndarray]] | None = None
    # From element positions to the selector's values that select the most, and one element.
    selection_examples: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]] | None = None
    needs_positive_integers: bool = False  # a zero in an integer tensor raises or crashes

    # Results.
    is_view: bool = False
    reads_only_metadata: bool = False
    may_be_uninitialized: bool = False  # a result may hold any bytes
    is_decoder: bool = False  # result shapes depend on values, so a graph only returns the results
    creates_autograd_meta: bool = True  # see `capture.out_arguments`
    inlines_size_operands: bool = False  # a constant size tensor can be replaced by its numbers
    has_scale_factors: bool = False  # float arguments decide the result's shape

    # Training.
    higher_order: bool = False  # the gradient's own gradient equals eager's
    # Whether eager gives a gradient to each operand of a statement that requires one.
    gradient_condition: Callable[[Statement], bool] | None = None
    # Unless eager computes this argument's gradient, it omits the argument from the other ones.
    coupled_gradient_arg: int | None = None
    split_rule: Callable[[Statement, Callable[[Variable], bool]], StatementParts | None] | None = (
        None
    )
    can_omit_gradient: bool = False  # Paddle's gradient kernel accepts an unrequested gradient

    # Paddle's static programs.
    # From the arguments and all results, to those that Paddle's public function does not drop.
    public_results: Callable[[Args, list[Any]], list[Any]] | None = None
    static_gradient_condition: Callable[[Args], bool] = lambda args: True
    accepts_tensor_attributes: bool = False  # a program's value can replace each number
    copied_arg: int | None = None  # the call only copies this argument to the one that it writes
    is_fill: bool = False  # the in-place form does not read the argument that it writes

    # Kinds.
    is_slice: bool = False
    is_reshape: bool = False
    is_unstack: bool = False  # the number of results is a size
    is_quotient: bool = False
    is_matmul: bool = False
    is_convolution: bool = False
    is_recurrent: bool = False  # saves its gates, and raises if a weight's gradient is omitted
    is_same_in_legacy: bool = False  # `_legacy_C_ops` has an equal function of this name
    is_internal: bool = False  # made by a `split_rule`, and not one of Paddle's operators

    @property
    def has_known_effects(self) -> bool:
        return self.effects != UNKNOWN_EFFECTS

    @property
    def is_method(self) -> bool:
        return self.name.startswith("Tensor.")

    @property
    def has_gradient(self) -> bool:
        return not isinstance(self.gradient, NoGradient)

    def infer_effects(self, args: Args, unknown: list[Variable]) -> Effect:
        """Return what other values of the `unknown` operands can cause, if the probe succeeded."""
        if self.effects_rule is not None:
            return self.effects_rule(args, unknown)
        if self.effects == Effect.MAY_FAIL or self.data_operand_count is None:
            return self.effects
        first, others = find_variables(args[:1]), find_variables(args[1:])
        options = (variable for variable in unknown if variable not in first or variable in others)
        if any(map(_may_be_attribute, options)):
            return UNKNOWN_EFFECTS
        if set(find_variables(args[self.data_operand_count :])).isdisjoint(unknown):
            return self.effects
        return self.effects | Effect.MAY_FAIL  # a fill value, bound or epsilon may be out of range

    def get_shape_operands(self, args: Args, kwargs: Kwargs) -> list[Variable]:
        """Return the operands whose values decide the shape of a result."""
        return find_variables(self.shape_args(args, kwargs)) if self.shape_args else []

    def get_mutated_operands(self, args: Args, kwargs: Kwargs) -> list[Variable]:
        """Return the operands that a call writes, even if a probe shows no change."""
        statistics = self.mutated_args(args, kwargs) if self.mutated_args else ()
        target = args[self.inplace_arg :][:1] if self.is_inplace else ()
        return [v for part in (kwargs.get("out"), statistics, target) for v in find_variables(part)]

    def get_workspace_operands(self, args: Args) -> list[Variable]:
        return find_variables(args[self.workspace_args]) if self.workspace_args else []

    def get_example_values(self, args: Args) -> dict[Variable, np.ndarray]:
        return self.example_values(args) if self.example_values else {}

    def get_probe_args(self, args: Args, kwargs: Kwargs) -> Args:
        return self.probe_args(args, kwargs) if self.probe_args else args

    def uses_rng(self, args: Args) -> bool:
        """Return whether a call with `args` is known to use the random generator."""
        return self.rng is not None and bool(self.rng.condition(args))

    def remove_rng_use(self, target: Function, args: Args) -> tuple[Function, Args]:
        """Return a call with the result metadata of `target(*args)` that draws nothing."""
        assert self.rng is not None, f"{self.name} is not a random operator"
        probe_args = list(args)
        for position, value in self.rng.probe_args.items():
            probe_args[position] = value  # raises, and so breaks the graph, for a keyword argument
        return self.rng.probe_target or target, tuple(probe_args)

    def select_public_results(self, args: Args, results: list[Any]) -> list[Any]:
        return self.public_results(args, results) if self.public_results else results

    def gives_all_gradients(self, statement: Statement) -> bool:
        """Return whether eager gives a gradient to each operand that requires one."""
        return self.gradient_condition is None or self.gradient_condition(statement)

    def get_coupled_gradient_operand(self, args: Args) -> Variable | None:
        return None if self.coupled_gradient_arg is None else args[self.coupled_gradient_arg]


def _may_be_attribute(variable: Variable) -> bool:
    """Return whether Paddle may read `variable` as an axis, a size or a flag."""
    return variable.meta.size == 1 and not variable.meta.dtype.is_inexact


def select_all_args(args: Args, kwargs: Kwargs) -> Any:
    """Return every argument except `out`."""
    return args, {**kwargs, "out": None}


def select_args_from(position: int) -> ArgSelector:
    """Return a selector of the arguments from `position` on, by position or by keyword."""
    return lambda args, kwargs: (
        args[position:],
        [value for key, value in kwargs.items() if key not in ("x", "input", "out")],
    )


ARGS_AFTER_FIRST = select_args_from(1)
