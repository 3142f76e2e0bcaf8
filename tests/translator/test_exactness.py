"""Edge cases of Python's semantics. Each scenario runs eagerly, and then compiled."""

import abc
import builtins
import collections
import contextvars
import enum
import functools
import itertools
import random
import re
import types
import typing
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from numpy_backend import compile_function
from observation import observe_call

SCENARIOS = []


def register_scenario(scenario):
    SCENARIOS.append(scenario)
    return scenario


class Plain:
    pass


class Finalizable:
    value = 1

    def __del__(self):
        print("finalised")


@register_scenario
def finalize_locals(wrap):
    def function():
        alone, listed = Finalizable(), [Finalizable(), Finalizable()]
        del alone
        print("between")
        listed = None
        print("after")

    wrap(function)()


@register_scenario
def finalize_attributes(wrap):
    def function(owner):
        owner.held = owner.held.value
        print("after")

    wrap(function)(SimpleNamespace(held=Finalizable()))


@register_scenario
def abandon_generators(wrap):
    def items():
        try:
            yield from (1, 2)
        finally:
            print("closed")

    def function():
        for _ in enumerate(items()):
            break
        print("between")
        any(items())
        print("after")

    wrap(function)()


@register_scenario
def clear_weak_references(wrap):
    owner = SimpleNamespace(held=Plain())
    reference = weakref.ref(owner.held)

    def function():
        local = Plain()
        other = weakref.ref(local)
        owner.held = local = None
        return reference(), other()

    return wrap(function)()


@register_scenario
def replace_builtins(wrap):
    def function():
        original = len
        try:
            builtins.len = functools.lru_cache(lambda _: 7)
            results = len("a"), random.random() < 1, (lambda: len("ab"))()
        finally:
            builtins.len = original
        return results

    return wrap(function)()


@register_scenario
def call_self_referential_callable(wrap):
    class Endless:
        pass

    def function():
        try:
            Endless()()
        except RecursionError:
            return "stopped"

    Endless.__call__ = Endless()
    return wrap(function)()


@register_scenario
def call_bound_pattern_methods(wrap):
    pattern = re.compile("a")
    function = wrap(lambda held: (pattern.sub(lambda _: "b", "aa"), held("b", "ca")))
    return function(pattern.sub)


@register_scenario
def store_equal_keys_of_different_types(wrap):
    def function(table):
        table[1], table[True], table[1.0] = "abc"
        return table

    return wrap(function)({})


@register_scenario
def iterate_new_sets(wrap):
    def function(words, preexisting):
        thinned = set(range(100))
        thinned -= {number for number in range(100) if number % 31}
        common = set(words) & set(words[::2]) | {"z"}
        table = dict.fromkeys(words)
        return thinned, common, {15, 7, 23, 31}, preexisting | {8}, table.keys() - words[:9]

    words = [str(number) for number in range(40)]
    return [list(result) for result in wrap(function)(words, {16, 0, 24})]


@register_scenario
def split_symbolic_strings(wrap):
    function = wrap(lambda text: (text.split(), text.split()))
    return [function(text) for text in ("a b", "c d", "e f g")]


@register_scenario
def use_ids_as_keys(wrap):
    numbers, first, second = {}, Plain(), Plain()
    function = wrap(lambda obj: (numbers.setdefault(id(obj), len(numbers)), id(obj) == id(first)))
    return [function(obj) for obj in (first, second, first, second)]


@register_scenario
def call_len_as_length_hint(wrap):
    class LoggingIterable:
        def __iter__(self):
            return iter("ab")

        def __len__(self):
            print("asked")
            return 2

    class Endless(LoggingIterable):
        def __len__(self):
            raise RuntimeError("no length")

    return wrap(lambda: (list(LoggingIterable()), tuple(LoggingIterable()), list(Endless())))()


@register_scenario
def compare_virtual_subclasses(wrap):
    class Base(abc.ABC):
        def __eq__(self, other):
            return "base"

    @Base.register
    class Virtual:
        def __eq__(self, other):
            return "virtual"

    def function():
        Virtual.__len__ = lambda self: 0
        return Base() == Virtual(), isinstance(Virtual(), collections.abc.Sized)

    return wrap(function)()


@register_scenario
def register_singledispatch_after_translation(wrap):
    kind = functools.singledispatch(lambda value: "object")
    function = wrap(lambda value: kind(value))
    before = function(1)
    kind.register(int, lambda value: "int")
    return before, function(1), function("a")


@register_scenario
def compare_tuple_enum_members(wrap):
    Pairs = enum.Enum("Pairs", {"FIRST": (1, 2)}, type=tuple)
    return wrap(lambda: (Pairs.FIRST == (1, 2), (1, 2) == Pairs.FIRST, (0,) + Pairs.FIRST))()


