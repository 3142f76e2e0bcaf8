"""Python's iterator protocol, and the execution of simulated generators."""

from __future__ import annotations

import itertools
from collections.abc import Iterator as Stream

from sot.diagnostics.reasons import GraphBreak, Reason
from sot.simulator import errors
from sot.simulator.attributes import find_attribute, lookup_special
from sot.simulator.context import SimulatedError, Simulation
from sot.simulator.frame import Generator, Yielded
from sot.values import limits
from sot.values.base import (
    NONE,
    TRUE,
    Constant,
    Instance,
    Iterator,
    Tensor,
    Value,
    is_none,
    make_exception_break,
    make_unsupported_break,
)
from sot.values.builder import is_immutable_type
from sot.values.containers import Sequence


class _GetItemSequence:
    def __getitem__(self, index: int) -> None: ...


_SEQUENCE_ITERATOR = type(iter(_GetItemSequence()))  # type: ignore[call-overload]


def make_iterator(sim: Simulation, cls: type, stream: Stream[Value]) -> Iterator:
    return Iterator(cls, stream, sim.checkpoint)


def is_iterable(sim: Simulation, value: Value) -> bool:
    return any(sim.builder.lookup_in_type(value.cls, name) for name in ("__iter__", "__getitem__"))


def get_iterator(sim: Simulation, iterable: Value) -> Value:
    if isinstance(iterable, (Iterator, Generator)) or _is_c_iterator(iterable):
        return iterable
    if isinstance(iterable, Constant):
        try:
            stream = iter(iterable.obj)
        except TypeError as error:
            raise sim.wrap_error(error) from None
        items = limits.iterate_bounded_range(iterable.obj) if iterable.cls is range else stream
        return make_iterator(sim, type(stream), map(sim.builder.wrap_static, items))
    method = lookup_special(sim, iterable, "__iter__")
    if method is not None:
        iterator = sim.call_function(method, ())
        if sim.builder.lookup_in_type(iterator.cls, "__next__") is None:
            raise make_exception_break(
                f"__iter__ returned a non-iterator of type {iterator.cls.__name__}"
            )
        return iterator
    if sim.builder.lookup_in_type(iterable.cls, "__getitem__") is None:
        raise errors.reproduce_error(sim, iter, iterable)
    return make_iterator(sim, _SEQUENCE_ITERATOR, _iterate_by_index(sim, iterable))


def _is_c_iterator(value: Value) -> bool:
    return is_immutable_type(value.cls) and issubclass(value.cls, Stream)


def _iterate_by_index(sim: Simulation, sequence: Value) -> Stream[Value]:
    indices: range | itertools.count[int] = itertools.count()
    if isinstance(sequence, Tensor):
        length = sim.call_builtin(len, sequence)
        assert isinstance(length, Constant)
        indices = range(length.obj)
    for index in indices:
        getitem = lookup_special(sim, sequence, "__getitem__")
        assert getitem is not None
        try:
            item = sim.call_function(getitem, (Constant(index),))
        except SimulatedError as raised:
            if raised.is_instance_of((IndexError, StopIteration)):
                return
            raise
        yield item


def advance_iterator(sim: Simulation, iterator: Value) -> Value | None:
    """Return the next item of `iterator`, or None if it is exhausted."""
    try:
        if isinstance(iterator, Iterator):
            return _advance_builtin_iterator(sim, iterator)
        if isinstance(iterator, Generator):
            outcome = resume_generator(sim, iterator)
            return outcome.value if isinstance(outcome, Yielded) else None
        return call_next(sim, iterator)
    except SimulatedError as raised:
        if raised.is_instance_of(StopIteration):
            return None
        raise


def _advance_builtin_iterator(sim: Simulation, iterator: Iterator) -> Value | None:
    try:
        return next(iterator.stream, None)
    except (RuntimeError, ValueError) as error:
        if error.__traceback__ is not None and error.__traceback__.tb_next is None:
            if isinstance(error, ValueError):  # `zip` is strict
                raise sim.wrap_error(error) from None
            raise make_exception_break(str(error)) from None  # a dict was mutated during iteration
        raise


def call_next(sim: Simulation, iterator: Value) -> Value:
    if _is_c_iterator(iterator):
        raise GraphBreak(Reason.OUTSIDE_ITERATOR, iterator.cls.__name__)
    method = lookup_special(sim, iterator, "__next__")
    if method is None:
        raise errors.reproduce_error(sim, next, iterator)
    return sim.call_function(method, ())


