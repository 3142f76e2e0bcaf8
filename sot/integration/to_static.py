"""Adds `backend="sot"` to `paddle.jit.to_static`, and routes `paddle.jit.save` to sot."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from sot.backend.capture import probe
from sot.backend.optimizers import step_hooks
from sot.backend.paddle_api import internals, patches
from sot.config import Options
from sot.integration import profiler, wrappers
from sot.integration.compilation import compile_function, get_unwrapped_code
from sot.simulator import markers

BACKEND_NAME = "sot"
_PICKLED_WRAPPERS_MODULE = "sot.backend.wrappers"  # in the pickles of release 0.1.0

_adopts_default_calls = False


@functools.cache
def install_backend() -> None:
    """Apply the patches of Paddle that precede any compilation. Later calls do nothing."""
    patches.patch_to_static(_dispatch_to_static)
    patches.patch_save(_dispatch_save)
    patches.patch_unwrap_decorators(wrappers.unwrap_compiled)
    patches.patch_layer_setstate(wrappers.rebind_forward)
    patches.patch_saved_tensors_hooks(probe.hide_example_tensors)
    patches.patch_embedding()
    patches.patch_optimizer_steps(step_hooks.try_step_after_native_backward)
    profiler.install_profiler_events()
    sys.modules[_PICKLED_WRAPPERS_MODULE] = wrappers


def adopt_default_calls() -> None:
    """Make each later `to_static` call that would use Paddle's bytecode translator use sot."""
    global _adopts_default_calls
    _adopts_default_calls = True


def _dispatch_to_static(
    original: Callable[..., Any],
    function: Any = None,
    input_spec: Any = None,
    build_strategy: Any = None,
    backend: Any = "CINN",
    **kwargs: Any,
) -> Any:
    """Handle a call of `to_static`, with sot or with Paddle's `original`."""
    if kwargs.pop("property", False):  # a property is never compiled: only `save` reads it
        return original(function, input_spec, property=True, full_graph=True)
    if isinstance(backend, str) and backend.lower() == BACKEND_NAME:
        return _compile_to_static(function, input_spec, build_strategy, False, **kwargs)
    if _adopts_default_calls and internals.is_translator_default(kwargs.get("full_graph")):
        return _compile_to_static(function, input_spec, build_strategy, True)
    return original(function, input_spec, build_strategy, backend, **kwargs)


def _dispatch_save(
    original: Callable[..., None], layer: Any, path: str, input_spec: Any = None, **configs: Any
) -> None:
    from sot.integration.save import save  # the exporter is slow to import

    save(original, layer, path, input_spec, configs)


def _compile_to_static(
    target: Any,
    input_spec: Any,
    build_strategy: Any,
    is_adopted: bool,
    /,
    full_graph: bool | None = None,
    **unknown: Any,
) -> Any:
    if unknown:
        names = ", ".join(map(repr, unknown))
        raise TypeError(f'to_static(backend="sot") takes no argument {names}')
    if input_spec is not None and not isinstance(input_spec, (list, tuple)):
        raise TypeError(f"input_spec must be a list or tuple, not {type(input_spec).__name__}")
    full_graph = False if full_graph is None else full_graph
    Options.from_arguments(full_graph)  # validate now, so that a decorator fails at its own line
    compile = functools.partial(compile_function, full_graph=full_graph)
    if build_strategy is not None:
        settings = internals.get_strategy_settings(build_strategy)
        compile = functools.partial(compile, executor="static", settings=settings)

    def decorate_target(target: Any) -> Any:
        compiled = wrappers.compile_target(
            target, wrappers.Declaration(compile, input_spec, is_adopted)
        )
        if input_spec:
            _declare_dynamic_dimensions(
                wrappers.get_eager_callable(getattr(compiled, "forward", compiled)), input_spec
            )
        return compiled

    return decorate_target if target is None else decorate_target(target)


def _declare_dynamic_dimensions(function: Any, input_spec: Any) -> None:
    if inspect.isfunction(function) or inspect.ismethod(function):
        names = [name for name in inspect.signature(function).parameters if name != "self"]
        axes = markers.DYNAMIC_DIMENSIONS.setdefault(get_unwrapped_code(function), {})
        for name, spec in zip(names, input_spec, strict=False):
            axes.update(_iterate_dynamic_dimensions(name, spec))


def _iterate_dynamic_dimensions(name: str, spec: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    if isinstance(spec, (list, tuple, dict)):
        for key, item_spec in spec.items() if isinstance(spec, dict) else enumerate(spec):
            yield from _iterate_dynamic_dimensions(f"{name}[{key!r}]", item_spec)
    elif shape := getattr(spec, "shape", None):
        yield name, tuple(axis for axis, size in enumerate(shape) if size in (None, -1))
