"""The recorder for a graph that is being saved, whose sizes are all read in the program."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from sot.backend.capture import selections
from sot.backend.capture.call_handlers import HANDLERS
from sot.backend.capture.dynamic_shapes import get_leaf_hint
from sot.backend.capture.frontend import PaddleRecorder
from sot.backend.capture.graph_recorder import GraphRecorder
from sot.backend.capture.modes import Modes
from sot.backend.capture.probe import Call
from sot.backend.capture.shape_inference import ResultLayout
from sot.backend.export.conditions import PathGuards, TensorRead
from sot.backend.export.evaluation import evaluate_statements
from sot.backend.export.shapes import ExportShapeEnv, ExportShapes
from sot.backend.export.size_statements import (
    SizeStatementInserter,
    broadcast_sizes,
    select_live_statements,
)
from sot.backend.ops import get_base_name, get_op
from sot.backend.paddle_api import internals
from sot.backend.paddle_api.comparison import to_numpy
from sot.backend.paddle_backend import PaddleBackend
from sot.diagnostics.reasons import GraphBreak, Reason
from sot.guards.sources import Source
from sot.ir.backend_protocol import GraphFailed, Observer, Recorder
from sot.ir.function_graph import Effect, Origin, Variable
from sot.ir.primitives import compute_contiguous_strides
from sot.ir.pytree import (
    find_variables,
    has_contiguous_strides,
    replace_variable,
    tree_leaves,
    tree_map,
)
from sot.symbolic.sym_values import SymValue, SymValueTable

_RESIZES = (internals.INTERPOLATE, "upsample")  # they use `numpy()` as `tolist()`
_CACHED_FUNCTION: Any = type(functools.cache(abs))
_IN_PLACE_RESHAPES = ("flatten_", "reshape_", "squeeze_", "unsqueeze_")
_POOLING_PARAMETER_COUNT = 11
_TRUTH_READS = ("Tensor.__bool__", "Tensor.__nonzero__")
_NUMBER_READS = ("Tensor.item", "Tensor.__int__", "Tensor.__index__", "Tensor.__float__")


class ArgumentSpec(NamedTuple):
    position: int  # among the argument tensors
    name: str
    shape: Sequence[int]  # of the example tensor
    dynamic_axes: Sequence[int]


class ExportGraphRecorder(GraphRecorder):
    shapes: ExportShapes

    def __init__(
        self, modes: Modes, scalars: SymValueTable, arguments: Mapping[int, ArgumentSpec]
    ) -> None:
        """`arguments` has the spec of each argument tensor, by its id."""
        super().__init__(modes, scalars)
        assert isinstance(scalars.guards, PathGuards)
        self.guards = scalars.guards
        self.shapes = ExportShapes(ExportShapeEnv(scalars, self.guards), self.values)
        self.pending_call: Call | None = None  # set while it is recorded, and after it has failed
        self.tensors: dict[Variable, Any] = {}  # the real tensor for each input
        self._arguments = arguments

    def add_input(self, variable: Variable, source: Source) -> None:
        self.tensors[variable] = source.obj
        argument = self._arguments.get(id(source.obj))
        if argument is None or not argument.dynamic_axes:
            return
        shape = list(variable.meta.shape)
        for axis in argument.dynamic_axes:
            description, input_axis = f"{argument.name}.shape[{axis}]", (argument.position, axis)
            read = TensorRead(description, shape[axis], variable, axis, input_axis)
            shape[axis] = self.shapes.env.create_size_symbol(read)
        layout = ResultLayout(tuple(shape), compute_contiguous_strides(shape))
        self.shapes.set_layout(variable, layout)

    def get_shape(self, variable: Variable) -> list[Any]:
        return self.shapes.read_shape(variable)

    def record(self, call: Call, origin: Callable[[], Origin], mode: Hashable = None) -> Any:
        if call.name == "pool2d":
            call = self._simplify_global_pooling(call)
        if call.name in _IN_PLACE_RESHAPES and self._can_rebind(call):
            return self._record_in_place_reshape(call, origin)
        self.pending_call = call
        _reject_empty_reads(call)
        self._check_dynamic_call(call)
        operands = get_op(call.name).get_shape_operands(call.args, call.kwargs)
        unknown = [operand for operand in operands if operand not in self.values]
        if unknown and all(operand.meta.dtype.is_native for operand in unknown):
            with self.shapes.use_example_values(self._compute_example_values(call, unknown)):
                result = super().record(call, origin, mode)
        else:
            result = super().record(call, origin, mode)
        self.pending_call = None
        return result

    def _check_dynamic_call(self, call: Call) -> None:
        if not self.shapes.is_dynamic_call(call):
            return
        self.guards.require_no_handler()
        leaves = tree_leaves((call.args, call.kwargs))
        if not all(leaf.meta.dtype.is_inexact for leaf in leaves if type(leaf) is Variable):
            for leaf in leaves:
                if type(leaf) is SymValue:  # its type decides the result's dtype
                    self.guards.require_fixed_type(leaf.source)

    def _compute_example_values(
        self, call: Call, operands: list[Variable]
    ) -> dict[Variable, np.ndarray]:
        """Return values for `operands`, on which the shapes of the results of `call` depend."""
        make_examples = get_op(call.name).selection_examples
        if make_examples and (selector := selections.find_selector(call)):
            indices = np.arange(selector.meta.size).reshape(selector.meta.shape)
            values = dict.fromkeys(operands, 0) | {selector: make_examples(indices)[0]}
        else:
            values = {v: to_numpy(t) for v, t in self._evaluate_variables(operands).items()}
        return {v: np.resize(values[v], v.meta.shape).astype(v.meta.dtype) for v in operands}

    def _evaluate_variables(self, variables: list[Variable]) -> dict[Variable, Any]:
        """Return the tensors that `variables` hold if the graph so far runs on the examples."""
        inserter = SizeStatementInserter(self.guards)
        for statement in self.graph.statements:
            if not statement.effects & Effect.SETS_GLOBAL_STATE:
                inserter.add_statement(dataclasses.replace(statement))
        statements = select_live_statements(inserter.statements, variables)
        try:
            with paddle.no_grad():
                return evaluate_statements(statements, self.tensors, self._arguments, variables)
        except GraphFailed:
            raise GraphBreak(Reason.OPERATOR_ERROR, "on the example arguments' values") from None

    def _can_rebind(self, call: Call) -> bool:
        """Return whether `call` is dynamic, and reshapes a tensor that is not shared."""
        tensor = call.args[0] if call.args else None
        if type(tensor) is not Variable or not self.shapes.is_dynamic_call(call):
            return False
        return tensor not in self.graph.inputs and tensor not in self.aliases.shared_layouts

    def _record_in_place_reshape(self, call: Call, origin: Callable[[], Origin]) -> Variable:
        """Record `call` out of place, and rebind its operand's variable to the result."""
        tensor, name = call.args[0], get_base_name(call.name)
        result = self.record(call._replace(name=name, target=getattr(internals.ops, name)), origin)
        previous = self.aliases.move_variable(tensor, result.meta)
        tensor.storage = result.storage
        for old, new in ((tensor, previous), (result, tensor)):
            replace_variable(self.graph.statements, old, new)
            self.shapes.rename_variable(old, new)
        return tensor  # type: ignore[no-any-return]

    def _simplify_global_pooling(self, call: Call) -> Call:
        """Return `call` as a global pooling if its window is the whole image. The window's size is
        also the default stride, which must be static in a program."""
        if len(call.args) != _POOLING_PARAMETER_COUNT or not _holds_only_sizes(call.args[1]):
            return call
        x, window, _, padding, *options, is_global, is_adaptive, algorithm = call.args
        shape = self.get_shape(x)
        image_size = shape[2:] if "NCHW" in options else shape[1:3]
        is_padded = algorithm == "SAME" or any(size != 0 for size in tree_leaves(padding))
        if (
            is_global
            or is_adaptive
            or is_padded
            or not all(map(self._are_equal, window, image_size))
        ):
            return call
        return call._replace(args=(x, [1, 1], [1, 1], padding, *options, True, False, algorithm))

    def _are_equal(self, left: Any, right: Any) -> bool:
        """Return whether two numbers are equal at every size."""
        difference = self.scalars.derive_value(operator.sub, left, right)
        if type(difference) is not SymValue:
            return bool(difference == 0)
        return self.guards.prover.find_constant(difference.source) == 0

    def read_element(self, call: Call, origin: Callable[[], Origin]) -> Any:
        """Return the result of `call`, which converts to a number a tensor that is computed from
        dynamic sizes and has no symbolic value."""
        tensor = call.args[0]
        hint = self._probe_query(call)
        description = "the value of a tensor that holds a dynamic size"
        if type(hint) is bool:
            sizes = self.shapes.non_empty_truths.get(tensor, ())
            return self.guards.choose_opaque_branch(description, hint, sizes)
        # The copy keeps the value if the tensor is written later.
        copy = self.record(Call("assign", internals.ops.assign, (tensor,), {}), origin)
        value = self.shapes.env.create_read(
            TensorRead(description, self.values[tensor].item(), copy, None)
        )
        return (
            value
            if type(value.hint) is type(hint)
            else self.scalars.derive_value(type(hint), value)
        )

    def read_contiguity(self, tensor: Variable) -> bool:
        if self.shapes.has_exact_strides(tensor) and has_contiguous_strides(
            self.shapes.get_meta(tensor)
        ):
            return True
        hint = has_contiguous_strides(tensor.meta)
        return self.guards.choose_opaque_branch("is_contiguous() of a view of a dynamic size", hint)

    def broadcast_shapes(self, left: Sequence[Any], right: Sequence[Any]) -> list[Any]:
        """Return the broadcast of two shapes, with no condition on their sizes."""

        def broadcast_pair(first: Any, second: Any) -> Any:
            for size, other in ((first, second), (second, first)):
                if type(size) is int:
                    return other if size == 1 else size
            if self._are_equal(first, second):
                return first
            return self.scalars.derive_value(broadcast_sizes, first, second)

        pairs = itertools.zip_longest(left[::-1], right[::-1], fillvalue=1)
        return list(itertools.starmap(broadcast_pair, pairs))[::-1]


