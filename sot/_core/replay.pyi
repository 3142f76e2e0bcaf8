"""Runs a sequence of calls over a register file, and dispatches between executors."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

class StepKind(enum.IntEnum):
    CALL = ...  # the result goes to a register
    SAVE = ...  # the result is called, to undo later steps, if the run fails
    CHECK = ...  # a false result fails the run

def build_list(*items: Any) -> list[Any]: ...
def build_tuple(*items: Any) -> tuple[Any, ...]: ...

class ReplayStep:
    def __init__(
        self,
        kind: StepKind,
        function: Callable[..., Any],
        operands: Sequence[int],
        keywords: Sequence[str],
        result: int,
        dead: Sequence[int],
    ) -> None:
        """`keywords` name the last operands. The `dead` registers are cleared afterwards."""

class Replay:
    """Each run works on its own copy of `registers`, with its inputs in the first of them.

    A run that fails rolls back and raises `fail(index of the failed check, or None)`. Past the
    step `last_undoable`, an exception passes through, as `KeyboardInterrupt` always does.
    """

    def __init__(
        self,
        steps: Sequence[ReplayStep],
        registers: Sequence[Any],
        input_count: int,
        outputs: Sequence[int],
        last_undoable: int,
        fail: Callable[[int | None], BaseException],
    ) -> None: ...
    def __call__(self, *inputs: Any) -> tuple[Any, ...]: ...

class RunCounter:
    count: int

class TieredGraph:
    """Replays for `replay_count` calls, and then runs the result of `tier_up`, unless that is None.

    If `tier_up` or its result returns `NotImplemented`, that call is replayed. If `tier_up` returns
    that or raises, the next call calls it again.
    """

    def __init__(
        self,
        replay: Replay,
        replay_runs: RunCounter,
        tier_up: Callable[[], Callable[..., Any] | None] | None,
        replay_count: int,
        compiled_runs: RunCounter,
    ) -> None: ...
    def __call__(self, *inputs: Any) -> tuple[Any, ...]: ...

class ProfilerDispatch:
    """Calls `profiled_function` while `namespace[name]` is true, and `function` while it is not."""

    def __init__(
        self,
        namespace: dict[str, Any],
        name: str,
        profiled_function: Callable[..., Any],
        function: Callable[..., Any],
    ) -> None: ...
    def __call__(self, *inputs: Any) -> Any: ...

class FlagReader:
    """Packs C++ booleans into an int: bit 0 from the function at `getter`, and the following bits
    from the variables at `addresses`."""

    def __init__(self, getter: int, addresses: list[int]) -> None: ...
    def __call__(self) -> int: ...
