"""The private names of Paddle that sot uses. Importing this fails on a build that lacks one."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import random
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.autograd import backward_utils, ir_backward
from paddle.base import data_feeder, framework, layer_helper, unique_name
from paddle.base.layer_helper_base import LayerHelperBase
from paddle.jit import api as jit_api
from paddle.jit.dy2static import convert_call_func, function_spec, program_translator
from paddle.jit.dy2static import utils as jit_utils
from paddle.jit.dy2static.pir_partial_program import PartialProgramLayer
from paddle.jit.marker import TransformOptions
from paddle.tensor import creation

from sot.backend.paddle_api import autograd_abi, dlpack
from sot.config import Settings

core: Any = paddle.base.core
ops: Any = paddle._C_ops
legacy_ops: Any = paddle._legacy_C_ops
Tensor: Any = paddle.Tensor
Layer: Any = paddle.nn.Layer
Device: Any = paddle.device.Device
Size: Any = paddle.Size
TensorSize: Any = paddle.base.dygraph.math_op_patch.TensorSize

ROOT = os.path.dirname(paddle.__file__) + os.sep


@functools.cache
def _find_referenced_names(module: str) -> frozenset[str]:
    """Return the global and attribute names that the code of `module` refers to."""
    codes, names = [sys.modules[module].__loader__.get_code(module)], set()  # type: ignore[union-attr]
    for code in codes:
        names.update(code.co_names)
        codes += [constant for constant in code.co_consts if type(constant) is types.CodeType]
    return frozenset(names)


def _require_names(module: str, names: str) -> str:
    """Return `names`, or raise `AttributeError` if `paddle.<module>` does not refer to each. That
    checks the attributes of instances before any instance exists."""
    for name in names.split():
        if name not in _find_referenced_names(f"paddle.{module}"):
            raise AttributeError(f"paddle.{module} has no {name}")
    return names


# Tensors.

DLPACK = dlpack.DLPACK
HAS_TENSOR_CONSTRUCTOR = autograd_abi.install_tensor_constructor()
get_item = Tensor._getitem_dygraph
set_item = Tensor._setitem_dygraph
set_tensor_impl = Tensor._set_impl
get_inplace_version = Tensor._inplace_version
bump_version = Tensor._bump_inplace_version
shares_memory = Tensor._is_shared_buffer_with
shares_implementation = Tensor._is_shared_underline_tensor_with
create_tensor_from_data = creation._to_tensor_non_static
COPYING_METHODS = ("_copy_to",)
QUERY_METHODS = ("_is_initialized",)
CONVERTING_METHODS = ("_to",)
GPU_HINT_METHODS = ("_tensor_use_gpudnn",)
AUTOGRAD_METHODS = ("_register_grad_hook", "_register_backward_hook", "_grad_ivar")
FIXED_ATTRIBUTES = ("_place_str",)


DEVICE_PLACES = (core.CUDAPlace, core.XPUPlace, core.CustomPlace)


def is_device(place: Any) -> bool:
    """Return whether `place` is an accelerator. Pinned memory is not: operators copy from it."""
    if type(place) is not core.Place:
        return isinstance(place, DEVICE_PLACES)
    return bool(place.is_gpu_place() or place.is_xpu_place() or place.is_custom_place())


_is_initialized = Tensor._is_initialized


def get_place(tensor: Any) -> Any:
    """Return the place of `tensor`, or None unless it is dense and initialized."""
    return tensor.place if tensor.is_dense() and _is_initialized(tensor) else None


copy_to = Tensor._copy_to
_reset_gradient_version = Tensor._reset_grad_inplace_version


def set_version(tensor: Any, version: int) -> None:
    """Set `tensor.inplace_version`. Paddle can only increment one, or reset a gradient's."""
    current_version = get_inplace_version(tensor)
    if version < current_version:
        holder, current_version = create_uninitialized_tensor(), 0
        holder.stop_gradient, holder.grad_ = False, tensor
        _reset_gradient_version(holder, True)
    for _ in range(version - current_version):
        bump_version(tensor)


