"""Python's features are captured with no graph break or fallback."""

import gc
import weakref

import language_corpus
import pytest
from numpy_backend import RUNTIME, Tensor, compile_function
from observation import observe_call
from subprocesses import run_python

parametrize_cases = pytest.mark.parametrize(
    "case", language_corpus.CASES, ids=lambda case: case.__name__
)


def observe_case(function, *values):
    return observe_call(function, [Tensor(values)], language_corpus.__file__)


@parametrize_cases
def test_case_is_captured_without_breaks_and_matches_eager(case):
    function = compile_function(case, full_graph=True)
    for values in ([1, 2], [3, -4], [5, 6, 7]):
        actual, expected = observe_case(function, *values), observe_case(case, *values)
        assert not expected["traceback"]
        assert actual == expected
    # Under `full_graph`, an error whose message only CPython can produce runs eagerly, and counts
    # as a graph break.
    assert (RUNTIME.stats.graph_breaks, RUNTIME.stats.fallbacks) == (0, 0)
    assert RUNTIME.backend.get_run_counts()["replay"] == 3


@parametrize_cases
def test_translation_does_not_retain_arguments(case):
    def retains_argument(function):
        tensor = Tensor([1, 2])
        reference = weakref.ref(tensor)
        function(tensor)
        del tensor
        return reference() is not None

    gc.disable()
    try:
        assert retains_argument(compile_function(case)) <= retains_argument(case)
    finally:
        gc.enable()


def test_closures_are_not_retained_if_numpy_dispatchers_are_python_functions():
    run_python("""
        import gc, importlib.util, sys, weakref
        import numpy

        numpy.prod = lambda values: 1  # a Python function, as before NumPy 1.25
        sys.modules["sot"] = importlib.util.module_from_spec(importlib.util.find_spec("sot"))
        from numpy_backend import RUNTIME, Tensor, compile_function

        call_closure = compile_function(lambda closure: closure() + 1)
        references = []
        for _ in range(3):
            tensor = Tensor([1, 2])
            references.append(weakref.ref(tensor))
            assert call_closure(lambda x=tensor: x).tolist() == [2, 3]
        del tensor
        gc.collect()
        assert [reference() for reference in references] == [None] * 3
        assert RUNTIME.stats.translations == 1
    """)
