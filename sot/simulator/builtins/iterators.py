"""Iterators and generators. The real `zip` and `itertools` iterate over symbolic values."""

from __future__ import annotations

import itertools
import operator
import types
from collections.abc import Callable, Iterable
from collections.abc import Iterator as Stream
from functools import partial
from typing import Any

from sot.diagnostics.reasons import GraphBreak, Reason
from sot.simulator import errors, iteration, operators, polyfills
from sot.simulator.attributes import lookup_special
from sot.simulator.builtins.registry import get_methods, register_handler
from sot.simulator.context import SimulatedError, Simulation
from sot.simulator.frame import Generator, Yielded
from sot.simulator.iteration import iterate_values, make_iterator, unpack_iterable
from sot.simulator.raising import instantiate_exception
from sot.values.base import (
    FALSE,
    NONE,
    Constant,
    Iterator,
    Value,
    is_none,
    make_exception_break,
    make_unsupported_break,
)

_ZERO, _ONE = Constant(0), Constant(1)


@register_handler(iter)
def _call_iter(sim: Simulation, iterable: Value, sentinel: Value | None = None, /) -> Value:
    if sentinel is None:
        return iteration.get_iterator(sim, iterable)
    calls = iterate_values(
        sim, sim.call_builtin(polyfills.iterate_until_sentinel, iterable, sentinel)
    )
    return make_iterator(sim, type(iter(int, 0)), calls)


@register_handler(next)
def _call_next(sim: Simulation, iterator: Value, default: Value | None = None, /) -> Value:
    if default is not None:
        return iteration.advance_iterator(sim, iterator) or default
    if isinstance(iterator, Generator):
        return _call_send(sim, iterator, NONE)
    if not isinstance(iterator, Iterator):
        return iteration.call_next(sim, iterator)
    item = iteration.advance_iterator(sim, iterator)
    if item is None:
        raise iteration.make_stop_iteration(sim)
    return item


_EMPTY: tuple[Any, ...] = ([], (), range(0), "", {}, {}.values(), {}.items(), set())
_ITERATORS: tuple[type, ...] = (
    *(type(iter(container)) for container in _EMPTY),
    *(types.GeneratorType, zip, map, filter, enumerate, itertools.chain, itertools.count),
    *(itertools.cycle, itertools.islice, itertools.repeat),
)


@register_handler(*get_methods(_ITERATORS, "__iter__ __next__"), pass_original=True)
def _call_iterator_method(sim: Simulation, method: Any, iterator: Value, /) -> Value:
    if method.__name__ == "__iter__":
        return iterator
    if not isinstance(iterator, (Iterator, Generator)):
        raise GraphBreak(Reason.OUTSIDE_ITERATOR, iterator.cls.__name__)
    return _call_next(sim, iterator)


def _require_simulated_generator(generator: Value) -> Generator:
    if not isinstance(generator, Generator):
        raise GraphBreak(Reason.OUTSIDE_ITERATOR, "generator")
    return generator


def _unwrap_yielded(sim: Simulation, outcome: Value | Yielded) -> Value:
    if isinstance(outcome, Yielded):
        return outcome.value
    raise iteration.make_stop_iteration(sim, outcome)


@register_handler(types.GeneratorType.send)
def _call_send(sim: Simulation, generator: Value, value: Value, /) -> Value:
    return _unwrap_yielded(
        sim, iteration.resume_generator(sim, _require_simulated_generator(generator), value)
    )


@register_handler(types.GeneratorType.throw)
def _call_throw(
    sim: Simulation,
    generator: Value,
    exception_type: Value,
    value: Value = NONE,
    _: Value = NONE,
    /,
) -> Value:
    if not is_none(value) and not issubclass(value.cls, BaseException):
        raise make_unsupported_break(f"generator.throw got a value of type {value.cls.__name__}")
    exception = instantiate_exception(sim, exception_type if is_none(value) else value)
    if sim.handled_exception not in (None, exception):
        raise make_unsupported_break(
            f"throwing {exception.cls.__name__} while another exception is handled"
        )
    return _unwrap_yielded(
        sim,
        iteration.resume_generator(sim, _require_simulated_generator(generator), thrown=exception),
    )


@register_handler(types.GeneratorType.close)
def _call_close(sim: Simulation, generator: Value, /) -> Value:
    try:
        outcome = iteration.resume_generator(
            sim, _require_simulated_generator(generator), thrown=sim.new_exception(GeneratorExit)
        )
    except SimulatedError as raised:
        if raised.is_instance_of(GeneratorExit):
            return NONE
        raise
    if isinstance(outcome, Yielded) or not is_none(outcome):
        raise make_unsupported_break(
            "generator.close() on a generator that then yields or returns a value"
        )
    return NONE