def get_paddle_dtype(name: str) -> Any:
    return getattr(paddle, name)


def create_uninitialized_tensor() -> Any:
    return Tensor(core.VarDesc.VarType.FP32, [], "", core.VarDesc.VarType.DENSE_TENSOR, False)


# Modes.

thread_state: Any = framework.global_var
TRACER = "_dygraph_tracer_"
IN_TO_STATIC = "_in_to_static_mode_"
USES_PIR = "_use_pir_api_"
DEFAULT_DTYPE = (LayerHelperBase, "_LayerHelperBase__dtype")
TO_STATIC_ENABLED = (program_translator.ProgramTranslator(), "enable_to_static")
flags: Any = framework._global_flags()
amp_state: Any = core._get_amp_attrs()
HANDLE_TYPES = (core.Tracer, type(flags), type(amp_state), paddle.pir.Program)
PROGRAM_SEED: Any = paddle.pir.Program.random_seed
AMP_OFF = core.AmpLevel.O0
is_eager_prim_enabled = core._is_eager_prim_enabled

get_grad_mode = core._has_grad
set_grad_mode = core._set_has_grad
get_amp_lists = core._get_amp_op_list
set_amp_lists = core._set_amp_op_list
AMP_LIST_METHODS = (core.Tracer._get_amp_op_list, core.Tracer._set_amp_op_list)
GRAD_PROPERTY = core.Tracer._has_grad
set_place = core.Place.set_place
PLACE_PROPERTY = core.Tracer._expected_place
AMP_PROPERTIES = {
    name: (getattr(type(amp_state), attribute), getattr(core.Tracer, attribute))
    for name, attribute in (
        ("amp_level", "_amp_level"),
        ("amp_dtype", "_amp_dtype"),
        ("amp_promote", "_use_promote"),
    )
}
generator: Any = core.default_cpu_generator()


def has_rng_advanced_since(state: Any) -> bool:
    return bool(state.__getstate__() != generator.get_state().__getstate__())


@contextlib.contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Restore the random generators of Paddle, Python and numpy after the block."""
    states = generator.get_state(), random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        generator.set_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])


in_dygraph_mode = framework.in_dygraph_mode
in_pir_mode = framework.in_pir_mode
in_dynamic_or_pir_mode = framework.in_dynamic_or_pir_mode
in_to_static_mode = paddle.base.dygraph.base.in_to_static_mode
use_pir_api = framework.use_pir_api
get_current_tracer = framework._dygraph_tracer
DEFAULT_DTYPE_SETTERS = (paddle.set_default_dtype, LayerHelperBase.set_default_dtype.__func__)  # type: ignore[attr-defined]

# Functions whose result depends on their arguments alone.

PLACE_TYPES = (core.Place, core.CPUPlace, *DEVICE_PLACES)
CONSTANT_TYPES = (core.DataType, core.VarDesc.VarType, core.AmpLevel, Device, *PLACE_TYPES)
PURE_FUNCTIONS = (
    core._get_amp_attrs,
    core.get_all_custom_device_type,
    core.size_of_dtype,
    core.broadcast_shape,
    core.Place._equals,
    core.Place._type,
    *(getattr(core.Place, name) for name in dir(core.Place) if name.startswith("is_")),
    data_feeder.convert_dtype,
    framework._get_paddle_place,
    framework.convert_np_dtype_to_proto_type,
    paddle.pir.core.convert_np_dtype_to_dtype_,
    paddle.is_compiled_with_cuda,
    paddle.is_compiled_with_rocm,
    paddle.is_compiled_with_xpu,
    paddle.iinfo,
    paddle.finfo,
    *(getattr(core, name) for name in dir(core) if name.startswith("is_compiled_with_")),
    Device,
    *PLACE_TYPES,
)
LIMIT_TYPES = (core.iinfo, core.finfo)

# Layers and `paddle.jit`.

apply_py_layer = vars(core.eager.PyLayer)["apply"]
LayerHelper: Any = layer_helper.LayerHelper
init_helper_base: Any = LayerHelperBase.__init__
generate_name = unique_name.generate
to_static: Any = jit_api.to_static
unwrap_static = program_translator.unwrap_decorators
_BUILTIN_MODULES = frozenset(convert_call_func.builtin_modules())


def is_marked_eager(function: Any) -> bool:
    """Return whether one of Paddle's markers, or `ignore_module`, applies to `function`."""
    forced = sys.modules.get("paddle.jit.sot.utils.paddle_api_config")  # `force_dynamic` loads it
    if forced is not None and (
        function in forced.break_graph_functions
        or any(function is cls.forward for cls in forced.break_graph_layer_classes)
    ):
        return True
    options = function.__dict__.get(TransformOptions.TRANSFORM_OPTIONS_ATTR_NAME)
    if options is not None and options.skip_transform_mode:
        return not _is_installed(function.__code__.co_filename)
    ignored = _get_ignored_paths(tuple(convert_call_func.BUILTIN_LIKELY_MODULES))
    return function.__code__.co_filename.startswith(ignored)


