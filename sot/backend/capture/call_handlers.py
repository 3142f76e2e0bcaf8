"""Maps each of Paddle's callables that is not simulated to the handler that records it."""

from __future__ import annotations

import types
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle

from sot.backend.capture import inner_gradients, modes, py_layers
from sot.backend.capture.graph_recorder import GraphRecorder, make_unreadable_break
from sot.backend.capture.modes import Mode
from sot.backend.capture.probe import Call
from sot.backend.ops import OPS, get_op
from sot.backend.paddle_api import internals, patches
from sot.backend.paddle_api.internals import Size, Tensor
from sot.diagnostics.reasons import GraphBreak, Reason
from sot.diagnostics.signals import reraise_if_signalled
from sot.ir.function_graph import UNKNOWN_META, Origin, TensorMeta, Variable
from sot.ir.pytree import find_variables, tree_leaves, tree_map


class CallContext(NamedTuple):
    recorder: GraphRecorder
    call: Call
    origin: Callable[[], Origin]


Handler = Callable[[CallContext], Any]


class CallHandler(NamedTuple):
    function: object  # a reference keeps its id unique
    name: str
    handle: Handler


HANDLERS: dict[int, CallHandler] = {}


def get_readable_meta(tensor: Any) -> TensorMeta:
    if type(tensor) is not Variable or tensor.meta is UNKNOWN_META:
        raise make_unreadable_break(tensor)
    return tensor.meta


# Operators.


def _record_operator(context: CallContext, mode: object = None) -> Any:
    name, target, args, kwargs = context.call
    arguments = tree_map(
        lambda leaf: leaf.copy() if type(leaf) is np.ndarray else leaf, (args, kwargs)
    )
    return context.recorder.record(Call(name, target, *arguments), context.origin, mode)


def _record_legacy_activation(context: CallContext) -> Any:
    """Record the call in `BatchNorm(act=...)`. With no attributes it is the current operator."""
    call = context.call
    if len(call.args) != 1 or call.kwargs:
        call = call._replace(name=f"legacy.{call.name}")
    return _record_operator(context._replace(call=call))


def _record_subscript(target: Callable[..., Any], context: CallContext) -> Any:
    """Record indexing, with the index normalized as Paddle's Python wrapper does."""
    name, _, args, kwargs = context.call
    if kwargs or len(args) < 2:
        raise GraphBreak(Reason.OPERATOR_ERROR, name)
    parts = args[1] if isinstance(args[1], tuple) else (args[1],)
    index = tuple(_convert_index_part(context.recorder, part) for part in parts)
    return _record_operator(
        context._replace(call=Call(name, target, (args[0], index, *args[2:]), {}))
    )


def accepts_symbolic_values(entry: CallHandler) -> bool:
    """Return whether the handler of `entry` takes symbolic values without specialization."""
    return getattr(entry.handle, "func", entry.handle) in (
        _record_operator,
        _record_subscript,
        _record_to_tensor,
    )


def _convert_index_part(recorder: GraphRecorder, part: Any) -> Any:
    if not isinstance(part, (list, tuple, range)):
        return part
    if find_variables(part):
        raise GraphBreak(
            Reason.TENSOR_VALUE, f"an index of type {type(part).__name__} contains tensors"
        )
    return _evaluate(np.array, (tree_map(recorder.scalars.specialize_value, list(part)),), {})


def _record_to_tensor(context: CallContext) -> Any:
    if not context.recorder.subclassed.isdisjoint(find_variables(context.call.args)):
        raise GraphBreak(
            Reason.UNSUPPORTED_TENSOR,
            f"{context.call.name} got a parameter or another Tensor subclass",
        )
    return _record_operator(context, _get_default_dtype(context))


