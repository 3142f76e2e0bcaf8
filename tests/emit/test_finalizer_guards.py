"""A store runs a finalizer immediately, even if it overwrote a constant during translation."""

import paddle
import pytest

import sot


class WithDict:
    pass


class WithSlots:
    __slots__ = ("resource",)


@pytest.mark.parametrize("holder_type", [WithDict, WithSlots])
def test_finalizer_runs_before_the_next_statement(holder_type):
    class Resource:
        def __del__(self):
            log.append("closed")

    def release(x):
        holder.resource = None
        return x + len(log)

    holder, log, results = holder_type(), [], []
    compiled = sot.symbolic_translate(release, executor="replay")
    for create in (int, float, Resource, int):
        holder.resource = create()
        results.append(compiled(paddle.zeros([1])).item())
    assert results == [0, 0, 1, 1]