@functools.cache
def _is_installed(file: str) -> bool:
    """Return whether `file` is in an installed library. A library's markers only keep Paddle's
    source rewriter away from code that sot captures well."""
    directories = (Path(entry) for entry in sys.path if entry and Path(file).is_relative_to(entry))
    return file.startswith(ROOT) or any(any(path.glob("*.dist-info")) for path in directories)


@functools.lru_cache(1)
def _get_ignored_paths(modules: tuple[Any, ...]) -> tuple[str, ...]:
    user_modules = (module for module in modules if module not in _BUILTIN_MODULES)
    return tuple(filter(None, map(convert_call_func.get_module_defining_path, user_modules)))


_translates_by_default = jit_api.ENV_ENABLE_SOT.get


def is_translator_default(full_graph: bool | None) -> bool:
    """Return whether Paddle's `to_static` would choose its bytecode translator."""
    return bool(_translates_by_default() if full_graph is None else not full_graph)


def get_strategy_settings(strategy: Any) -> Settings:
    """Return the settings of `strategy` that differ from the defaults. Unlike a `BuildStrategy`,
    those can be copied and pickled."""
    cls = paddle.static.BuildStrategy
    if not isinstance(strategy, cls):
        raise TypeError(f"build_strategy must be a BuildStrategy, not {type(strategy).__name__}")
    names = [
        name for name, field in vars(cls).items() if isinstance(field, property) and field.fset
    ]
    default, values = cls(), {name: getattr(strategy, name) for name in names}
    return tuple((name, value) for name, value in values.items() if value != getattr(default, name))


# Static programs.

static_ops: Any = core.pir.ops
StaticValue: Any = paddle.pir.Value
ValueMapping: Any = paddle.pir.IrMapping
NO_PLACE = core.Place()
is_no_need_buffer = paddle.pir.Operation.is_no_need_buffer
INTERPOLATE: str = paddle.nn.functional.common._interpolate_wrapper.__name__
tracer_guard: Any = framework._dygraph_guard
convert_tensor_to_value: Any = paddle.pir.core._convert_into_value
graph_tracing_guard: Any = jit_utils.graph_tracing_guard
replace_spec_name: Any = function_spec._replace_spec_name
ValueSet: Any = backward_utils.ValueSet
StaticFunction: Any = program_translator.StaticFunction
ConcreteProgram: Any = program_translator.ConcreteProgram
dynamic_mode: Any = paddle.base.dygraph.guard
get_method_names: Any = jit_api._get_function_names_from_layer


_require_names("distributed.parallel", "_layers")
_require_names("jit.dy2static.pir_partial_program", "_prepare_attributes _outputs quick_restore")


_get_static_gradients: Any = ir_backward.grad
_is_static_prim_enabled = core._is_bwd_prim_enabled
_set_static_prim_enabled = getattr(core, "__set_bwd_prim_enabled")