def _record_conversion(context: CallContext) -> Variable:
    """Record `Tensor.to` on one device as at most a cast. Its source changes warning filters."""
    recorder, call, origin = context
    if call.kwargs or len(call.args) != 5 or call.args[4]:
        raise GraphBreak(Reason.UNKNOWN_CALL, "Tensor.to with copy=True")
    tensor, output = call.args[0], recorder.query_metadata(call)
    if output.same_as is not None:
        return tensor
    if output.meta is UNKNOWN_META or output.meta.device != tensor.meta.device:
        raise GraphBreak(
            Reason.UNSUPPORTED_TENSOR, f"{call.name} copies a tensor to another device"
        )
    dtype = getattr(paddle, output.meta.dtype)
    result = recorder.record(Call("cast", internals.ops.cast, (tensor, dtype), {}), origin)
    recorder.set_stop_gradient(result, tensor.meta.stop_gradient, origin)
    return result


# Metadata and value queries.


def _query_nonempty(context: CallContext) -> Any:
    if any(0 in operand.meta.shape for operand in find_variables(context.call.args)):
        raise GraphBreak(Reason.UNSUPPORTED_TENSOR, f"{context.call.name} of an empty tensor")
    return context.recorder.query_metadata(context.call)


def _query_metadata(context: CallContext) -> Any:
    return context.recorder.query_metadata(context.call)


def _read_value(context: CallContext) -> Any:
    if any(operand not in context.recorder.values for operand in find_variables(context.call.args)):
        graph_break, tensor = (
            GraphBreak(Reason.TENSOR_VALUE, context.call.name),
            context.call.args[0],
        )
        is_one_bool = tensor.meta.dtype == "bool" and set(
            context.recorder.shapes.get_meta(tensor).shape
        ) <= {1}
        if context.call.name == "Tensor.__bool__" and is_one_bool:
            graph_break.read_truth = Tensor.item
        raise graph_break
    return context.recorder.query_metadata(context.call)


def _read_array(context: CallContext) -> np.ndarray:
    tensor, *options = context.call.args
    meta = get_readable_meta(tensor)
    if context.call.kwargs or options not in ([], [False], [True]) or not meta.is_contiguous:
        raise GraphBreak(Reason.TENSOR_VALUE, context.call.name)
    tolist_call = context.call._replace(target=Tensor.tolist, args=(tensor,))
    elements = tree_map(
        context.recorder.scalars.specialize_value, _read_value(context._replace(call=tolist_call))
    )
    return np.array(elements, meta.dtype).reshape(meta.shape).copy()


def _get_rank(context: CallContext) -> int:
    return len(get_readable_meta(context.call.args[0]).shape)


def _get_length(context: CallContext) -> int:
    if not _get_rank(context):
        raise GraphBreak(Reason.OPERATOR_ERROR, "len() of a 0-d tensor")
    return context.call.args[0].meta.shape[0]


def _raise_graph_break(reason: Reason, context: CallContext) -> None:
    raise GraphBreak(reason, context.call.name)


# Functions of constants.