def _wrap_real_iterator(
    sim: Simulation, cls: type, *args: Any, yields_tuples: bool = False, **kwargs: Any
) -> Value:
    """Return a simulated iterator over the real `cls(*args, **kwargs)`. Set `yields_tuples` if its
    items are tuples of values."""
    try:
        items: Stream[Any] = cls(*args, **kwargs)
    except (TypeError, ValueError):
        raise make_exception_break(f"invalid arguments for {cls.__name__}") from None
    return make_iterator(sim, cls, map(sim.builder.new_tuple, items) if yields_tuples else items)


def _adapt_iterables(sim: Simulation, iterables: tuple[Value, ...]) -> list[Stream[Value]]:
    return [iterate_values(sim, iterable) for iterable in iterables]


def _adapt_function(sim: Simulation, function: Value) -> Callable[..., Value]:
    return lambda *args: sim.call_function(function, args)


def _adapt_predicate(sim: Simulation, predicate: Value) -> Callable[[Value], bool]:
    return lambda item: operators.evaluate_truth(
        sim, item if is_none(predicate) else sim.call_function(predicate, (item,))
    )


class _LazyIterable:
    """An iterable that is not read until the real constructor has validated its other arguments."""

    def __init__(self, read: Callable[..., Iterable[Value]], sim: Simulation, value: Value) -> None:
        self._read = partial(read, sim, value)

    def __iter__(self) -> Stream[Value]:
        return iter(self._read())


def _convert_optional_count(sim: Simulation, value: Value) -> int | None:
    if is_none(value):
        return None
    if (
        sim.builder.lookup_in_type(value.cls, "__index__") is None
    ):  # each constructor has its own error
        raise make_exception_break(f"count must be an integer, not {value.cls.__name__}")
    return operators.convert_to_index(sim, value)


@register_handler(zip)
def _call_zip(sim: Simulation, /, *iterables: Value, strict: Value = FALSE) -> Value:
    return _wrap_real_iterator(
        sim,
        zip,
        *_adapt_iterables(sim, iterables),
        strict=operators.evaluate_truth(sim, strict),
        yields_tuples=True,
    )


@register_handler(enumerate)
def _call_enumerate(sim: Simulation, /, iterable: Value, start: Value = _ZERO) -> Value:
    indices = map(Constant, itertools.count(operators.convert_to_index(sim, start)))

    def prepend_index(item: Value) -> Value:
        return sim.builder.new_tuple((next(indices), item))

    return make_iterator(sim, enumerate, map(prepend_index, iterate_values(sim, iterable)))


@register_handler(map)
def _call_map(sim: Simulation, function: Value, /, *iterables: Value) -> Value:
    return _wrap_real_iterator(
        sim, map, _adapt_function(sim, function), *_adapt_iterables(sim, iterables)
    )


@register_handler(
    filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile, pass_original=True
)
def _call_filter(sim: Simulation, cls: type, predicate: Value, iterable: Value, /) -> Value:
    return _wrap_real_iterator(
        sim, cls, _adapt_predicate(sim, predicate), iterate_values(sim, iterable)
    )


@register_handler(reversed)
def _call_reversed(sim: Simulation, sequence: Value, /) -> Value:
    if isinstance(sequence, Constant):
        try:
            items = reversed(sequence.obj)
        except TypeError as error:
            raise sim.wrap_error(error) from None
        return make_iterator(sim, type(items), map(sim.builder.wrap_static, items))
    method = lookup_special(sim, sequence, "__reversed__")
    if method is not None:
        return sim.call_function(method, ())
    if sim.builder.lookup_in_type(sequence.cls, "__getitem__") is None:
        raise errors.reproduce_error(sim, reversed, sequence)
    indices = map(Constant, reversed(range(operators.get_length(sim, sequence).obj)))
    return make_iterator(sim, reversed, map(partial(operators.get_item, sim, sequence), indices))


@register_handler(itertools.chain)
def _call_chain(sim: Simulation, /, *iterables: Value) -> Value:
    return _call_chain_from_iterable(sim, NONE, sim.builder.new_tuple(iterables))


@register_handler(vars(itertools.chain)["from_iterable"])
def _call_chain_from_iterable(sim: Simulation, _: Value, iterables: Value, /) -> Value:
    streams = map(partial(iterate_values, sim), iterate_values(sim, iterables))
    return make_iterator(sim, itertools.chain, itertools.chain.from_iterable(streams))


@register_handler(itertools.islice)
def _call_islice(sim: Simulation, iterable: Value, /, *bounds: Value) -> Value:
    limits = [_convert_optional_count(sim, bound) for bound in bounds]
    return _wrap_real_iterator(
        sim, itertools.islice, _LazyIterable(iterate_values, sim, iterable), *limits
    )


