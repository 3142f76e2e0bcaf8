"""The `replay` executor: converts statements to steps that call Paddle's own kernels."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from sot._core.replay import Replay, ReplayStep, StepKind, build_list, build_tuple
from sot._core.tensors import TensorPredicate
from sot.backend.capture import graph_recorder, modes
from sot.backend.capture.dynamic_inputs import make_pattern
from sot.backend.paddle_api import internals
from sot.backend.paddle_api.internals import DLPACK
from sot.diagnostics.signals import reraise_if_signalled
from sot.ir.backend_protocol import GraphFailed
from sot.ir.function_graph import CHECK, UNKNOWN_META, Effect, Statement, TensorMeta, Variable
from sot.ir.primitives import compute_contiguous_strides
from sot.ir.pytree import find_variables, tree_leaves
from sot.symbolic.expr import SymInt, is_symbolic

_MAX_SNAPSHOT_SIZE = 1 << 16  # elements


class SaveCall(NamedTuple):
    """A call whose result, when called, undoes the statement that follows."""

    function: Callable[..., Callable[[], object]]
    args: tuple[Any, ...]


RollbackPlan = dict[Statement, list[SaveCall]]


def _plan_rollback(statements: Sequence[Statement]) -> RollbackPlan:
    """Return what to save before each of `statements`, to roll it back if a later one fails."""
    fallible = [n for n, item in enumerate(statements) if item.effects & Effect.MAY_FAIL]
    last_fallible = max(fallible, default=-1)
    plan: RollbackPlan = {}
    saved: set[object] = set()
    for index, statement in enumerate(statements):
        saves: dict[object, SaveCall] = {}
        if statement.effects & Effect.SETS_GLOBAL_STATE:
            mode = modes.MODES_BY_NAME[statement.name]
            saves[mode] = SaveCall(_save_state, (mode.get, mode.set))
        elif index <= last_fallible:
            saves = _get_saves(statement)
        if saves:
            plan[statement] = [save for key, save in saves.items() if key not in saved]
            saved.update(saves)
    return plan


def _get_saves(statement: Statement) -> dict[object, SaveCall]:
    saves: dict[object, SaveCall] = {}
    if statement.effects & Effect.RANDOM:
        generator = internals.generator
        saves[generator] = SaveCall(_save_state, (generator.get_state, generator.set_state))
    for variable in statement.written:
        if not variable.storage.is_input:
            continue
        if statement.name == graph_recorder.SET_STOP_GRADIENT:
            old = not statement.args[1]
            saves[variable, statement.name] = SaveCall(partial, (statement.target, variable, old))
        else:
            if statement.version_increment or not _can_snapshot(statement, variable):
                saves[variable, "version"] = SaveCall(_save_version, (variable,))
            if _can_snapshot(statement, variable):
                saves[variable] = SaveCall(DLPACK.take_snapshot, (variable,))
            elif statement.written_index is None:
                saves[variable] = SaveCall(_save_slice, (variable, (...,)))
            else:
                saves[variable, statement] = SaveCall(
                    _save_slice, (variable, statement.written_index)
                )
    return saves


def _can_snapshot(statement: Statement, variable: Variable) -> bool:
    """Return whether copying all the memory of `variable` costs about as little as the write."""
    meta = statement.metas[variable]
    if statement.written_index is None and meta.strides == compute_contiguous_strides(meta.shape):
        return meta is not UNKNOWN_META
    is_static = not is_symbolic(*meta.shape, *meta.strides) and meta is not UNKNOWN_META
    return is_static and meta.storage_span <= _MAX_SNAPSHOT_SIZE


def _save_slice(tensor: Any, index: tuple[Any, ...]) -> Callable[[], object]:
    """Return a function that restores the current values of `tensor[index]`."""
    tensor = tensor.detach()
    index = tuple(part.clone() if isinstance(part, internals.Tensor) else part for part in index)
    return partial(internals.set_item, tensor, index, internals.get_item(tensor, index).clone())


def _save_state(get: Callable[[], Any], set: Callable[[Any], object]) -> Callable[[], object]:
    return partial(set, get())


def _save_version(tensor: Any) -> Callable[[], object]:
    return partial(internals.set_version, tensor, internals.get_inplace_version(tensor))


def build_replay(
    statements: Sequence[Statement],
    inputs: Iterable[Variable],
    outputs: Iterable[Variable],
) -> Replay:
    plan, builder = _plan_rollback(statements), _ReplayBuilder(list(inputs))
    for statement in statements:
        builder.add_statement(statement, plan.get(statement))
    return builder.finish(outputs)


def _make_failure(signatures: dict[int, Hashable], mismatch: int | None) -> GraphFailed:
    if mismatch is not None:
        graph_recorder.mispredicted_signatures.add(signatures[mismatch])
    elif (error := sys.exc_info()[1]) is not None:
        reraise_if_signalled(error)
    return GraphFailed(mispredicted=mismatch is not None)


def _has_length(parts: Any, length: int) -> bool:
    return isinstance(parts, (list, tuple)) and len(parts) == length


class _ReplayBuilder:
    def __init__(self, inputs: list[Variable]) -> None:
        self.input_count = len(inputs)
        self.registers: list[Any] = [None] * len(inputs)  # as each run starts
        self.variable_registers = {variable: index for index, variable in enumerate(inputs)}
        self.constants: dict[int, int] = {}
        self.calls: list[tuple[StepKind, Callable[..., Any], list[int], tuple[str, ...], int]] = []
        self.signatures: dict[int, Hashable] = {}
        self.last_undoable: int | None = None

    def add_statement(self, statement: Statement, saves: list[SaveCall] | None) -> None:
        for save in saves or ():
            self.emit_step(
                StepKind.SAVE, save.function, [self.load_operand(item) for item in save.args]
            )
        operands = [
            self.load_operand(item) for item in (*statement.args, *statement.kwargs.values())
        ]
        if statement.name == CHECK:
            self.emit_check(statement.target, operands, statement)
            return
        result = self.emit_step(StepKind.CALL, statement.target, operands, tuple(statement.kwargs))
        writes_input = any(item.storage.is_input for item in statement.written)
        if writes_input and saves is None and self.last_undoable is None:
            self.last_undoable = len(self.calls) - 1
        self.store_result(statement.result, result, statement)

    def emit_step(
        self,
        kind: StepKind,
        function: Callable[..., Any],
        operands: list[int],
        keywords: tuple[str, ...] = (),
    ) -> int:
        self.registers.append(None)
        self.calls.append((kind, function, operands, keywords, len(self.registers) - 1))
        return len(self.registers) - 1

    def load_operand(self, data: Any) -> int:
        if type(data) is Variable:
            return self.variable_registers[data]
        if isinstance(data, SymInt):
            return self.emit_step(
                StepKind.CALL, data.function, list(map(self.load_operand, data.symbols.values))
            )
        if Variable not in (kinds := set(map(type, tree_leaves(data)))) and SymInt not in kinds:
            if id(data) not in self.constants:
                self.constants[id(data)] = len(self.registers)
                self.registers.append(data)
            return self.constants[id(data)]
        if type(data) is dict:
            return self.emit_step(StepKind.CALL, dict, [self.load_operand(list(data.items()))])
        if type(data) is slice:
            parts = [self.load_operand(item) for item in (data.start, data.stop, data.step)]
            return self.emit_step(StepKind.CALL, slice, parts)
        build = build_list if type(data) is list else build_tuple
        return self.emit_step(StepKind.CALL, build, [self.load_operand(item) for item in data])

    def store_result(self, result: Any, register: int, statement: Statement) -> None:
        needs_check = statement.effects & Effect.MAY_CHANGE_METADATA
        if type(result) is Variable:
            self.variable_registers.setdefault(result, register)
            if needs_check and statement.metas[result] is not UNKNOWN_META:
                self.emit_result_check(statement.metas[result], register, statement)
        elif find_variables(result):
            if needs_check:
                self.emit_check(_has_length, [register, self.load_operand(len(result))], statement)
            for index, part in enumerate(result):
                if find_variables(part):
                    item = self.emit_step(
                        StepKind.CALL, operator.getitem, [register, self.load_operand(index)]
                    )
                    self.store_result(part, item, statement)

    def emit_result_check(self, meta: TensorMeta, register: int, statement: Statement) -> None:
        if not statement.is_dynamic:
            return self.emit_check(TensorPredicate(DLPACK, meta), [register], statement)
        sizes = [self.load_operand(size) for size in meta.shape if is_symbolic(size)]
        return self.emit_check(make_pattern(meta).matches, [register, *sizes], statement)

    def emit_check(
        self, predicate: Callable[..., bool], operands: list[int], statement: Statement
    ) -> None:
        self.signatures[len(self.calls)] = statement.signature
        self.emit_step(StepKind.CHECK, predicate, operands)

    def finish(self, outputs: Iterable[Variable]) -> Replay:
        returned = [self.variable_registers[item] for item in outputs]
        needed = {*returned, *self.constants.values(), *range(self.input_count)}
        steps = []
        for kind, function, operands, keywords, result in reversed(self.calls):
            dead = [item for item in dict.fromkeys((*operands, result)) if item not in needed]
            needed.update(operands)
            steps.append(ReplayStep(kind, function, operands, keywords, result, dead))
        last_undoable = len(steps) if self.last_undoable is None else self.last_undoable
        fail = partial(_make_failure, self.signatures)
        return Replay(steps[::-1], self.registers, self.input_count, returned, last_undoable, fail)