def _evaluate(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return function(*args, **kwargs)
    except Exception as error:
        reraise_if_signalled(error)
        raise GraphBreak(Reason.OPERATOR_ERROR, f"{type(error).__name__}: {error}") from None


def _call_pure_function(context: CallContext) -> Any:
    name, target, args, kwargs = context.call
    if find_variables((args, kwargs)):
        raise GraphBreak(Reason.TENSOR_VALUE, name)
    return _evaluate(target, args, kwargs)


def _call_size_method(context: CallContext) -> Any:
    name, target, args, kwargs = context.call
    if find_variables((args, kwargs)) and name not in ("Size.__add__", "Size.__radd__"):
        raise GraphBreak(Reason.TENSOR_VALUE, name)
    receiver = args[0] if type(args[0]) is Size else _evaluate(Size, args[:1], {})
    return _evaluate(target, (receiver, *args[1:]), kwargs)


# Modes.


def _get_mode(mode: Mode, context: CallContext) -> Any:
    return context.recorder.modes.get(mode)


def _set_mode(mode: Mode, context: CallContext) -> None:
    value, current = context.call.args[-1], mode.get()
    kinds = internals.PLACE_TYPES if mode is modes.PLACE else (type(current),)
    is_valid = type(value) in kinds and (mode is not modes.PLACE or not internals.is_device(value))
    if mode is modes.AMP["amp_dtype"]:
        is_valid = is_valid and value in ("float32", "float16", "bfloat16")
    if context.call.kwargs or not is_valid:
        raise GraphBreak(Reason.LIBRARY_STATE, f"{mode.name} is set to {value!r}")
    context.recorder.set_mode(mode, value, context.origin)


def _get_amp_lists(context: CallContext) -> tuple[set[str], ...]:
    return tuple(map(set, context.recorder.modes.get(modes.AMP_LISTS)))


def _set_amp_lists(context: CallContext) -> None:
    lists = context.call.args[-2:]
    if not all(type(names) is set and all(type(n) is str for n in names) for names in lists):
        raise GraphBreak(Reason.OPERATOR_ERROR, context.call.name)
    value = tuple(tuple(sorted(names)) for names in lists)
    context.recorder.set_mode(modes.AMP_LISTS, value, context.origin)


def _get_default_dtype(context: CallContext) -> str:
    return context.recorder.modes.observe(getattr, *internals.DEFAULT_DTYPE)


def _get_flags(context: CallContext) -> dict[str, Any]:
    return {name: context.recorder.modes.get_flag(name) for name in _call_pure_function(context)}


def _get_flag(context: CallContext) -> Any:
    _call_pure_function(context)
    return context.recorder.modes.get_flag(context.call.args[1])


def _observe_call(context: CallContext) -> Any:
    return context.recorder.modes.observe(context.call.target, *context.call.args)


def _get_thread_state(name: str, context: CallContext) -> Any:
    return context.recorder.modes.get_thread_state(name)


def _is_dynamic(context: CallContext) -> bool:
    return context.recorder.modes.is_dynamic()


def _is_pir(context: CallContext) -> bool:
    return not _is_dynamic(context) and _get_thread_state(internals.USES_PIR, context)


# Registration.


def _register(handler: Handler, *functions: Any, name: str = "") -> None:
    for function in functions:
        function = getattr(function, "fget", function)
        if type(function) is types.FunctionType and not _is_defined_by_paddle(function):
            continue  # it is patched, so the replacement is simulated
        for target in (function, getattr(function, "__func__", function)):
            HANDLERS[id(target)] = CallHandler(
                target, name or getattr(target, "__name__", ""), handler
            )


def _is_defined_by_paddle(function: types.FunctionType) -> bool:
    return function.__code__.co_filename.startswith(internals.ROOT)


def _register_methods(handler: Handler, *groups: str, owner: type = Tensor) -> None:
    for name in tree_leaves([group.split() for group in groups]):
        _register(handler, getattr(owner, name), name=f"{owner.__name__}.{name}")


def _register_operators() -> None:
    for prefix, module in (("legacy.", internals.legacy_ops), ("", internals.ops)):
        for name, function in vars(module).items():
            if type(function) is types.BuiltinFunctionType:
                stateful = get_op(prefix + name).is_stateful
                handler = (
                    partial(_raise_graph_break, Reason.LIBRARY_STATE)
                    if stateful
                    else _record_operator
                )
                HANDLERS[id(function)] = CallHandler(function, prefix + name, handler)
    for name in (op.name for op in OPS.values() if op.is_same_in_legacy):
        _register(_record_legacy_activation, getattr(internals.legacy_ops, name), name=name)
    embedding = patches.call_embedding
    HANDLERS[id(embedding)] = CallHandler(embedding, "embedding", _record_operator)
    _register(_record_to_tensor, internals.create_tensor_from_data, name="to_tensor")


def _register_tensor_methods() -> None:
    c_methods = [
        name for name, member in vars(Tensor).items() if type(member) is types.MethodDescriptorType
    ]
    _register_methods(partial(_raise_graph_break, Reason.UNKNOWN_CALL), *c_methods)
    _register_methods(
        _record_operator,
        *(name for name in c_methods if name.startswith("__")),
        *internals.COPYING_METHODS,
        "clone contiguous copy_ detach set_tensor",
    )
    for name, target in (("__getitem__", internals.get_item), ("__setitem__", internals.set_item)):
        _register_methods(partial(_record_subscript, target), name)
    _register_methods(
        _query_metadata,
        "element_size get_strides is_contiguous is_dense is_dist is_same_shape is_selected_rows",
        "is_sparse is_sparse_coo is_sparse_csr size stride",
    )
    _register_methods(_query_nonempty, *internals.QUERY_METHODS)
    _register_methods(lambda context: context.call.args[0], *internals.GPU_HINT_METHODS)
    _register_methods(_record_conversion, *internals.CONVERTING_METHODS)
    _register_methods(_get_rank, "ndim")
    _register_methods(_get_length, "__len__")
    _register_methods(_read_value, "__bool__ __nonzero__ __int__ __index__ __float__ item tolist")
    _register_methods(
        partial(_raise_graph_break, Reason.TENSOR_VALUE),
        "__array__ __complex__ __dlpack__ __format__ __repr__ __str__ data_ptr",
    )
    _register_methods(_read_array, "numpy")
    _register_methods(
        partial(_raise_graph_break, Reason.AUTOGRAD),
        "backward clear_grad clear_gradient detach_ gradient register_hook retain_grads",
        *internals.AUTOGRAD_METHODS,
    )
    _register(partial(_raise_graph_break, Reason.AUTOGRAD), paddle.autograd.backward)
    _register(lambda context: inner_gradients.record_grad_call(*context), paddle.grad)
    marker = py_layers.apply_with_gradient
    HANDLERS[id(marker)] = CallHandler(
        marker, "PyLayer.apply", partial(_raise_graph_break, Reason.AUTOGRAD)
    )


def _register_modes() -> None:
    properties = [(modes.GRAD, internals.GRAD_PROPERTY), (modes.PLACE, internals.PLACE_PROPERTY)]
    for name, pair in internals.AMP_PROPERTIES.items():
        properties += [(modes.AMP[name], descriptor) for descriptor in pair]
    for mode, attribute in properties:
        _register(partial(_get_mode, mode), attribute.fget)
        _register(partial(_set_mode, mode), attribute.fset)
    _register(partial(_get_mode, modes.GRAD), internals.get_grad_mode, paddle.is_grad_enabled)
    _register(partial(_set_mode, modes.GRAD), internals.set_grad_mode)
    _register(_get_amp_lists, internals.get_amp_lists, internals.AMP_LIST_METHODS[0])
    _register(_set_amp_lists, internals.set_amp_lists, internals.AMP_LIST_METHODS[1])
    _register(_get_default_dtype, paddle.get_default_dtype)
    _register(_observe_call, internals.PROGRAM_SEED)
    _register(_get_flags, paddle.get_flags)
    _register(_get_flag, type(internals.flags).__getitem__)
    _register(_is_dynamic, internals.in_dygraph_mode)
    _register(_is_pir, internals.in_pir_mode)
    _register(
        lambda context: _is_dynamic(context) or _is_pir(context), internals.in_dynamic_or_pir_mode
    )
    _register(partial(_get_thread_state, internals.IN_TO_STATIC), internals.in_to_static_mode)
    _register(partial(_get_thread_state, internals.USES_PIR), internals.use_pir_api)
    _register(partial(_get_thread_state, internals.TRACER), internals.get_current_tracer)
    _register(
        partial(_raise_graph_break, Reason.LIBRARY_STATE),
        *internals.DEFAULT_DTYPE_SETTERS,
        internals.set_place,
        internals.Device.__enter__,
        internals.Device.__exit__,
        paddle.seed,
        paddle.set_flags,
    )


_register_operators()
_register_methods(_call_pure_function, "__call__", owner=internals.TensorSize)
_register_tensor_methods()
_register_modes()
_register(_call_pure_function, *internals.PURE_FUNCTIONS, Size, type(internals.flags).is_public)
_register_methods(
    _call_size_method,
    "__add__ __radd__ __mul__ __rmul__ __getitem__ __eq__ __ne__ __repr__ numel",
    "__lt__ __le__ __gt__ __ge__",
    owner=Size,
)