@register_handler(itertools.repeat)
def _call_repeat(sim: Simulation, /, object: Value, times: Value | None = None) -> Value:
    return _wrap_real_iterator(
        sim,
        itertools.repeat,
        object,
        *([] if times is None else [operators.convert_to_index(sim, times)]),
    )


@register_handler(itertools.count)
def _call_count(sim: Simulation, /, start: Value = _ZERO, step: Value = _ONE) -> Value:
    if (
        not isinstance(start, Constant)
        or not isinstance(step, Constant)
        or {start.cls, step.cls} - {int, float}
    ):
        raise make_unsupported_break(
            f"itertools.count got a {start.cls.__name__} start and a {step.cls.__name__} step"
        )
    return make_iterator(sim, itertools.count, map(Constant, itertools.count(start.obj, step.obj)))


@register_handler(itertools.cycle, itertools.pairwise, pass_original=True)
def _call_cycle_or_pairwise(sim: Simulation, cls: type, iterable: Value, /) -> Value:
    return _wrap_real_iterator(
        sim, cls, iterate_values(sim, iterable), yields_tuples=cls is itertools.pairwise
    )


@register_handler(*filter(None, [getattr(itertools, "batched", None)]), pass_original=True)
def _call_batched(sim: Simulation, cls: type, /, iterable: Value, n: Value) -> Value:
    return _wrap_real_iterator(
        sim,
        cls,
        _LazyIterable(iterate_values, sim, iterable),
        _convert_optional_count(sim, n),
        yields_tuples=True,
    )


@register_handler(itertools.zip_longest)
def _call_zip_longest(sim: Simulation, /, *iterables: Value, fillvalue: Value = NONE) -> Value:
    return _wrap_real_iterator(
        sim,
        itertools.zip_longest,
        *_adapt_iterables(sim, iterables),
        fillvalue=fillvalue,
        yields_tuples=True,
    )


@register_handler(itertools.product)
def _call_product(sim: Simulation, /, *iterables: Value, repeat: Value = _ONE) -> Value:
    pools = [_LazyIterable(unpack_iterable, sim, iterable) for iterable in iterables]
    return _wrap_real_iterator(
        sim,
        itertools.product,
        *pools,
        repeat=_convert_optional_count(sim, repeat),
        yields_tuples=True,
    )


@register_handler(
    itertools.permutations,
    itertools.combinations,
    itertools.combinations_with_replacement,
    pass_original=True,
)
def _call_combinatoric(sim: Simulation, cls: type, /, iterable: Value, r: Value = NONE) -> Value:
    if cls is itertools.permutations and not (is_none(r) or issubclass(r.cls, int)):
        raise make_exception_break(f"r must be an int, not {r.cls.__name__}")
    return _wrap_real_iterator(
        sim,
        cls,
        _LazyIterable(unpack_iterable, sim, iterable),
        _convert_optional_count(sim, r),
        yields_tuples=True,
    )


@register_handler(itertools.accumulate)
def _call_accumulate(
    sim: Simulation, /, iterable: Value, func: Value = NONE, *, initial: Value = NONE
) -> Value:
    combine = _adapt_function(sim, sim.builder.wrap_static(operator.add) if is_none(func) else func)
    start = None if is_none(initial) else initial
    return _wrap_real_iterator(
        sim, itertools.accumulate, iterate_values(sim, iterable), combine, initial=start
    )


@register_handler(itertools.starmap)
def _call_starmap(sim: Simulation, function: Value, iterable: Value, /) -> Value:
    arguments = map(partial(unpack_iterable, sim), iterate_values(sim, iterable))
    return _wrap_real_iterator(sim, itertools.starmap, _adapt_function(sim, function), arguments)


@register_handler(itertools.compress)
def _call_compress(sim: Simulation, /, data: Value, selectors: Value) -> Value:
    items = iterate_values(sim, data)
    return _wrap_real_iterator(
        sim,
        itertools.compress,
        items,
        map(_adapt_predicate(sim, NONE), iterate_values(sim, selectors)),
    )


@register_handler(itertools.tee)
def _call_tee(sim: Simulation, iterable: Value, count: Value = Constant(2), /) -> Value:  # noqa: B008
    if operators.convert_to_index(sim, count) < 0:
        raise make_exception_break("itertools.tee requires n >= 0")
    copies = itertools.tee(iterate_values(sim, iterable), operators.convert_to_index(sim, count))
    return sim.builder.new_tuple(make_iterator(sim, type(copy), copy) for copy in copies)


@register_handler(itertools.groupby)
def _call_groupby(sim: Simulation, /, iterable: Value, key: Value = NONE) -> Value:
    groups = sim.call_builtin(polyfills.iterate_groups, iteration.get_iterator(sim, iterable), key)
    return make_iterator(sim, itertools.groupby, iterate_values(sim, groups))
