"""The exceptions and warnings that users see."""

from __future__ import annotations

from sot.diagnostics.reasons import CaptureAbort


class GraphBreakError(RuntimeError):
    """A graph break or fallback occurred in code that must be captured as one graph."""

    @classmethod
    def from_abort(cls, abort: CaptureAbort) -> GraphBreakError:
        error = cls(str(abort))
        vars(error).update(reason=abort.reason, stack=abort.stack)
        return error


class SaveError(GraphBreakError):
    """`paddle.jit.save` cannot represent the code as a saved program."""


class FallbackWarning(RuntimeWarning):
    """A function runs eagerly because `sot` could not translate it."""


class MismatchError(RuntimeError):
    """Under SOT_VERIFY=1, a graph's result differs from that of Paddle's kernels."""