@register_scenario
def call_special_methods_set_to_none(wrap):
    class NonIterable:
        __iter__ = None
        hidden = property()

    def function(attempt):
        try:
            attempt(NonIterable())
        except Exception as error:
            return repr(error)

    attempts = (lambda obj: list(obj), lambda obj: 1 in obj, lambda obj: obj.hidden)
    return [wrap(function)(attempt) for attempt in attempts]


@register_scenario
def apply_string_operators_to_protocol_operands(wrap):
    class Count:
        def __index__(self):
            return 2

    def function(buffer):
        try:
            return "ab" * Count(), b"a" + buffer
        except TypeError:
            return None

    return wrap(function)(memoryview(b"b"))


@register_scenario
def access_context_variables(wrap):
    variable = contextvars.ContextVar("variable")
    function = wrap(lambda: (variable.get("unset"), variable.set(1) and variable.get()))
    return function(), function(), contextvars.Context().run(function)


@register_scenario
def emit_numpy_warnings(wrap):
    function = wrap(lambda: np.float64(1) / 0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(), function()
    return len(caught)


@register_scenario
def run_weak_reference_callbacks(wrap):
    holder, log = SimpleNamespace(held=Plain()), []
    weakref.finalize(holder.held, log.append, "freed")

    def function():
        holder.held = None
        return len(log)

    return wrap(function)()


@register_scenario
def construct_generic_class(wrap):
    labels = []

    class Box(typing.Generic[typing.AnyStr]):
        def __init__(self, label):
            labels.append(label)

    function = wrap(lambda: Box[str]("a").__orig_class__.__args__)
    return function(), function(), labels


@register_scenario
def finalize_container_items(wrap):
    def function(table, queue):
        table[1] = None
        print("between")
        queue.pop()
        print("after")

    wrap(function)({1: Finalizable()}, [*range(9), Finalizable()])


@register_scenario
def check_isinstance_of_proxy(wrap):
    class Proxy:
        def __getattribute__(self, name):
            print(name)
            return getattr({}, name)

    classes = (dict, collections.abc.Mapping, Proxy, object, list)
    return wrap(lambda proxy: [isinstance(proxy, cls) for cls in classes])(Proxy())


@register_scenario
def call_stateful_enum_methods(wrap):
    state = SimpleNamespace()

    class Level(enum.Enum):
        LOW, HIGH = 1, 2

        def __lt__(self, other):
            return state.flag

        def __index__(self):
            return int(state.flag)

    function, results = wrap(lambda: (min(Level.LOW, Level.HIGH).name, "ab"[Level.LOW])), []
    for state.flag in (False, True, False):
        results.append(function())
    return results


@register_scenario
def emit_warnings_from_symbolic_numpy_scalars(wrap):
    function = wrap(lambda n: (np.log(np.float32(2) - n), n * n))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in (0, 1, 0, 2, 3, 1 << 20):
            function(np.int32(n))
    return [(str(warning.message), warning.filename, warning.lineno) for warning in caught]


@register_scenario
def read_recorded_warnings(wrap):
    def function(log):
        warnings.warn("counted", stacklevel=1)
        return len(log)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        counts, shown = [wrap(function)(caught) for _ in range(2)], []
        warnings.showwarning = lambda *_: shown.append(None)
        return counts, wrap(function)(shown)


@register_scenario
def store_into_locals_dict(wrap):
    def function():
        first = locals()
        locals()["stored"] = 1
        exec("executed = 2")
        return first is locals(), locals().get("stored"), locals().get("executed")

    return wrap(function)()


@register_scenario
def validate_itertools_arguments(wrap):
    factories = [
        itertools.islice,
        itertools.permutations,
        itertools.combinations,
        getattr(itertools, "batched", itertools.combinations_with_replacement),
        lambda items, count: itertools.product(items, repeat=count),
    ]

    def function(factory, is_iterable, count):
        items = (letter for letter in "abc")
        try:
            result = list(factory(items if is_iterable else None, count))
        except Exception as error:
            result = repr(error)
        return result, list(items)

    cases = itertools.product(factories, (True, False), (-1, 0, 2, None, "2", np.int64(2)))
    return [wrap(types.FunctionType(function.__code__.replace(), globals()))(*c) for c in cases]


def observe_scenario(scenario, wrap):
    return observe_call(lambda: scenario(wrap), (), __file__)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_scenario_matches_eager(scenario):
    expected = observe_scenario(scenario, lambda function: function)
    assert observe_scenario(scenario, compile_function) == expected
