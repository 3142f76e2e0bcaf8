"""Builds a partition into a forward and a backward program, and runs them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import paddle

from sot.backend.paddle_api import internals
from sot.backend.paddle_api.internals import DLPACK, Tensor, ops
from sot.backend.pir import memory
from sot.backend.pir.lowering import PirLoweringError, Values, lower_statement
from sot.config import Settings
from sot.diagnostics.interrupts import defer_signals
from sot.diagnostics.signals import reraise_if_signalled
from sot.ir.function_graph import Statement, TensorMeta, Variable

_FEED, _LIST = "pd_op.data", "builtin.combine"
_NEVER_SAVED_OPS = (_FEED, "pd_op.full", "pd_op.full_int_array")
_build_lock = threading.RLock()  # Paddle has one program under construction for all threads


@contextlib.contextmanager
def enter_program(program: Any) -> Iterator[None]:
    """Make Paddle's operators append to `program`."""
    with (
        _build_lock,
        defer_signals(),  # Paddle crashes if reading the call stack of a new operator raises
        paddle.enable_grad(),
        internals.tracer_guard(None),
        paddle.static.program_guard(program, paddle.static.Program()),
    ):
        yield


def trace_statements(
    statements: Sequence[Statement], inputs: dict[Variable, TensorMeta]
) -> tuple[Any, Values]:
    """Return a program of `statements` with `inputs` as its feeds, and each variable's value."""
    program, values = paddle.static.Program(), {}
    with enter_program(program):
        for index, (variable, meta) in enumerate(inputs.items()):
            values[variable] = add_feed(f"input_{index}", meta.shape, meta.dtype)
            values[variable].stop_gradient = meta.stop_gradient
        for statement in statements:
            lower_statement(statement, values)
    return program, values


def add_feed(name: str, shape: Sequence[int], dtype: Any) -> Any:
    """Add an input to the program under construction. A size of -1 in `shape` is dynamic."""
    dtype = internals.get_paddle_dtype(dtype) if isinstance(dtype, str) else dtype
    return internals.static_ops.data(name, list(shape), dtype, internals.NO_PLACE)


class PirRunner:
    """Runs a program on Paddle's executor. Its first `fresh_count` results alias no tensor."""

    def __init__(
        self,
        program: Any,
        inputs: list[Any],
        outputs: list[Any],
        fresh_count: int,
        settings: Settings = (),
    ) -> None:
        with enter_program(program):
            self._run = internals.create_program_runner(program, inputs, outputs, settings)
        self._result_bytes = memory.count_result_bytes(
            op for op in program.global_block().ops if op.name() != _FEED
        )
        self._fresh_count = fresh_count
        self._aliased_indices: list[int] | None = None
        self._lock = threading.Lock()  # the executor keeps its variables between the steps

    def __call__(self, *inputs: Any) -> list[Any]:
        was_enabled = internals.get_grad_mode()
        internals.set_grad_mode(False)
        try:
            # Given a strided tensor, the executor would move that very object to new memory.
            contiguous_inputs = list(inputs)
            if not all(map(Tensor.is_contiguous, inputs)):
                contiguous_inputs = [x if x.is_contiguous() else ops.assign(x) for x in inputs]
            outputs: list[Any]
            if self._aliased_indices is None:
                with _build_lock, memory.configure_first_run(self._result_bytes), self._lock:
                    outputs = self._run(contiguous_inputs)
                self._aliased_indices = _find_aliased_outputs(
                    outputs[: self._fresh_count], contiguous_inputs
                )
            else:
                with self._lock:
                    outputs = self._run(contiguous_inputs)
            for index in self._aliased_indices:
                outputs[index] = ops.assign(outputs[index])
            return outputs
        finally:
            internals.set_grad_mode(was_enabled)


def _find_aliased_outputs(outputs: list[Any], inputs: list[Any]) -> list[int]:
    """Return the indices of the `outputs` that alias an input or an earlier output. Paddle merges
    equal operators, and some of its gradients are views."""
    seen, aliased_indices = set(map(DLPACK.get_address, inputs)), []
    for index, address in enumerate(map(DLPACK.get_address, outputs)):
        if address in seen:
            aliased_indices.append(index)
        seen.add(address)
    return aliased_indices


class ForwardBackwardPair(NamedTuple):
    forward: PirRunner  # from the inputs, to the outputs and then the saved values
    backward: (
        PirRunner  # from the cotangent, the read inputs, the saved values and the placeholders
    )
    gradient_indices: list[int]  # of the inputs that get a gradient
    read_indices: list[int]  # of the inputs that `backward` reads
    placeholders: list[Any]  # tensors of which `backward` reads only the shapes


