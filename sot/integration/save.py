"""Passes exported programs to Paddle's `save`, which keeps its own options and file format."""

from __future__ import annotations

import os
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paddle

from sot._core.frames import Compiled
from sot.backend.export import seen_calls
from sot.backend.export.exporter import export_function
from sot.backend.export.program import ExportedProgram
from sot.backend.paddle_api import internals
from sot.backend.paddle_api.internals import Layer
from sot.backend.pir import programs
from sot.integration.wrappers import StaticFunctionInterface, get_eager_callable, unwrap_compiled

Save = Callable[..., None]


def save(original: Save, target: Any, path: str, input_spec: Any, configs: dict[str, Any]) -> None:
    """Save `target` to `path`. Paddle's `original` exports all that sot has not compiled."""
    layer = internals.unwrap_data_parallel(target) if isinstance(target, Layer) else None
    methods = {"forward": target} if layer is None else _find_compiled_methods(layer, target)
    is_compiled = any(
        isinstance(_unbind_method(method), (StaticFunctionInterface, Compiled))
        for method in methods.values()
    )
    is_enabled = getattr(*internals.TO_STATIC_ENABLED)
    if not (is_compiled and is_enabled and os.path.basename(path)):
        return original(target, path, input_spec, **configs)
    if input_spec is not None and not isinstance(input_spec, (list, tuple)):
        raise TypeError(f"input_spec must be a list or tuple, not {type(input_spec).__name__}")
    if configs.get("skip_forward") and layer is not None:
        methods.pop("forward", None)
    if list(methods) == ["forward"] and _should_use_paddle_exporter(methods["forward"]):
        spec = _select_input_spec(methods["forward"]) if input_spec is None else input_spec
        return original(_prepare_for_paddle(target), path, spec, **configs)
    if input_spec is not None and methods.keys() - {"forward"}:
        raise ValueError(
            f"input_spec applies only to forward; for {sorted(methods)}, pass it to to_static"
        )

    exports = {}
    with internals.dynamic_mode(), internals.preserve_rng_state():
        for name, method in methods.items():
            function = (
                layer if name == "forward" and layer is not None else get_eager_callable(method)
            )
            exports[name] = export_function(function, _select_input_spec(method, input_spec))
    specs = exports["forward"].specs if input_spec and "forward" in exports else None
    is_pruned = configs.keys() & {"output_spec", "input_names_after_prune"}
    if not is_pruned and not all(program.reads_every_argument for program in exports.values()):
        configs = {"skip_prune_program": True, **configs}  # pruning rejects an unused input
    output_directory, prefix = os.path.split(os.path.abspath(path))
    os.makedirs(output_directory, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_directory) as staging_directory:
        original(
            _build_proxy_layer(layer, exports),
            os.path.join(staging_directory, prefix),
            specs,
            **configs,
        )
        _move_saved_files(Path(staging_directory), Path(output_directory))


def _unbind_method(function: Any) -> Any:
    return function.__func__ if type(function) is types.MethodType else function


def _move_saved_files(staging_directory: Path, output_directory: Path) -> None:
    """Move the saved files to `output_directory`, and remove an earlier save's weights where the
    program has none: it would not load beside them."""
    for program in staging_directory.glob("*.json"):
        if not (weights := program.with_suffix(".pdiparams")).exists():
            (output_directory / weights.name).unlink(missing_ok=True)
    for file in list(staging_directory.iterdir()):
        file.replace(output_directory / file.name)


def _find_compiled_methods(layer: Any, wrapper: Any) -> dict[str, Any]:
    """Return the compiled methods of `layer`. If there are any, they include `forward`, unless it
    is missing or Paddle exports it."""
    methods = {name: getattr(layer, name, None) for name in internals.get_method_names(layer)}
    if isinstance(wrapper.forward, StaticFunctionInterface):
        methods["forward"] = wrapper.forward
    compiled = {
        name: method
        for name, method in methods.items()
        if isinstance(method, StaticFunctionInterface)
    }
    is_plain_forward = not isinstance(layer.forward, internals.StaticFunction)
    if compiled and is_plain_forward and type(layer).forward is not Layer.forward:
        compiled.setdefault("forward", layer.forward)
    return compiled