def compute_static_gradients(*args: Any, **kwargs: Any) -> Any:
    """Differentiate a program by eager's rules, also if `FLAGS_prim_backward` asks for others."""
    was_enabled = _is_static_prim_enabled()
    try:
        _set_static_prim_enabled(False)
        return _get_static_gradients(*args, **kwargs)
    finally:
        _set_static_prim_enabled(was_enabled)


def unwrap_data_parallel(layer: Any) -> Any:
    return layer._layers if isinstance(layer, paddle.DataParallel) else layer


def create_program_runner(
    program: Any, inputs: list[Any], outputs: list[Any], settings: Settings
) -> Callable[..., Any]:
    """Return a function that runs `program` on a list of tensors, with CINN if that is built."""
    backends, strategy = jit_utils.Backend, paddle.static.BuildStrategy()
    for name, value in settings:
        setattr(strategy, name, value)
    backend = (
        backends.CINN if jit_utils.infer_use_cinn_backend(backends.CINN, strategy) else backends.PHI
    )
    runner = PartialProgramLayer(
        program, inputs, [outputs], build_strategy=strategy, backend=backend
    )
    runner.training = False
    if backend.is_cinn():
        with jit_utils.backend_guard(backend):
            runner.add_hooker(program_translator.PirPrimHooker(program, backend))
    attributes, scopes = runner._prepare_attributes(in_sot_mode=True), [core.Scope()]
    restore_order = runner._outputs.quick_restore

    def run_program(tensors: list[Any]) -> Any:
        """Run the program in a single scope. Paddle's own call is slow to choose among scopes."""
        return restore_order(ops.run_program(tensors, None, scopes, *attributes))

    vars(run_program)["program_owner"] = runner
    return run_program


saved_tensor_hooks: list[Callable[[Any], Any]] = []  # the active pack and unpack hooks, if any
_register_hooks = core.eager.register_saved_tensors_hooks
_reset_hooks = core.eager.reset_saved_tensors_hooks


def set_saved_tensor_hooks(*pair: Callable[[Any], Any]) -> None:
    """Register `pair` as the pack and unpack hooks, or remove the hooks if it is empty."""
    (_register_hooks if pair else _reset_hooks)(*pair)
    saved_tensor_hooks[:] = pair


@contextlib.contextmanager
def record_saved_tensors(pack: Callable[[Any], Any]) -> Iterator[None]:
    """Enable gradients in the block, and call `pack` with each tensor that is saved for them."""
    _reset_hooks()  # Paddle allows one pair at a time
    _register_hooks(pack, lambda tensor: tensor)
    try:
        with paddle.enable_grad():
            yield
    finally:
        _reset_hooks()
        set_saved_tensor_hooks(*saved_tensor_hooks)


def get_marked_axes(tensor: Any) -> tuple[int, ...]:
    """Return the axes of `tensor` that `paddle.jit.marker.dynamic_dims` has marked."""
    return tuple(vars(tensor).get(paddle.jit.marker.DYNAMIC_DIMS_ATTR_NAME, ()))


def is_paddle_constant(value: Any) -> bool:
    return type(value) in CONSTANT_TYPES


PROFILER_STATE: dict[str, Any] = vars(paddle.profiler.utils)
PROFILER_IS_ON = "_is_profiler_used"
in_profiler_mode: Any = paddle.profiler.utils.in_profiler_mode


MEMBER_TABLES = ("_parameters", "_buffers", "_sub_layers")
_require_names(
    "nn.layer.layers", f"{' '.join(MEMBER_TABLES)} _forward_pre_hooks _forward_post_hooks"
)


def get_layer_members(layer: Any) -> dict[str, Any]:
    return dict(layer._parameters | layer._buffers | layer._sub_layers)


def has_hooks(layer: Any) -> bool:
    return bool(layer._forward_pre_hooks or layer._forward_post_hooks)


# Optimizers.

