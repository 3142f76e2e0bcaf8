"""Implements the simulator's `Recorder` protocol for Paddle."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from sot._core.guards import Predicate, Step
from sot._core.tensors import TensorPredicate
from sot.backend.capture import queries, shape_functions
from sot.backend.capture.call_handlers import (
    HANDLERS,
    CallContext,
    accepts_symbolic_values,
    get_readable_meta,
)
from sot.backend.capture.example_tensors import ExampleTensor, FillPattern, get_tensor_meta
from sot.backend.capture.graph_recorder import GraphRecorder
from sot.backend.capture.literal_sizes import inline_size_operands
from sot.backend.capture.modes import Modes
from sot.backend.capture.probe import Call
from sot.backend.paddle_api import internals
from sot.backend.paddle_api.internals import DLPACK, Size, Tensor
from sot.diagnostics.reasons import Fallback, GraphBreak, Reason
from sot.guards.sources import Source
from sot.ir.backend_protocol import DeferredAttribute, Observer
from sot.ir.dce import drop_dead_statements
from sot.ir.dtype import DType
from sot.ir.function_graph import Origin, Storage, TensorMeta, Variable
from sot.ir.pytree import tree_leaves, tree_map
from sot.symbolic.sym_values import SymShape, SymValue, SymValueTable, UnbackedSize

# The same for every dense tensor of one dtype on one device.
_FIXED_ATTRIBUTES = {"dtype", "place", "type", "process_mesh", "placements"}.union(
    internals.FIXED_ATTRIBUTES
)
_AUTOGRAD_ATTRIBUTES = {"grad", "grad_", "grad_fn", "is_leaf"}


@cache
def _get_fixed_attribute(dtype: DType, device: str, name: str) -> Any:
    meta = TensorMeta((), (), dtype, True, device)
    return getattr(ExampleTensor(meta, FillPattern.ZEROS, None).tensor, name)


def _reads_unbacked_size(name: str, data: Any, recorder: GraphRecorder) -> bool:
    if name == "Size.__getitem__":
        data = data[0][1:]  # an unbacked size may be taken out of a shape, and passed around
    return any(
        type(leaf) is UnbackedSize
        or (name == "Tensor.size" and type(leaf) is Variable and recorder.shapes.is_unbacked(leaf))
        for leaf in tree_leaves(data)
    )


def _shares_implementation(changed_count: int, *tensors: Any) -> bool:
    """Return whether one of the first `changed_count` of `tensors` shares its state with a later
    one, as `x` and `x[...]` do."""
    addresses = list(map(DLPACK.get_address, tensors))
    return len(set(addresses)) < len(addresses) and any(
        addresses[first] == addresses[second]
        and internals.shares_implementation(tensors[first], tensors[second])
        for first in range(changed_count)
        for second in range(first + 1, len(tensors))
    )


class PaddleRecorder:
    def __init__(self, observe: Observer, scalars: SymValueTable) -> None:
        self.graph_recorder = GraphRecorder(Modes(observe), scalars)
        self.scalar_inputs = self.graph_recorder.scalar_inputs
        self.graph = self.graph_recorder.graph
        self._sources: dict[Variable, Source] = {}

    def allows_capture(self) -> bool:
        return self.graph_recorder.modes.allows_capture()

    def add_input(self, source: Source) -> tuple[Variable, Predicate]:
        tensor = source.obj
        meta = get_tensor_meta(tensor)
        variable = self.graph_recorder.create_variable(meta, Storage(is_input=True))
        self.graph.inputs[variable], self._sources[variable] = meta, source
        if type(tensor) is not Tensor:
            self.graph_recorder.subclassed.add(variable)
        return variable, self.graph_recorder.add_input(variable, source) or TensorPredicate(
            DLPACK, meta
        )

    def call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        origin: Callable[[], Origin],
    ) -> Any:
        handler = HANDLERS[id(function)]
        if self.graph_recorder.has_selection and _reads_unbacked_size(
            handler.name, (args, kwargs), self.graph_recorder
        ):
            raise GraphBreak(Reason.VALUE_DEPENDENT_SHAPE, handler.name)
        if not accepts_symbolic_values(handler):
            result = NotImplemented
            if not kwargs:
                result = shape_functions.evaluate_call(self.graph_recorder, handler.name, args)
            if result is not NotImplemented:
                return result
            args, kwargs = self._specialize_scalars((args, kwargs))
        return handler.handle(
            CallContext(self.graph_recorder, Call(handler.name, function, args, kwargs), origin)
        )

    def _specialize_scalars(self, data: Any) -> Any:
        """Return `data` with each symbolic value specialized to its hint."""
        if type(data) is SymShape:
            return Size(tree_map(self.graph_recorder.scalars.specialize_value, data))
        if not any(type(leaf) is SymValue for leaf in tree_leaves(data)):
            return data
        if type(data) in (tuple, list):
            return type(data)(map(self._specialize_scalars, data))
        return tree_map(self.graph_recorder.scalars.specialize_value, data)

    def get_attribute(self, tensor: Variable, name: str, origin: Callable[[], Origin]) -> Any:
        meta = get_readable_meta(tensor)
        if name == "shape":
            return SymShape(self.graph_recorder.get_shape(tensor))
        if name == "stop_gradient":
            self.graph_recorder.autograd_metas.mark_allocated(tensor)
            return meta.stop_gradient
        if name == "strides":
            return queries.get_strides(self.graph_recorder.shapes, tensor)
        if name in _FIXED_ATTRIBUTES:
            return _get_fixed_attribute(meta.dtype, meta.device, name)
        if name == "data":
            return self.graph_recorder.record(
                Call("Tensor.data", Tensor.data.__get__, (tensor,), {}), origin
            )
        if name == "name" and origin().api == "__setattr__":
            return "tensor"  # a layer only tests for a name, and reading it would generate one
        if name == "name":
            return DeferredAttribute(str)
        reason = Reason.AUTOGRAD if name in _AUTOGRAD_ATTRIBUTES else Reason.LIBRARY_STATE
        raise GraphBreak(reason, f"Tensor.{name}")

    def set_attribute(
        self, tensor: Variable, name: str, value: Any, origin: Callable[[], Origin]
    ) -> None:
        get_readable_meta(tensor)
        if name != "stop_gradient" or type(value) is not bool:
            reason = Reason.AUTOGRAD if name in _AUTOGRAD_ATTRIBUTES else Reason.LIBRARY_STATE
            raise GraphBreak(reason, f"Tensor.{name} is set")
        self.graph_recorder.set_stop_gradient(tensor, value, origin)

    def get_changed_inputs(self) -> Sequence[Variable]:
        changed = [
            variable
            for variable in self.graph.inputs
            if variable in self.graph_recorder.aliases.changed_metas
        ]
        others = [source for variable, source in self._sources.items() if variable not in changed]
        if changed and len(self._sources) > 1:
            guards = self.graph_recorder.scalars.guards
            tensors = [*map(self._sources.__getitem__, changed), *others]
            shared = guards.apply_function(
                _shares_implementation, guards.get_constant_source(len(changed)), *tensors
            )
            guards.add_check(Step.IS, shared, shared.obj)
            if shared.obj:
                raise Fallback(
                    Reason.AUTOGRAD,
                    f"one of {len(changed)} mutated inputs shares its autograd state with another",
                )
        return changed

    def finish(self, outputs: Sequence[Variable]) -> None:
        self.graph.outputs = list(outputs)
        inline_size_operands(self.graph)
        drop_dead_statements(self.graph)
        self.graph_recorder.finish()
