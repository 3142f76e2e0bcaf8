"""Counters that another thread increments while a graph runs. A wrapped graph simulates it."""

import types

import numpy_backend
import pytest
from numpy_backend import Tensor, compile_function


def make_counters():
    class Counted:
        __slots__ = ("__dict__", "in_slot")
        on_class = 0

    counted, table, items, in_cell = Counted(), {"key": 0.5}, [0, 0], 0
    counted.in_slot = counted.in_dict = 0

    def increment_counters():
        nonlocal in_cell
        in_cell += 1
        counted.in_slot += 1
        counted.in_dict = counted.in_dict + 2 - 1
        Counted.on_class += 1
        table["key"] += 1
        items[0] -= 1
        items[1] += 1

    def read_counters():
        return in_cell, counted.in_slot, counted.in_dict, Counted.on_class, table, items

    return increment_counters, read_counters


def test_concurrent_increments_are_not_lost(monkeypatch):
    increment_counters, read_counters = make_counters()
    compile_graph = numpy_backend.Backend.compile

    def compile_with_increment(*args):
        run = compile_graph(*args)
        return lambda *inputs: increment_counters() or run(*inputs)

    monkeypatch.setattr(numpy_backend.Backend, "compile", compile_with_increment)
    function = compile_function(lambda x: increment_counters() or x + 1, full_graph=True)
    for _ in range(4):
        function(Tensor([1.0]))
    assert read_counters() == (8, 8, 8, 8, {"key": 8.5}, [-8, 8])


@pytest.mark.parametrize(
    "mutate",
    [
        lambda state: state.items.insert(0, 50),
        lambda state: state.items.__setitem__(-1, 50),
        lambda state: state.items.__setitem__(0, 50),
    ],
)
def test_overwrite_after_list_mutation_is_not_treated_as_increment(mutate):
    def function(state):
        incremented = state.items[0] + 1
        mutate(state)
        state.items[0] = incremented

    state = types.SimpleNamespace(items=[3])
    compile_function(function, full_graph=True)(state)
    assert state.items[0] == 4
