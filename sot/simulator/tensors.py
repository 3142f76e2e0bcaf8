"""Passes calls of the tensor library's C functions to the recorder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from sot._core.guards import Step
from sot.diagnostics.hints import Hint
from sot.diagnostics.reasons import GraphBreak
from sot.guards.sources import Source
from sot.ir.backend_protocol import DeferredAttribute
from sot.ir.function_graph import Effect, Origin, Variable
from sot.simulator.context import Keywords, Simulation
from sot.simulator.hint_selection import select_operator_hint
from sot.symbolic.sym_values import UnbackedSize
from sot.values.base import (
    DataDependentSize,
    Tensor,
    Value,
    make_reconstructible,
    make_unsupported_break,
)
from sot.values.conversion import ConstantConverter, NotConstantError

_PERSISTENT_EFFECTS = Effect.WRITES | Effect.RANDOM | Effect.SETS_GLOBAL_STATE


def call_operator(
    sim: Simulation, function: Callable[..., Any], args: Sequence[Value], kwargs: Keywords
) -> Value:
    def record_call(unwrap: Callable[[Value], Any]) -> Any:
        constant_kwargs = {name: unwrap(value) for name, value in kwargs.items()}
        return sim.recorder.call(
            function, tuple(map(unwrap, args)), constant_kwargs, _make_origin_getter(sim)
        )

    try:
        return _record_and_wrap(sim, record_call)
    except GraphBreak as graph_break:
        graph_break.hint_id = graph_break.hint_id or select_operator_hint(
            sim, function, graph_break.reason
        )
        raise


def get_tensor_attribute(sim: Simulation, tensor: Tensor, name: str) -> Value:
    attribute = sim.recorder.get_attribute(
        _get_variable(sim, tensor), name, _make_origin_getter(sim)
    )
    if isinstance(attribute, DeferredAttribute):
        # The first read may create the attribute.
        sim.builder.side_effects.record_call(getattr, tensor, name)
        return make_reconstructible(attribute.cls, getattr, tensor, name)
    return _record_and_wrap(sim, lambda _: attribute)


def set_tensor_attribute(sim: Simulation, tensor: Tensor, name: str, value: Value) -> None:
    _record_and_wrap(
        sim,
        lambda unwrap: sim.recorder.set_attribute(
            unwrap(tensor), name, unwrap(value), _make_origin_getter(sim)
        ),
    )


def _record_and_wrap(sim: Simulation, record: Callable[[Callable[[Value], Any]], Any]) -> Value:
    converter = ConstantConverter(sim.builder, partial(_get_variable, sim), accepts_arrays=True)
    statements = sim.recorder.graph.statements
    start_index = len(statements)
    try:
        result = record(converter.unwrap_value)
    except NotConstantError as error:
        raise make_unsupported_break(
            f"a Paddle function got an unsupported argument of type {error.value.cls.__name__}"
        ) from None
    if sim.prints_tensors and any(
        statement.effects & Effect.WRITES for statement in statements[start_index:]
    ):
        raise make_unsupported_break(
            f"{statements[-1].name} mutates a tensor after a tensor was printed", Hint.MOVE_PRINT
        )
    if sim.print_may_fail and any(
        statement.effects & _PERSISTENT_EFFECTS for statement in statements[start_index:]
    ):
        raise make_unsupported_break(
            f"{statements[-1].name} has a side effect after a print that may fail", Hint.MOVE_PRINT
        )
    if any(
        variable.storage.is_input
        for statement in statements[start_index:]
        for variable in statement.written
    ):
        sim.builder.has_written_tensors = True
    return converter.wrap_result(result, partial(_wrap_variable, sim))


def _get_variable(sim: Simulation, tensor: Tensor) -> Variable:
    if tensor.variable is None:
        assert tensor.source is not None
        tensor.variable, predicate = sim.recorder.add_input(tensor.source)
        sim.builder.guards.add_check(Step.PREDICATE, tensor.source, predicate)
        sim.tensors[tensor.variable] = tensor
    return tensor.variable


def _wrap_variable(sim: Simulation, variable: Variable | UnbackedSize) -> Value:
    if isinstance(variable, UnbackedSize):
        return DataDependentSize(variable, sim.checkpoint)
    if variable not in sim.tensors:
        sim.tensors[variable] = Tensor(sim.backend.tensor_type, None, variable)
    return sim.tensors[variable]


def _make_origin_getter(sim: Simulation) -> Callable[[], Origin]:
    def get_origin() -> Origin:
        api = layer = ""
        in_library = True
        for frame in reversed(sim.frames):
            in_library = in_library and frame.is_library
            receiver = frame.slots[0] if frame.program.code.co_argcount else None
            if isinstance(receiver, Source) and issubclass(
                type(receiver.obj), sim.backend.layer_type
            ):
                receiver = sim.builder.load_value(receiver)
            # A decorator's wrapper takes only star arguments, and its name is uninformative.
            if in_library and receiver is not None and frame.program.code.co_name != "forward":
                api = frame.program.code.co_name
            if isinstance(receiver, Value) and issubclass(receiver.cls, sim.backend.layer_type):
                layer = receiver.source.name if receiver.source else receiver.cls.__name__
                break
        return Origin(sim.get_user_stack(), api, layer)

    return get_origin