class _IteratorAdapter:
    """Adapts a simulated iterator to a real one, so that builtins such as `zip` can consume it."""

    def __init__(self, sim: Simulation, iterator: Value) -> None:
        self._sim = sim
        self._iterator = iterator

    def __iter__(self) -> _IteratorAdapter:
        return self

    def __next__(self) -> Value:
        instruction_limit = self._sim.builder.instruction_limit
        instruction_limit.check_operator_count(len(self._sim.recorder.graph.statements))
        instruction_limit.consume(1)
        item = advance_iterator(self._sim, self._iterator)
        if item is None:
            raise StopIteration
        return item


def iterate_values(sim: Simulation, iterable: Value) -> Stream[Value]:
    return _IteratorAdapter(sim, get_iterator(sim, iterable))


def require_pure_length(sim: Simulation, iterable: Value) -> None:
    """Break the graph unless `len(iterable)` is free of side effects, since CPython calls it an
    unspecified number of times while collecting the items."""
    if is_immutable_type(iterable.cls) or isinstance(iterable, Tensor):
        return
    if sim.builder.lookup_in_type(iterable.cls, "__length_hint__"):
        raise make_unsupported_break(
            f"iterable type {iterable.cls.__name__} defines __length_hint__"
        )
    method = lookup_special(sim, iterable, "__len__")
    effect_count = len(sim.builder.side_effects.effects)
    try:
        is_pure = method is None or sim.call_function(method, ()).cls is int
    except SimulatedError:
        is_pure = False
    if not is_pure or len(sim.builder.side_effects.effects) > effect_count:
        raise make_unsupported_break(f"{iterable.cls.__name__}.__len__ has side effects")


def unpack_iterable(sim: Simulation, iterable: Value) -> list[Value]:
    if isinstance(iterable, Sequence) and iterable.cls is iterable.base:
        return iterable.load_values()
    require_pure_length(sim, iterable)
    return list(iterate_values(sim, iterable))


def resume_generator(
    sim: Simulation, generator: Generator, sent: Value = NONE, thrown: Instance | None = None
) -> Value | Yielded:
    """Run `generator` to its next `yield`, and return the `Yielded` item or its return value."""
    frame = generator.frame
    if generator.is_running:
        raise make_exception_break("the generator is already running")
    if frame is None or (thrown is not None and frame.index == 0):
        generator.frame = None
        if thrown is not None:
            raise sim.prepare_raise(thrown)
        return NONE
    if frame.index == 0 and not is_none(sent):
        raise make_exception_break(
            f"cannot send a {sent.cls.__name__} to a generator that has not started"
        )
    if thrown is not None and frame.delegate is not None:
        try:
            delegate_outcome = _throw_into_delegate(sim, frame.delegate, thrown)
        except SimulatedError as raised:
            thrown = raised.exception
        else:
            if isinstance(delegate_outcome, Yielded):
                return delegate_outcome
            thrown, sent = None, delegate_outcome
            frame.index += 1  # past the `yield from`
        frame.delegate = None
    if frame.index and thrown is None:
        frame.stack.append(sent)
    generator.is_running, generator.frame = True, None
    try:
        outcome = sim.run_frame(frame, thrown)
    except SimulatedError as raised:
        if raised.is_instance_of(StopIteration):
            raise _convert_stop_iteration(sim, raised.exception) from None
        raise
    finally:
        generator.is_running = False
    if isinstance(outcome, Yielded):
        generator.frame = frame
    return outcome


def _throw_into_delegate(sim: Simulation, delegate: Value, thrown: Instance) -> Value | Yielded:
    """Throw `thrown` into `delegate`, the iterator of a `yield from`."""
    is_closing = issubclass(thrown.cls, GeneratorExit)
    method = find_attribute(sim, delegate, "close" if is_closing else "throw")
    if method is not None and is_closing:
        sim.call_function(method, ())
    if method is None or is_closing:
        raise SimulatedError(thrown)
    if not isinstance(delegate, Generator):
        raise make_unsupported_break(
            f"throwing {thrown.cls.__name__} into a {delegate.cls.__name__}"
        )
    return resume_generator(sim, delegate, thrown=thrown)


def _convert_stop_iteration(sim: Simulation, stop: Instance) -> SimulatedError:
    raised = sim.make_error(RuntimeError, "generator raised StopIteration")
    raised.exception.fields.update(__cause__=stop, __context__=stop, __suppress_context__=TRUE)
    return raised


def make_stop_iteration(sim: Simulation, result: Value = NONE) -> SimulatedError:
    return sim.make_error(StopIteration, *([] if is_none(result) else [result]))