def _should_use_paddle_exporter(function: Any) -> bool:
    """Return whether Paddle exports `function`: so that an unedited script gets the same files as
    without sot, or because no size can be free on another device than the CPU."""
    function = _unbind_method(function)
    is_adopted = isinstance(function, StaticFunctionInterface) and function.declaration.is_adopted
    return is_adopted or paddle.get_device() != "cpu"


def _prepare_for_paddle(target: Any) -> Any:
    function = unwrap_compiled(target)
    if isinstance(function, (Layer, types.FunctionType)):
        return function
    return internals.to_static(function, full_graph=True, backend=None)  # a method


def _select_input_spec(function: Any, input_spec: Any = None) -> Any:
    compiled = _unbind_method(function)
    declared = (
        compiled.declaration.input_spec if isinstance(compiled, StaticFunctionInterface) else None
    )
    for spec in (input_spec, declared, seen_calls.get_recorded_spec(get_eager_callable(function))):
        if spec is not None:
            return spec
    raise ValueError(
        f"paddle.jit.save needs an input_spec for {getattr(function, '__qualname__', function)}, "
        "or an earlier call of it on tensors and constants, with no keyword-only argument"
    )


class _ExportedFunction(internals.StaticFunction):  # type: ignore[misc]
    """The `StaticFunction` from which Paddle's `save` gets an exported program."""

    is_property = False

    def __init__(self, exported: ExportedProgram, weights: dict[int, Any]) -> None:
        self._exported = exported
        self._weights = weights

    def concrete_program_specify_input_spec(self, *_: Any, **__: Any) -> Any:
        program = paddle.static.Program()
        with programs.enter_program(program), internals.graph_tracing_guard(program) as context:
            inputs, outputs = self._exported.build_program(self._get_weight_value)
        weights = context.get_params_with_values()
        return internals.ConcreteProgram(inputs, outputs, weights, None, program)

    def _get_weight_value(self, tensor: Any) -> Any:
        value = internals.convert_tensor_to_value(self._weights[id(tensor)])
        value.persistable = True
        return value


def _deduplicate_names(tensors: list[Any]) -> dict[int, Any]:
    """Return `tensors` by id, with a renamed alias for each whose name is taken. A file identifies
    a weight by its name, which layers from two `unique_name.guard`s can share."""
    weights: dict[int, Any] = {}
    names: set[str] = set()
    for key, tensor in {id(tensor): tensor for tensor in tensors}.items():
        weights[key] = tensor
        if tensor.name in names:
            weights[key] = alias = tensor.detach()
            alias.name, alias.stop_gradient = f"{tensor.name}.{len(names)}", tensor.stop_gradient
        names.add(weights[key].name)
    return weights


def _build_proxy_layer(layer: Any, exports: dict[str, ExportedProgram]) -> Any:
    """Return a layer whose methods are `exports`, and whose state includes all that they read."""
    weights = _deduplicate_names(
        [weight for program in exports.values() for weight in program.weights]
    )
    methods: dict[str, Any] = {
        name: _ExportedFunction(program, weights) for name, program in exports.items()
    }
    state: dict[Any, Any] = dict(weights)
    if layer is not None:
        state = dict(layer.to_static_state_dict()) | state  # of two with one name, the last counts
        for name in internals.get_method_names(layer):
            if isinstance(method := getattr(layer, name, None), internals.StaticFunction):
                methods[name] = method
    members = dict.fromkeys(("to_static_state_dict", *methods), lambda self: state)
    proxy = type(type(layer).__name__, (Layer,), members)()
    vars(proxy).update(methods)
    return proxy
