"""Runs a call on example tensors, to record its results' metadata, aliasing and effects."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sot.backend.capture.example_tensors import ExampleTensor, FillPattern, get_tensor_meta
from sot.backend.ops import get_op
from sot.backend.ops.constant_folding import MAX_CONSTANT_SIZE
from sot.backend.paddle_api import internals
from sot.backend.paddle_api.internals import DLPACK, Tensor
from sot.diagnostics.reasons import GraphBreak, Reason
from sot.diagnostics.signals import reraise_if_signalled
from sot.ir.dtype import DType
from sot.ir.function_graph import UNKNOWN_META, TensorMeta, Variable
from sot.ir.pytree import find_variables, get_operands, tree_map

_CACHE_SIZE = 20_000
_NON_NUMPY_DTYPES = (DType.BFLOAT16, DType.FLOAT8_E4M3FN, DType.FLOAT8_E5M2)


class Call(NamedTuple):
    name: str
    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True, slots=True, eq=False)
class OutputMeta:
    """A tensor in a probe's result. Indices refer to the order of `find_variables`."""

    meta: TensorMeta
    same_as: int | None = None  # it is this argument
    view_of: int | None = None
    shares_layout: bool = False  # a new layout for either is a new layout for both
    shares_autograd_meta: bool = False  # and so is a new `stop_gradient`
    value: np.ndarray | None = None
    decoder: str = ""  # as for a `Storage`


class InputMutation(NamedTuple):
    """The state of an argument after the call."""

    meta: TensorMeta
    written: bool
    moved: bool  # to other memory
    version_increment: int = 0  # by how much its `inplace_version` rose


class ProbeResult(NamedTuple):
    result: Any  # with `OutputMeta` for each tensor
    arguments: tuple[InputMutation, ...]
    uses_rng: bool


class _ProbeState(threading.local):
    active = False


_probe_state = _ProbeState()
_probe_cache: dict[Hashable, ProbeResult] = {}