def differentiate_program(
    program: Any, inputs: list[Any], outputs: list[Any], result: Any, settings: Settings
) -> ForwardBackwardPair:
    """Return a forward and a backward program for the gradient of `result`. Paddle's own autograd
    node for a program can run backward only once."""
    block = program.global_block()
    with enter_program(program):
        cotangent = add_feed("gradient", result.shape, result.dtype)
        forward_ops = {op.id() for op in block.ops}
        target_indices = [index for index, value in enumerate(inputs) if not value.stop_gradient]
        try:
            optional_gradients = internals.compute_static_gradients(
                [result],
                [inputs[index] for index in target_indices],
                [cotangent],
                allow_unused=True,
            )
        except Exception as error:
            reraise_if_signalled(error)
            raise PirLoweringError(f"an operator has no gradient in a program: {error}") from error
    gradients = {
        index: value
        for index, value in zip(target_indices, optional_gradients, strict=True)
        if value is not None
    }
    backward_ops = [op for op in block.ops if op.id() not in forward_ops]
    placeholders = _add_placeholders(program, backward_ops, forward_ops)
    used = internals.ValueSet(
        value for op in backward_ops for value in op.operands_source() if value.initialized()
    )
    read_indices = [index for index, value in enumerate(inputs) if value in used]
    saved = [value for value in used if _is_saved(value, forward_ops)]
    if not gradients or not all(v.is_dense_tensor_type() for v in (*saved, *gradients.values())):
        raise PirLoweringError(f"a gradient of the inputs {target_indices} is missing or sparse")
    backward_inputs = [cotangent, *(inputs[index] for index in read_indices), *saved, *placeholders]
    return ForwardBackwardPair(
        PirRunner(
            *_extract_program(program, inputs, [*outputs, *saved], len(forward_ops)),
            len(outputs),
            settings,
        ),
        PirRunner(
            *_extract_program(program, backward_inputs, list(gradients.values()), 0),
            len(gradients),
            settings,
        ),
        list(gradients),
        read_indices,
        [paddle.empty(value.shape, value.dtype) for value in placeholders],
    )


def _add_placeholders(program: Any, backward_ops: list[Any], forward_ops: set[int]) -> list[Any]:
    """Replace each forward value of which `backward_ops` read only the shape by a feed, and return
    those feeds."""
    feeds: dict[tuple[Any, ...], Any] = {}
    for op in backward_ops:
        for operand in op.operands():
            value = operand.source()
            if not (_is_saved(value, forward_ops) and value.is_dense_tensor_type()):
                continue
            if min(value.shape, default=1) > 0 and _reads_no_data(op, value):
                if (key := (value.dtype, *value.shape)) not in feeds:
                    with enter_program(program):
                        feeds[key] = add_feed(f"unread_{len(feeds)}", value.shape, value.dtype)
                    feeds[key].get_defining_op().move_before(backward_ops[0])
                operand.set_source(feeds[key])
    return list(feeds.values())


def _is_saved(value: Any, forward_ops: set[int]) -> bool:
    producer = value.get_defining_op() if value.initialized() else None
    return (
        producer is not None
        and producer.id() in forward_ops
        and producer.name() not in _NEVER_SAVED_OPS
    )


def _reads_no_data(op: Any, value: Any) -> bool:
    if op.name() == _LIST:
        return all(_reads_no_data(user, op.result(0)) for user in op.result(0).all_used_ops())
    # Paddle's result applies to one of the positions that `value` has among the operands.
    use_count = sum(map(value.is_same, op.operands_source()))
    return use_count == 1 and bool(internals.is_no_need_buffer(op, value))


def _extract_program(
    program: Any, inputs: list[Any], outputs: list[Any], kept_count: int
) -> tuple[Any, list[Any], list[Any]]:
    """Return a copy of `program` that is fed `inputs`, and its inputs and outputs. Unused operators
    are removed, except for the first `kept_count`."""
    mapping = internals.ValueMapping()
    copy = program.clone(mapping)
    block = copy.global_block()
    first = block.ops[0]
    removable_ops = [op for n, op in enumerate(block.ops) if n >= kept_count or op.name() == _FEED]
    inputs, outputs = ([mapping.look_up(value) for value in group] for group in (inputs, outputs))
    with enter_program(copy):
        for index, value in enumerate(inputs):
            if value.get_defining_op().name() != _FEED:
                inputs[index] = add_feed(f"saved_{index}", value.shape, value.dtype)
                inputs[index].get_defining_op().move_before(first)
                value.replace_all_uses_with(inputs[index])
    boundary_values = internals.ValueSet([*inputs, *outputs])
    for op in reversed(removable_ops):
        if all(value.use_empty() and value not in boundary_values for value in op.results()):
            block.remove_op(op)
    return copy, inputs, outputs
