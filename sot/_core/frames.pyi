"""The frame hook, its code caches, and the transfer of frames at a graph break."""

from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

from sot._core.guards import GuardProgram

RUN_EAGERLY: object  # returned by a replacement, before any effect, to run the frame in CPython

class ProfitabilityCounter:
    """Sums the gains of one function's entries, in estimated nanoseconds. When the sum is negative,
    the caches with this counter back off: for `callback`, CPython runs their next frames without a
    lookup. Each backoff is twice as long as the last, until the function is profitable again."""

    callback: object
    best_gain: int
    def __init__(self, callback: object) -> None: ...
    def add(self, gain: int) -> None: ...

class CacheEntry:
    """One translation. `replacement` is called, with the hook disabled, on the values that the
    guards left in the registers `arguments`. With no replacement, CPython runs the frame, and
    `keep_hook` sets whether the frames that it calls still reach the callback. If a replacement
    returns a `Continuation`, that runs and produces the frame's result."""

    callback: object  # the entry matches only while this is the thread's callback
    guards: GuardProgram
    data: Any  # private to the runtime
    profitability: ProfitabilityCounter | None  # each run adds `gain` to it
    gain: int
    def __init__(
        self,
        callback: object,
        guards: GuardProgram,
        replacement: Callable[..., object] | None,
        arguments: Sequence[int] = (),
        keep_hook: bool = False,
    ) -> None: ...

class CodeCache:
    """The cache of one frame start or resume point."""

    skipped: bool  # pass frames through without a lookup; the hook stays on inside them
    closed: bool  # look up the entries, but on a miss act as if skipped
    only_as_entry: bool  # act as if skipped, except for the entry frame of a `Compiled`
    data: Any  # private to the runtime; `reset` sets it to None
    profitability: ProfitabilityCounter | None  # `reset` sets it to None
    program: Any  # the decoded code; `reset` keeps it
    @property
    def entries(self) -> tuple[CacheEntry, ...]: ...
    def add(self, entry: CacheEntry) -> None: ...
    def remove(self, entry: CacheEntry) -> None: ...

class ResumePoint(CodeCache):
    """The cache of a resume offset. `make_code(to_the_end)` is called once per argument value, and
    returns the code that runs from here to the next resume point, or to the end."""

    offset: int
    def __init__(self, offset: int, make_code: Callable[[bool], CodeType]) -> None: ...

class Continuation:
    """A frame suspended at `point`; `slots` are its locals and then its stack, with `ABSENT` for
    NULL.

    Calling it, once and with any arguments, runs the frame to completion: in a loop, CPython runs
    one step with the hook enabled, and the next resume point is looked up. The slots are moved into
    the frame, so the continuation keeps nothing alive. A suspended caller is a continuation at its
    call instruction, with the callee's continuation as the callee.
    """

    def __init__(
        self, point: ResumePoint, globals: dict[str, Any], slots: tuple[object, ...]
    ) -> None: ...
    def __call__(self, *args: object, **kwargs: object) -> object: ...

class _UninterruptedCaller:
    def __getitem__(self, call: tuple[Any, ...]) -> Any: ...

# `CALL_WITHOUT_SIGNAL_CHECK[f, *args]` is `f(*args)`, with no signal handler or thread switch after
# it.
CALL_WITHOUT_SIGNAL_CHECK: _UninterruptedCaller

def restore_frame() -> None:
    """Overwrite the calling resume code's locals and stack placeholders with the slots of the
    running continuation. Then raise the exception, if any, that interrupted the transfer, so that
    the frame's own handlers receive it."""

def suspend_frame(find_point: Callable[[], ResumePoint | None], depth: int) -> object:
    """Return the suspended state of the calling resume code: a copy of its locals, and the `depth`
    items of its stack, which are replaced with None."""

class FrameView:
    """The read-only view of a frame that a callback receives. At a frame's start, on every version,
    arguments are raw, the frame's own cells are `ABSENT`, and free variables are cells."""

    cache: CodeCache  # a ResumePoint, if the frame has already started
    code: CodeType | None  # None at a ResumePoint
    globals: dict[str, Any]
    builtins: dict[str, Any]
    slots: tuple[object, ...]
    is_entry: bool  # this is the frame of the function that a `Compiled` wraps
    @property
    def locals(self) -> dict[str, object]: ...

Callback = Callable[[FrameView], CacheEntry | None]

def set_callback(callback: Callback | None) -> Callback | None: ...
def get_code_cache(code: CodeType) -> CodeCache: ...
def skip_paths(
    prefixes: Sequence[str], except_under: Sequence[str] = ()
) -> tuple[Sequence[str], Sequence[str]]:
    """Skip non-entry frames from the paths `prefixes`, except those under `except_under`. The
    longest matching path decides. Replace the previous rule, and return it."""

def reset() -> None:
    """Clear and reopen every code cache. A skipped one stays skipped."""

class Compiled:
    """Calls `function` with `callback` set. Subclassable."""

    function: Callable[..., Any]
    callback: Callback | None
    def __init__(self, function: Callable[..., Any], callback: Callback | None) -> None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

def watch_profiler(
    state: dict[str, Any], flag: str, start: Callable[[str], Callable[[], object]]
) -> None:
    """Report events while `state[flag]` is true. `start(name)` opens one and returns its closer."""