def hide_example_tensors(pack: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return the user's `pack` hook, disabled during probes: `recompute` counts its calls."""
    return lambda tensor: tensor if _probe_state.active else pack(tensor)


def clear_probe_cache() -> None:
    _probe_cache.clear()


def compute_signature(call: Call) -> Hashable:
    """Return all that the result of `call` depends on, apart from modes and tensor values."""
    indices: dict[Variable, int] = {}

    def freeze(data: Any) -> Any:
        kind = type(data)
        if kind is Variable:
            return indices.setdefault(data, len(indices)), data.meta
        if kind is tuple or kind is list:
            return kind, *map(freeze, data)
        if kind is slice:
            return kind, freeze(data.start), freeze(data.stop), freeze(data.step)
        if kind is dict:
            return kind, *data, *map(freeze, data.values())
        if kind is np.ndarray or isinstance(data, np.generic):
            return kind, data.dtype, data.shape, data.tobytes()
        if kind is float or kind is complex:
            return kind, repr(data)
        if not isinstance(data, Hashable):
            raise GraphBreak(Reason.UNSUPPORTED_PYTHON, f"a {kind.__name__} passed to {call.name}")
        return kind, data

    return call.target, freeze(call.args), freeze(call.kwargs)


def probe_call(
    call: Call, key: Hashable, values: Mapping[Variable, np.ndarray], grad_enabled: bool
) -> ProbeResult:
    """Return the cached or new probe of `call`. `key` holds its signature and the modes, and
    `values` its known arguments."""
    key = key, grad_enabled, *[(v in values and values[v].tobytes()) for v in get_operands(call)]
    result = _probe_cache.get(key)
    if result is None:
        if len(_probe_cache) >= _CACHE_SIZE:
            clear_probe_cache()
        was_enabled = internals.get_grad_mode()
        _probe_state.active = True
        internals.set_grad_mode(grad_enabled)
        try:
            result = _probe_cache[key] = _try_fill_patterns(call, values)
        finally:
            internals.set_grad_mode(was_enabled)
            _probe_state.active = False
    return result


def _try_fill_patterns(call: Call, values: Mapping[Variable, np.ndarray]) -> ProbeResult:
    patterns = list(FillPattern)
    if get_op(call.name).needs_positive_integers:
        patterns = [FillPattern.ONES]
    elif get_op(call.name).has_known_effects or len(values) == len(get_operands(call)):
        patterns = [FillPattern.ZEROS]
    for pattern in patterns:
        try:
            return _ProbeRun(call, values, pattern).run()
        except Exception as error:
            reraise_if_signalled(error)
            message = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
    raise GraphBreak(Reason.OPERATOR_ERROR, f"{call.name}: {message}")


class _ProbeRun:
    def __init__(
        self, call: Call, values: Mapping[Variable, np.ndarray], pattern: FillPattern
    ) -> None:
        self.call = call
        self.variables = get_operands(call)
        self.op = get_op(call.name)
        self.uses_rng = self.op.uses_rng(call.args)
        self.is_exact = not self.uses_rng and (
            len(values) == len(self.variables)
            or (self.op.reads_only_metadata and not find_variables((call.args[1:], call.kwargs)))
        )
        target, args = call.target, call.args
        if self.uses_rng:
            target, args = self.op.remove_rng_use(target, args)
        elif not self.is_exact:
            args = self.op.get_probe_args(args, call.kwargs)
        self.target, self.args = target, args
        values = {**self.op.get_example_values(args), **values}
        workspace = self.op.get_workspace_operands(args)  # a copied one looks empty
        self.examples = {
            v: ExampleTensor(
                UNKNOWN_META if v in workspace else v.meta,
                _choose_fill_pattern(v, pattern),
                values.get(v),
            )
            for v in find_variables((args, call.kwargs))
        }

    def run(self) -> ProbeResult:
        args, kwargs = tree_map(self._get_example_tensor, (self.args, self.call.kwargs))
        examples = list(self.examples.values())
        before = [
            (get_tensor_meta(example.tensor), internals.get_inplace_version(example.tensor))
            for example in examples
        ]
        changed: set[int | None] = set()
        if self.op.has_known_effects:
            result = self.target(*args, **kwargs)
        else:
            result, changed = self._run_and_find_effects(lambda: self.target(*args, **kwargs))
        if self.args is not self.call.args and not self.uses_rng:  # its operands were shortened
            unchanged = tuple(
                InputMutation(variable.meta, False, False) for variable in self.variables
            )
            return ProbeResult(OutputMeta(get_tensor_meta(result)), unchanged, False)
        outputs: dict[int, OutputMeta] = {}
        described = tree_map(lambda leaf: self._describe_leaf(leaf, outputs), result)
        if not self.op.is_view and not self.op.has_known_effects:
            # An operator that returns an argument's memory has most likely written to it.
            changed |= {n for output in outputs.values() for n in (output.same_as, output.view_of)}
        after = []
        for index, (variable, example) in enumerate(self.examples.items()):
            meta, version = (
                get_tensor_meta(example.tensor),
                internals.get_inplace_version(example.tensor),
            )
            versions = version - before[index][1]
            written = index in changed or versions != 0
            moved = meta.size > 0 and DLPACK.get_address(example.tensor) != example.address
            meta = variable.meta if meta == before[index][0] else meta
            after.append(InputMutation(meta, written, moved, versions))
        return ProbeResult(described, tuple(after), self.uses_rng)

    def _get_example_tensor(self, leaf: Any) -> Any:
        return self.examples[leaf].tensor if type(leaf) is Variable else leaf

    def _run_and_find_effects(self, run: Callable[[], Any]) -> tuple[Any, set[int | None]]:
        """Run an operator with unknown effects. Also return the indices of changed arguments."""
        contents = [example.memory.tobytes() for example in self.examples.values()]
        # With a second thread, the generator may have been advanced by that thread.
        state = internals.generator.get_state() if threading.active_count() == 1 else None
        try:
            result = run()
        finally:
            if state is not None and internals.has_rng_advanced_since(state):
                internals.generator.set_state(state)
                self.uses_rng, self.is_exact = True, False
        pairs = enumerate(zip(self.examples.values(), contents, strict=True))
        return result, {n for n, (example, old) in pairs if example.memory.tobytes() != old}

    def _describe_leaf(self, leaf: Any, outputs: dict[int, OutputMeta]) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if id(leaf) not in outputs:
            outputs[id(leaf)] = self._describe_tensor(leaf)
        return outputs[id(leaf)]

    def _describe_tensor(self, tensor: Any) -> OutputMeta:
        if self.op.is_decoder:
            return OutputMeta(UNKNOWN_META, decoder=self.call.name)
        meta = get_tensor_meta(tensor)
        value = None
        if self.is_exact and _can_be_constant(meta) and not self.op.may_be_uninitialized:
            value = tensor.numpy()
        for index, example in enumerate(self.examples.values()):
            if tensor is example.tensor:
                return OutputMeta(meta, same_as=index, value=value)
        for index, example in enumerate(self.examples.values()):
            if meta is not UNKNOWN_META and internals.shares_memory(tensor, example.tensor):
                layout = internals.shares_implementation(tensor, example.tensor)
                shares_autograd_meta = layout and _shares_autograd_meta(tensor, example.tensor)
                return OutputMeta(meta, None, index, layout, shares_autograd_meta, value)
        return OutputMeta(meta, value=value)


def _choose_fill_pattern(variable: Variable, pattern: FillPattern) -> FillPattern:
    """Return `pattern`, or zeros for an index tensor among identity matrices."""
    is_index = pattern is FillPattern.IDENTITY and not variable.meta.dtype.is_inexact
    return FillPattern.ZEROS if is_index else pattern


def _can_be_constant(meta: TensorMeta) -> bool:
    return (
        meta is not UNKNOWN_META
        and meta.size <= MAX_CONSTANT_SIZE
        and meta.dtype not in _NON_NUMPY_DTYPES
    )


def _shares_autograd_meta(view: Any, base: Any) -> bool:
    flag, base_flag = view.stop_gradient, base.stop_gradient
    view.stop_gradient = not flag
    follows = base.stop_gradient != base_flag
    view.stop_gradient = flag
    return follows