def _reject_empty_reads(call: Call) -> None:
    """Raise `GraphBreak` if the kernel of `call` would read from an empty tensor, and crash."""
    operands = find_variables(call.args)
    if not operands or operands[0].meta.size:
        return
    source, *others = operands
    is_gather = call.name == "Tensor.__getitem__" and others and all(v.meta.size for v in others)
    if is_gather or get_op(call.name).is_recurrent:
        detail = f"{call.name} of a tensor of shape {list(source.meta.shape)}"
        raise GraphBreak(Reason.OPERATOR_ERROR, detail)


class ExportRecorder(PaddleRecorder):
    graph_recorder: ExportGraphRecorder

    def __init__(
        self, observe: Observer, scalars: SymValueTable, arguments: Mapping[int, ArgumentSpec]
    ) -> None:
        super().__init__(observe, scalars)
        self.graph_recorder = ExportGraphRecorder(Modes(observe), scalars, arguments)
        self.graph = self.graph_recorder.graph

    def call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        origin: Callable[[], Origin],
    ) -> Any:
        """Evaluate, with no specialization, the queries that would otherwise need the hints."""
        name, recorder = HANDLERS[id(function)].name, self.graph_recorder
        shapes = recorder.shapes
        if name == "broadcast_shape" and not kwargs and _holds_only_sizes(args):
            super().call(function, tuple(tree_map(get_leaf_hint, args)), {}, origin)  # may raise
            return recorder.broadcast_shapes(*args)
        if len(args) == 1 and not kwargs and type(tensor := args[0]) is Variable:
            value = shapes.get_symbolic_value(tensor)
            if name == "Tensor.ndim":
                shapes.require_fixed_rank(tensor)
            if name == "Tensor.is_contiguous" and shapes.is_dynamic(tensor):
                return recorder.read_contiguity(tensor)
            is_read = name in _TRUTH_READS or name in _NUMBER_READS
            if is_read and value is None and shapes.has_dynamic_value(tensor):
                return recorder.read_element(Call(name, function, args, {}), origin)
        if name == "Tensor.numpy" and origin().api in _RESIZES:
            value = shapes.get_symbolic_value(args[0])
            if value is not None and value.ndim == 1:
                return list(map(shapes.env.to_value, value))
        return super().call(function, args, kwargs, origin)


def _holds_only_sizes(data: Any) -> bool:
    """Return whether the leaves of `data` are integers, of which at least one is symbolic."""
    return set(map(type, tree_leaves(data))) - {int} == {SymValue}


class ExportBackend(PaddleBackend):
    def __init__(self, arguments: Mapping[int, ArgumentSpec]) -> None:
        super().__init__()
        self._arguments = arguments

    def create_recorder(self, observe: Observer, scalars: SymValueTable) -> Recorder:
        return ExportRecorder(observe, scalars, self._arguments)

    def is_skipped(self, function: object) -> bool:
        """Return False: Paddle's exporter also traces a function that is marked to run eagerly."""
        return False

    def get_polyfill(self, function: object) -> Callable[..., Any] | None:
        if type(function) is _CACHED_FUNCTION:  # for a miss, or a call on a dynamic size
            return function.__wrapped__  # type: ignore[attr-defined, no-any-return]
        if function is internals.StaticFunction.__call__:
            return _call_untranslated
        return super().get_polyfill(function)


def _call_untranslated(static_function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return static_function.dygraph_function(*args, **kwargs)
