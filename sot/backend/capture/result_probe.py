"""Computes the sizes that no shape rule derives, by probing the operator in a guard."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from sot._core.guards import Step
from sot.backend.capture.probe import Call, OutputMeta, ProbeResult, compute_signature, probe_call
from sot.backend.capture.shape_inference import ResultLayout, get_new_results
from sot.diagnostics.reasons import GraphBreak
from sot.guards.sources import Source
from sot.ir.function_graph import Statement, Variable
from sot.ir.primitives import compute_contiguous_strides
from sot.ir.pytree import get_numbers, has_contiguous_strides, map_sizes, tree_leaves, tree_map
from sot.symbolic.expr import get_hint, get_symbols, substitute
from sot.symbolic.shape_env import ShapeEnv
from sot.symbolic.sym_values import SymValue

_MAX_CACHED_CALLS = 1024


class _SizeFunction:
    """Maps the values of a statement's symbols and `SymValue`s to its results' sizes and strides.

    Returns None for values at which the operator raises, or at which its results differ from
    `expected` in more than their sizes.
    """

    def __init__(
        self, statement: Statement, mode: Hashable, keys: list[Source], expected: ProbeResult
    ) -> None:
        self.__name__ = f"result_sizes_of_{statement.name}"
        self._statement = replace(statement, constants=dict(statement.constants))  # with no result
        self._mode, self._keys = mode, keys
        self._structure = _get_structure(expected)
        self._cache = {tuple(key.obj for key in keys): self._get_sizes(expected)}

    def __call__(self, *values: Any) -> tuple[int, ...] | None:
        try:
            return self._cache[values]
        except KeyError:
            sizes = self._probe_sizes(dict(zip(self._keys, values, strict=True)))
        if len(self._cache) >= _MAX_CACHED_CALLS:
            self._cache.clear()
        self._cache[values] = sizes
        return sizes

    def _probe_sizes(self, values: dict[Any, Any]) -> tuple[int, ...] | None:
        def evaluate(leaf: Any) -> Any:
            if type(leaf) is SymValue:
                return values[leaf.source]
            return substitute(leaf, lambda symbol: values[symbol.key])

        statement = map_sizes(evaluate, self._statement)
        operands = {v: replace(v, meta=meta) for v, meta in statement.metas.items()}
        args, kwargs = tree_map(
            lambda leaf: operands[leaf] if type(leaf) is Variable else leaf,
            (statement.args, statement.kwargs),
        )
        call = Call(statement.name, statement.target, args, kwargs)
        constants = {
            operands[v]: np.asarray(value, operands[v].meta.dtype)
            for v, value in statement.constants.items()
        }
        try:
            probe = probe_call(
                call, (compute_signature(call), self._mode), constants, statement.grad_enabled
            )
        except GraphBreak:
            return None
        return self._get_sizes(probe)

    def _get_sizes(self, probe: ProbeResult) -> tuple[int, ...] | None:
        if _get_structure(probe) != self._structure:
            return None
        return tuple(tree_leaves([result.meta[:2] for result in get_new_results(probe)]))


def _get_structure(probe: ProbeResult) -> Hashable:
    """Return the fields of `probe` that the recorder uses, except sizes and strides."""

    def describe_result(leaf: Any) -> Any:
        if type(leaf) is not OutputMeta:
            return leaf
        meta, is_new = leaf.meta, leaf.view_of is None
        empty_axes = tuple(size == 0 for size in meta.shape)
        return (
            empty_axes,
            meta[2:],
            leaf.same_as,
            leaf.view_of,
            is_new and has_contiguous_strides(meta),
        )

    changes = tuple((after.meta[2:], *after[1:]) for after in probe.arguments)
    return tuple(map(describe_result, tree_leaves(probe.result))), changes


class ResultProbe:
    """The guard for one statement. It costs nothing unless `require` is called, or something
    needs one of the symbols of `create_layouts`."""

    def __init__(
        self, env: ShapeEnv, statement: Statement, mode: Hashable, probe: ProbeResult
    ) -> None:
        self._env, self._probe = env, probe
        numbers = get_numbers(statement)
        self._symbols = env.sort_symbols(get_symbols(*numbers))
        keys: Any = [symbol.key for symbol in self._symbols]
        keys += dict.fromkeys(leaf.source for leaf in numbers if type(leaf) is SymValue)
        function = _SizeFunction(statement, mode, keys, probe)
        self._source = env.scalars.guards.apply_function(function, *keys)

    def require(self) -> None:
        """Guard that the operator succeeds, with results of the recorded kinds and aliasing."""
        for symbol in self._symbols:
            self._env.to_value(self._env.get_symbol_expr(symbol))
        self._env.scalars.guards.add_check(Step.IS_NOT, self._source, None)

    def create_layouts(self) -> list[ResultLayout]:
        """Return the layout of each new result, with a new symbol for each size."""
        guards = self._env.scalars.guards
        sources = (
            guards.apply_function(operator.getitem, self._source, guards.get_constant_source(index))
            for index in range(len(self._source.obj))
        )
        layouts = []
        for result in get_new_results(self._probe):
            shape, strides = (
                [self._create_symbol(next(sources)) for _ in result.meta.shape] for _ in range(2)
            )
            if result.view_of is None and has_contiguous_strides(result.meta):
                strides = list(compute_contiguous_strides(shape))
            assert tuple(map(get_hint, shape)) == result.meta.shape
            layouts.append(ResultLayout(tuple(shape), tuple(strides)))
        return layouts

    def _create_symbol(self, source: Source) -> int:
        return self._env.create_symbol(source) if source.obj else 0