PARAMETER_TYPES = (framework.EagerParamBase, Tensor)
get_gradient = Tensor._grad_ivar
get_decay_coefficient = operator.attrgetter(_require_names("regularizer", "_coeff"))
DISTRIBUTED_MARKS = frozenset(("main_grad", "_need_shard_auto"))  # among a parameter's attributes
CLIP_METHODS = _require_names("nn.clip", "__call__ _dygraph_clip")
CLIP_BY_NORM_METHODS = _require_names("nn.clip", f"{CLIP_METHODS} _clip_gradients")
_require_names("nn.clip", "auto_skip_clip should_comm_on_shard_dim")
_require_names("optimizer.optimizer", "g_shard_bypass_dygraph_optimizer")
# The methods that `step` calls, directly or not.
STEP_METHODS = _require_names(
    "optimizer.optimizer",
    """
    step _apply_optimize _create_optimization_pass _create_global_learning_rate _create_param_lr
    _global_learning_rate _create_accumulators _get_accumulator_master _append_optimize_op
    append_regularization_ops _create_regularization_of_grad _update_param_group _finish_update
    _get_auxiliary_var _maybe_refuse
    """,
)


def _create_field(name: str, module: str = "optimizer") -> Any:
    return property(operator.attrgetter(f"public.{_require_names(f'optimizer.{module}', name)}"))


class OptimizerInternals:
    """The private attributes of the Paddle optimizer `public`."""

    __slots__ = ("public",)

    def __init__(self, public: Any) -> None:
        self.public = public

    name = _create_field("_name")
    parameters = _create_field("_parameter_list")
    groups = _create_field("_param_groups")
    group_defaults = _create_field("_default_dict", "adam")
    update_param_group = _create_field("_update_param_group")
    clip = _create_field("_grad_clip")
    schedule = _create_field("_learning_rate")
    get_global_learning_rate = _create_field("_global_learning_rate")
    create_param_learning_rate = _create_field("_create_param_lr")
    regularize_gradient = _create_field("_create_regularization_of_grad")
    accumulators = _create_field("_accumulators")
    names_with_accumulators = _create_field("_already_create_accumulator")
    auxiliaries = _create_field("_auxiliary_vars")
    uses_multi_tensor = _create_field("_use_multi_tensor")
    must_fuse_again = _create_field("_need_refuse")
    fusion_storage = _create_field("fusion_storage")

    momentum = _create_field("_momentum", "momentum")
    use_nesterov = _create_field("_use_nesterov", "momentum")
    rescale_grad = _create_field("_rescale_grad", "momentum")
    regularization_method = _create_field("_regularization_method", "momentum")
    regularization_coeff = _create_field("_regularization_coeff", "momentum")
    velocity_key = _create_field("_velocity_acc_str", "momentum")

    beta1 = _create_field("_beta1", "adam")
    beta2 = _create_field("_beta2", "adam")
    epsilon = _create_field("_epsilon", "adam")
    amsgrad = _create_field("_amsgrad", "adam")
    mean_key = _create_field("_moment1_acc_str", "adam")
    variance_key = _create_field("_moment2_acc_str", "adam")
    max_second_moment_key = _create_field("_moment2_acc_max_str", "adam")
    beta1_power_key = _create_field("_beta1_pow_acc_str", "adam")
    beta2_power_key = _create_field("_beta2_pow_acc_str", "adam")

    weight_decay = _create_field("_weight_decay", "adamw")
    should_decay = _create_field("_apply_decay_param_fun", "adamw")
    rate_ratio = _create_field("_lr_ratio", "adamw")


def is_default_training_mode() -> bool:
    """Return whether no mode and no distributed scheme changes what an optimizer's step does."""
    sharding = sys.modules.get("paddle.distributed.auto_parallel.fully_shard_fusion")
    return (
        in_dygraph_mode()
        and not in_to_static_mode()
        and amp_state._amp_level == AMP_OFF
        and not paddle.optimizer.optimizer.g_shard_bypass_dygraph_optimizer
        and (sharding is None or sharding.get_fsdp_context() is None)
    )
