from array import array
from collections.abc import Callable, Sequence
from typing import Any

from sot._core.tensors import DLPackBridge

class ProgramRunner:
    """Calls a program's kernels on tensors, and returns its outputs as new contiguous tensors.

    `inputs` and `outputs` are `TensorMeta`s. A call raises `failure(False)`
    if a kernel fails. Before any kernel runs, it raises `failure(True)` if a tensor has an
    unexpected layout, or if one of `program.written_inputs` may overlap itself or another input.

    `sizing` is for a program with symbolic sizes. It holds the number of symbols, whose values
    follow the tensors in each call; a function that compiles a list of `SymInt`s to a function of
    those values; and a function that returns a contiguous copy of an input with unexpected strides.
    """

    program: Any
    def __init__(
        self,
        bridge: DLPackBridge,
        program: Any,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        threads: int,
        failure: Callable[[bool], BaseException],
        sizing: tuple[int, Callable[..., Any], Callable[[Any], Any]] | None = None,
    ) -> None: ...
    def __call__(self, *args: Any) -> tuple[Any, ...]: ...
    def call_releasing(self, releases: list[tuple[int, ...]], *args: Any) -> tuple[Any, ...]:
        """Run the program, and return parts of the last input's memory to the system meanwhile.

        Each release is a count of launches, in ascending order, and then the byte offset and the
        byte count of a range that no later launch reads.
        """

    def call_flat(self, tensors: tuple[Any, ...], values: array[float]) -> bool:
        """Run a program that has one-dimensional inputs, no outputs and one symbol.

        Each of `tensors` is flattened, and the symbol is the size of the first. `values`, an array
        of doubles, is the last input. Return False, having run nothing, if `tensors` do not fit.
        """

    def get_flat_address(self, tensors: tuple[Any, ...]) -> int:
        """Return the address of the first tensor if `tensors` fit `call_flat`, or else 0.

        They fit if all are contiguous, nonempty, on the CPU and of the expected dtypes and sizes,
        and if no written one overlaps another.
        """

def watch_profiler(
    state: dict[str, Any], flag: str, start: Callable[[str], Callable[[], object]]
) -> None:
    """While `state[flag]` is true, `start(name)` opens an event and returns its closer."""
