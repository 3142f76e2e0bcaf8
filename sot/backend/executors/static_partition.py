"""Consecutive statements that become one program, and one node of Paddle's autograd graph."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from sot.backend.autograd.node import CompiledAutogradFunction
from sot.backend.autograd.saved_tensors import EagerSaves
from sot.backend.capture.example_tensors import ExampleTensor, FillPattern, get_tensor_meta
from sot.backend.executors.replay import build_replay
from sot.backend.executors.tiering import ReplayBackoff
from sot.backend.paddle_api.internals import Tensor, ops
from sot.backend.pir import programs
from sot.backend.pir.gradient_layouts import infer_gradient_metas, wrap_with_layouts
from sot.backend.pir.lowering import PirLoweringError
from sot.backend.pir.transposed_inputs import build_transpose_pair
from sot.config import Settings
from sot.diagnostics.signals import reraise_if_signalled
from sot.ir.function_graph import UNKNOWN_META, Effect, Statement, Storage, TensorMeta, Variable
from sot.ir.pytree import find_variables, get_operands

PROGRAM = "static"  # the name of the statement that replaces a partition


class StaticPartition:
    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self.outputs: list[Variable] = []
        self.result: Variable | None = None  # the one output that has a gradient
        self.operands: set[Variable] = set()
        self.storages: set[Storage] = set()
        self.written_storages: set[Storage] = set()
        self._metas: dict[Variable, TensorMeta] = {}

    def prepend_statement(self, statement: Statement, outputs: list[Variable]) -> None:
        self.statements.insert(0, statement)
        self.outputs += outputs
        self._metas |= statement.metas
        self.result = next((v for v in outputs if not self._metas[v].stop_gradient), self.result)
        self.operands.update(get_operands(statement))
        self.storages.update(variable.storage for variable in statement.metas)
        self.written_storages.update(variable.storage for variable in statement.written)

    @functools.cached_property
    def inputs(self) -> list[Variable]:
        inputs: dict[Variable, None] = {}
        results: set[Variable] = set()
        for statement in self.statements:
            inputs |= dict.fromkeys(v for v in get_operands(statement) if v not in results)
            results.update(find_variables(statement.result))
        return list(inputs)

    def compile_statements(
        self, backoff: ReplayBackoff, saves: EagerSaves, settings: Settings
    ) -> list[Statement]:
        """Return the statements that prepare the program's inputs and then run it."""
        transposes = [
            build_transpose_pair(variable, self._metas[variable], self.statements[0])
            for variable in self.inputs
        ]
        transposes, extended = list(filter(None, transposes)), StaticPartition()
        for statement in reversed([*(inverse for _, inverse in transposes), *self.statements]):
            extended.prepend_statement(statement, [])
        extended.outputs, extended.result = self.outputs, self.result
        return [
            *(transpose for transpose, _ in transposes),
            extended._build_call(backoff, saves, settings),
        ]

    def _build_call(
        self, backoff: ReplayBackoff, saves: EagerSaves, settings: Settings
    ) -> Statement:
        metas = {variable: self._metas[variable] for variable in (*self.inputs, *self.outputs)}
        program, values = programs.trace_statements(
            self.statements, {v: metas[v] for v in self.inputs}
        )
        if missing := set(self.outputs) - values.keys():
            raise PirLoweringError(f"the program lacks {len(missing)} of the partition's outputs")
        inputs, outputs = ([values[v] for v in group] for group in (self.inputs, self.outputs))
        run: Callable[..., Any]
        if self.result is None:
            run = programs.PirRunner(program, inputs, outputs, len(outputs), settings)
            self._validate_runner(run, self._create_examples(), self.outputs)
        else:
            pair = programs.differentiate_program(
                program, inputs, outputs, values[self.result], settings
            )
            self._validate_pair(pair, self.result)
            run = self._wrap_with_autograd(pair, self.result, backoff, saves)
        effects = functools.reduce(operator.or_, (s.effects for s in self.statements))
        origin = self.statements[0].origin
        call = Statement(PROGRAM, run, tuple(self.inputs), {}, self.outputs, origin, metas, effects)
        if effects & Effect.WRITES:
            call.written = tuple(v for s in self.statements for v in s.written)
        return call

    # A program that builds may still lack a kernel, so it first runs on example tensors.

    def _create_examples(self) -> list[Any]:
        constants = {v: value for s in self.statements for v, value in s.constants.items()}
        return [self._create_example(variable, constants.get(variable)) for variable in self.inputs]

    def _create_example(self, variable: Variable, value: Any = None) -> Any:
        meta = self._metas[variable]._replace(stop_gradient=True, is_leaf=True)
        return ExampleTensor(
            meta, FillPattern.ONES if variable.meta.dtype.is_inexact else FillPattern.ZEROS, value
        ).tensor

    def _validate_runner(
        self, run: programs.PirRunner, arguments: list[Any], expected_results: list[Variable]
    ) -> list[Any]:
        """Return `run(*arguments)`, after checking its first results against `expected_results`."""
        # Either case would abort Paddle's executor.
        if not arguments or UNKNOWN_META in map(get_tensor_meta, arguments):
            raise PirLoweringError(
                f"the program needs at least one input, all initialized; got {len(arguments)}"
            )
        try:
            results = run(*arguments)
        except Exception as error:
            reraise_if_signalled(error)
            raise PirLoweringError(f"the program raises {type(error).__name__}") from error
        for variable, meta in zip(expected_results, map(get_tensor_meta, results), strict=False):
            expected = self._metas[variable]
            if any(getattr(meta, n) != getattr(expected, n) for n in ("shape", "dtype", "device")):
                raise PirLoweringError(f"the program gives {meta}, expected {expected}")
        return results

    def _validate_pair(self, pair: programs.ForwardBackwardPair, result: Variable) -> None:
        examples = self._create_examples()
        saved = self._validate_runner(pair.forward, examples, self.outputs)[len(self.outputs) :]
        arguments = [
            self._create_example(result),
            *(examples[n] for n in pair.read_indices),
            *saved,
            *pair.placeholders,
        ]
        self._validate_runner(
            pair.backward, arguments, [self.inputs[index] for index in pair.gradient_indices]
        )

    def _wrap_with_autograd(
        self,
        pair: programs.ForwardBackwardPair,
        result: Variable,
        backoff: ReplayBackoff,
        saves: EagerSaves,
    ) -> Callable[..., list[Any]]:
        """Return a function that runs `pair.forward`, and gives `result` an autograd node."""
        order = [
            *pair.gradient_indices,
            *(n for n in range(len(self.inputs)) if n not in pair.gradient_indices),
        ]
        sources = [self.inputs[index] for index in order]
        retained = [*sources, *self.outputs]
        retained_storages = {variable.storage for variable in retained}
        version_checked = {
            variable.storage
            for statement in self.statements
            if any(v.storage in retained_storages for v in statement.metas)
            and len({v.storage for v in statement.metas}) > 1  # a view saves nothing
            for variable in saves(statement)
        }
        backward = self._match_eager_gradients(pair, sources, result)
        autograd_function = CompiledAutogradFunction(
            lambda *arguments: tuple(backward(*arguments[:-1], *arguments[-1], *pair.placeholders)),
            functools.partial(self._build_replay, sources, result),
            backoff.start_backoff,
            self._metas[result],
            len(pair.gradient_indices),
            len(sources),
            [order.index(index) for index in pair.read_indices],
            [
                index
                for index, variable in enumerate(retained)
                if variable.storage in version_checked
            ],
        )
        aliasers = [(index, _select_aliaser(self._metas[self.inputs[index]])) for index in order]
        count, result_index = len(self.outputs), self.outputs.index(result)
        forward, gradient_indices = pair.forward, pair.gradient_indices

        def run(*inputs: Any) -> list[Any]:
            results = forward(*inputs)
            outputs, saved = results[:count], results[count:]
            aliases = [
                create_alias(inputs[n]) if create_alias else inputs[n]
                for n, create_alias in aliasers
            ]
            aliases += map(Tensor.detach, outputs)
            outputs[result_index] = autograd_function(
                outputs[result_index], saved, *[inputs[n] for n in gradient_indices], *aliases
            )
            return outputs

        return run

    def _match_eager_gradients(
        self, pair: programs.ForwardBackwardPair, sources: list[Variable], result: Variable
    ) -> Callable[..., list[Any]]:
        """Return the backward program, with eager's strides for gradients of the graph's inputs."""
        examples = dict(zip(self.inputs, self._create_examples(), strict=True))
        for variable, tensor in examples.items():
            tensor.stop_gradient = self._metas[variable].stop_gradient
        metas = infer_gradient_metas(
            self._build_replay(sources, result),
            [examples[variable] for variable in sources],
            len(pair.gradient_indices),
            self._create_example(result),
        )
        visible = {n: meta for n, meta in enumerate(metas) if sources[n].storage.is_input}
        return wrap_with_layouts(pair.backward, visible)

    def _build_replay(self, sources: list[Variable], result: Variable) -> Any:
        """Return a replay for higher-order gradients, which does not update statistics again."""
        replay = build_replay(self.statements, sources, [result])
        written = [variable.storage in self.written_storages for variable in sources]
        return lambda *inputs: replay(
            *(x.clone() if needs_copy else x for x, needs_copy in zip(inputs, written, strict=True))
        )


def _select_aliaser(meta: TensorMeta) -> Callable[[Any], Any] | None:
    """Return a function that aliases a tensor of `meta` so that no later operator can change the
    alias's autograd node, or None if none is needed."""
    if meta.stop_gradient:
        return Tensor.detach  # type: ignore[no-any-return]
    if meta.is_leaf:
        return None
    axes = list(range(len(meta.shape)))
    return lambda tensor: ops.transpose(tensor, axes)
