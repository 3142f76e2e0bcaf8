"""Exports a function: finds example sizes, proves its graph, and validates the program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import paddle

from sot.backend.export.capture import CapturedPath
from sot.backend.export.conditions import Axis
from sot.backend.export.errors import make_save_error
from sot.backend.export.examples import ExampleArguments, Sizes, propose_sizes
from sot.backend.export.program import ExportedProgram
from sot.backend.export.proof import prove_graph
from sot.backend.export.validation import validate_program
from sot.diagnostics.errors import SaveError
from sot.ir.backend_protocol import GraphFailed

_MAX_EXAMPLE_COUNT = 48
_ROLLBACK_HINT = "To have Paddle's exporter try instead, call rollback() on the compiled function."


def export_function(function: Callable[..., Any], input_spec: Any) -> ExportedProgram:
    """Return the program that equals `function` at every size that `input_spec` allows, or raise
    `SaveError`."""
    _initialize_attention()
    examples = ExampleArguments(function, input_spec)
    errors: list[SaveError] = []  # of the examples on which the simulation succeeds
    example_errors: list[SaveError] = []
    rejected_paths: list[list[bool]] = []
    for sizes, tensors, path in _capture_examples(function, examples):
        if path.abort is not None:
            if not path.abort.is_error:
                raise make_save_error(f"it is not one graph. {path.abort}\n{_ROLLBACK_HINT}")
            cause = f"it fails on {examples.describe_sizes(sizes)}. {path.abort}"
            example_errors.append(make_save_error(cause))
            continue
        branch_values = [branch.value for branch in path.guards.branches]
        if branch_values in rejected_paths:
            continue
        capture_path = functools.partial(_capture_forced_path, function, examples, sizes)
        try:
            graph = prove_graph(path, capture_path)
            exported = ExportedProgram(graph, examples.specs, tensors)
            validate_program(exported)
            return exported
        except GraphFailed:
            errors.append(make_save_error(f"it fails on example {examples.describe_sizes(sizes)}"))
        except SaveError as error:
            errors.append(error)
            rejected_paths.append(branch_values)
            # If only small sizes take this path, as when a cache covers them, the program for
            # larger sizes may hold for them too.
            if not path.guards.find_bounded_sizes():
                break
    raise (*errors, *example_errors)[0]


@functools.cache
def _initialize_attention() -> None:
    """Call Paddle's attention once. Its first call queries the device, which is a graph break."""
    query = paddle.zeros([1, 1, 1, 1], "float32")
    paddle.nn.functional.scaled_dot_product_attention(query, query, query)


def _capture_forced_path(
    function: Callable[..., Any],
    examples: ExampleArguments,
    sizes: Sizes,
    forced_values: Sequence[bool],
    fixed_sizes: Mapping[Axis, int],
) -> CapturedPath:
    """Simulate `function` at `sizes`, but for those of `fixed_sizes` if they take little memory."""
    if examples.fits_element_limit(resized := {**sizes, **fixed_sizes}):
        sizes = resized
    return examples.capture_path(function, examples.create_tensors(sizes), forced_values)


def _capture_examples(
    function: Callable[..., Any], examples: ExampleArguments
) -> Iterator[tuple[Sizes, list[Any], CapturedPath]]:
    """Yield a simulation of `function` at each of the initial sizes, and then at the sizes that the
    error of the longest failed simulation suggests, such as the width of a weight."""
    attempted_sizes: list[Sizes] = []
    candidates, longest_step_count = iter(examples.list_initial_sizes()), -1
    proposals: Iterator[Sizes] = iter(())
    while len(attempted_sizes) < _MAX_EXAMPLE_COUNT:
        sizes = next(candidates, None)
        if sizes is None and (sizes := next(proposals, None)) is None:
            return
        if sizes in attempted_sizes or not examples.fits_element_limit(sizes):
            continue
        attempted_sizes.append(sizes)
        tensors = examples.create_tensors(sizes)
        path = examples.capture_path(function, tensors)
        yield sizes, tensors, path
        if path.abort is not None and path.step_count > longest_step_count:
            longest_step_count, proposals = path.step_count, propose_sizes(path, sizes)
