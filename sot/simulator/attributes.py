"""Python's attribute protocol: descriptors, instance dicts, classes, modules and `super`."""

from __future__ import annotations

import collections
import ctypes
import functools
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from sot._core.guards import Step
from sot.guards.sources import UnreadableSource
from sot.simulator import errors, tensors
from sot.simulator.context import SimulatedError, Simulation
from sot.simulator.folding import fold_call
from sot.values.base import (
    NONE,
    TRUE,
    BoundMethod,
    Constant,
    IdentityGuardedValue,
    Instance,
    Tensor,
    Value,
    make_exception_break,
    make_reconstructible,
    make_unsupported_break,
)
from sot.values.builder import is_immutable_type
from sot.values.containers import Sequence

_TUPLE_FIELD = type(collections.namedtuple("Pair", "first").first)  # type: ignore[attr-defined]
_C_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_BOUND_TYPES = {
    types.FunctionType: types.MethodType,
    types.MethodDescriptorType: types.BuiltinMethodType,
    types.WrapperDescriptorType: types.MethodWrapperType,
}
# Registered by the builtin handlers.
C_FIELD_READERS: dict[type, Callable[[Simulation, Value, str], Value | None]] = {}
_RUNNING_STATE = (types.FrameType, types.GeneratorType, types.CoroutineType, types.TracebackType)
_GETATTRO_SLOT, _SETATTRO_SLOT = 58, 69  # from CPython's typeslots.h
_get_type_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)


@functools.cache
def _has_generic_slot(c_type: type, slot: int) -> bool:
    """Return whether `c_type` has the same attribute access function in `slot` as `object`."""
    return c_type is threading.local or _get_type_slot(c_type, slot) == _get_type_slot(object, slot)


def get_slot_owner(function: Value | None) -> type | None:
    """Return the C type that defines the slot wrapper `function`, or None if it is not one."""
    if isinstance(function, IdentityGuardedValue) and function.cls is types.WrapperDescriptorType:
        return function.obj.__objclass__  # type: ignore[no-any-return]
    return None


def unwrap_class(value: Value) -> type:
    if not isinstance(value, IdentityGuardedValue) or not isinstance(value.obj, type):
        raise make_exception_break(f"expected a class, got {value.cls.__name__}")
    return value.obj


def lookup_special(sim: Simulation, value: Value, name: str) -> Value | None:
    """Return special method `name`, looked up on the type of `value` and bound to it, or None."""
    attribute = sim.builder.lookup_in_type(value.cls, name)
    if attribute is not None and attribute.cls is types.NoneType:
        raise make_exception_break(f"{value.cls.__name__}.{name} is None")
    return None if attribute is None else _bind_descriptor(sim, attribute, value, value.cls)


def get_attribute(sim: Simulation, owner: Value, name: str) -> Value:
    attribute = find_attribute(sim, owner, name, suppress_errors=False)
    if attribute is None:
        raise make_attribute_error(sim, owner, name)
    return attribute


def make_attribute_error(sim: Simulation, owner: Value, name: str) -> SimulatedError:
    if isinstance(owner, IdentityGuardedValue) and isinstance(owner.obj, type):
        description = f"type object '{errors.get_type_name(owner.obj)}'"
    elif isinstance(owner, IdentityGuardedValue) and isinstance(owner.obj, types.ModuleType):
        description = f"module '{owner.obj.__name__}'"
    else:
        description = f"'{errors.get_type_name(owner.cls)}' object"
    raised = sim.make_error(AttributeError, f"{description} has no attribute '{name}'")
    raised.exception.fields.update(name=Constant(name), obj=owner)
    return raised


def find_attribute(
    sim: Simulation, owner: Value, name: str, suppress_errors: bool = True
) -> Value | None:
    """Return attribute `name` of `owner`, or None if it is missing. With `suppress_errors`, also
    return None for any AttributeError."""
    if isinstance(owner, Constant):
        return _find_on_constant(sim, owner, name)
    reader = sim.builder.lookup_in_type(owner.cls, "__getattribute__")
    assert reader is not None
    c_type = get_slot_owner(reader)
    try:
        if c_type is None:
            attribute: Value | None = sim.call_function(reader, (owner, Constant(name)))
        else:
            attribute = call_c_getattribute(sim, c_type, owner, name)
        if attribute is not None:
            return attribute
    except SimulatedError as raised:
        if not raised.is_instance_of(AttributeError):
            raise
        if not suppress_errors and sim.builder.lookup_in_type(owner.cls, "__getattr__") is None:
            raise
    fallback = lookup_special(sim, owner, "__getattr__")
    if fallback is None:
        return None
    try:
        return sim.call_function(fallback, (Constant(name),))
    except SimulatedError as raised:
        if suppress_errors and raised.is_instance_of(AttributeError):
            return None
        raise


def call_c_getattribute(sim: Simulation, c_type: type, owner: Value, name: str) -> Value | None:
    """Simulate `c_type.__getattribute__(owner, name)`. Return None if the attribute is missing."""
    if not isinstance(owner, Instance):
        return find_attribute(sim, owner, name)
    if _has_generic_slot(c_type, _GETATTRO_SLOT):
        return _find_on_instance(sim, owner, name)
    finder = _FINDERS.get(type if _is_pybind_metaclass(c_type) else c_type)
    if finder is None:
        raise make_unsupported_break(f"reading {name!r} through {c_type.__name__}.__getattribute__")
    return finder(sim, owner, name)


def _is_pybind_metaclass(cls: type) -> bool:
    """Return whether `cls` is pybind11's metaclass, which reads attributes like `type` except that
    it leaves methods unbound."""
    return cls.__module__ == "pybind11_builtins" and issubclass(cls, type)


def _find_on_constant(sim: Simulation, owner: Constant, name: str) -> Value | None:
    defined = getattr(owner.cls, name, None)
    if type(defined) in _BOUND_TYPES and not isinstance(vars(owner.cls).get(name), staticmethod):
        return BoundMethod(sim.builder.wrap_static(defined), owner, _BOUND_TYPES[type(defined)])
    if owner.cls in (int, float) and not hasattr(owner.cls(), name):  # keeps a number symbolic
        return None
    if not hasattr(owner.obj, name):
        return None
    if isinstance(getattr(owner.obj, name), types.MethodType):
        return BoundMethod(sim.builder.wrap_static(getattr(owner.obj, name).__func__), owner)
    return fold_call(sim, getattr, (owner, Constant(name)))


def _find_on_instance(sim: Simulation, owner: Instance, name: str) -> Value | None:
    class_attribute = sim.builder.lookup_in_type(owner.cls, name)
    if class_attribute is None or not is_data_descriptor(sim, class_attribute):
        namespace = sim.builder.get_namespace(owner)
        attribute = None if namespace is None else namespace.get(name)
        if attribute is not None or class_attribute is None:
            return attribute
    return _bind_descriptor(sim, class_attribute, owner, owner.cls)


def _find_on_class(sim: Simulation, owner: Instance, name: str) -> Value | None:
    cls = unwrap_class(owner)
    metaclass_attribute = sim.builder.lookup_in_type(owner.cls, name)
    if metaclass_attribute is None or not is_data_descriptor(sim, metaclass_attribute):
        attribute = sim.builder.lookup_in_type(cls, name)
        if attribute is not None:
            return _bind_descriptor(sim, attribute, None, cls)
    return (
        None
        if metaclass_attribute is None
        else _bind_descriptor(sim, metaclass_attribute, owner, owner.cls)
    )


def _find_on_module(sim: Simulation, owner: Instance, name: str) -> Value | None:
    attribute = _find_on_instance(sim, owner, name)
    if attribute is None:
        fallback = _find_on_instance(sim, owner, "__getattr__")
        if fallback is not None:
            return sim.call_function(fallback, (Constant(name),))
    return attribute


def _find_on_super(sim: Simulation, proxy: Instance, name: str) -> Value | None:
    builder = sim.builder
    receiver = builder.require_field(proxy, "__self__")
    cls = unwrap_class(builder.require_field(proxy, "__self_class__"))
    mro = builder.get_mro(cls)
    start_index = mro.index(unwrap_class(builder.require_field(proxy, "__thisclass__"))) + 1
    attribute = None if name == "__class__" else builder.lookup_in_classes(mro[start_index:], name)
    if attribute is None:
        return _find_on_instance(sim, proxy, name)
    is_class = isinstance(receiver, IdentityGuardedValue) and receiver.obj is cls
    return _bind_descriptor(sim, attribute, None if is_class else receiver, cls)


def _find_on_method(sim: Simulation, method: Instance, name: str) -> Value | None:
    attribute = _find_on_instance(sim, method, name)
    return attribute or find_attribute(
        sim, _get_stored_field(sim, method, "__func__") or NONE, name
    )


_FINDERS = {
    type: _find_on_class,
    types.ModuleType: _find_on_module,
    super: _find_on_super,
    types.MethodType: _find_on_method,
}


def is_data_descriptor(sim: Simulation, value: Value) -> bool:
    cls, lookup = value.cls, sim.builder.lookup_in_type
    if cls is types.FunctionType or isinstance(value, Constant):
        return False
    return bool(lookup(cls, "__get__") and (lookup(cls, "__set__") or lookup(cls, "__delete__")))


def _bind_descriptor(
    sim: Simulation, descriptor: Value, receiver: Value | None, cls: type
) -> Value:
    """Return the result of `descriptor.__get__`, or `descriptor` itself if it has no `__get__`."""
    if descriptor.cls in _BOUND_TYPES:
        bound_type = _BOUND_TYPES[descriptor.cls]
        return descriptor if receiver is None else BoundMethod(descriptor, receiver, bound_type)
    getter = (
        None
        if isinstance(descriptor, Constant)
        else sim.builder.lookup_in_type(descriptor.cls, "__get__")
    )
    if getter is None:
        return descriptor
    c_type = get_slot_owner(getter)
    if c_type is None:
        return sim.call_function(
            getter, (descriptor, receiver or NONE, sim.builder.wrap_by_identity(cls))
        )
    return call_c_descriptor_get(sim, c_type, descriptor, receiver, cls)


def call_c_descriptor_get(
    sim: Simulation, c_type: type, descriptor: Value, receiver: Value | None, cls: type
) -> Value:
    """Simulate `c_type.__get__(descriptor, receiver, cls)`."""
    builder = sim.builder
    if c_type is staticmethod:
        return builder.require_field(descriptor, "__func__")
    if c_type is classmethod:
        function = builder.require_field(descriptor, "__func__")
        if function.cls not in (types.FunctionType, types.BuiltinFunctionType, type):
            raise make_unsupported_break(
                f"classmethod wraps an unsupported {function.cls.__name__}"
            )
        return BoundMethod(function, builder.wrap_by_identity(cls))
    if c_type is types.ClassMethodDescriptorType:
        return BoundMethod(descriptor, builder.wrap_by_identity(cls), types.BuiltinMethodType)
    if c_type is types.MethodType:
        return descriptor
    if receiver is None:
        return descriptor
    if c_type in _BOUND_TYPES or c_type is functools._lru_cache_wrapper:
        return BoundMethod(descriptor, receiver, _BOUND_TYPES.get(c_type, types.MethodType))
    if c_type is property:
        return call_accessor(sim, descriptor, property.__get__, receiver)
    if (
        c_type in _C_FIELDS
        and isinstance(descriptor, IdentityGuardedValue)
        and isinstance(receiver, Instance)
    ):
        return _read_c_field(sim, descriptor.obj, receiver)
    if c_type is _TUPLE_FIELD and isinstance(receiver, Sequence) and descriptor.source:
        builder.guards.add_check(Step.IS, descriptor.source, descriptor.source.obj)
        return receiver.get_item(descriptor.source.obj.__reduce__()[1][0])
    if c_type.__name__ == "instancemethod":  # how pybind11 defines methods
        assert descriptor.source is not None
        builder.guards.add_check(Step.IS, descriptor.source, descriptor.source.obj)
        return BoundMethod(builder.wrap_static(descriptor.source.obj.__func__), receiver)
    raise make_unsupported_break(f"descriptor type {c_type.__name__} is not supported")


def call_accessor(sim: Simulation, descriptor: Value, method: Any, *operands: Value) -> Value:
    """Simulate `method`, which is `property.__get__`, `__set__` or `__delete__`, on
    `descriptor`."""
    accessor = sim.builder.require_field(descriptor, f"f{method.__name__[2:5]}")
    if accessor.cls is types.NoneType:
        raise errors.make_accessor_error(sim, descriptor, method, *operands)
    return sim.call_function(accessor, operands)


def _get_stored_field(sim: Simulation, owner: Instance, name: str) -> Value | None:
    if isinstance(owner, BoundMethod):
        return {"__func__": owner.function, "__self__": owner.receiver}.get(name)
    return sim.builder.get_field(owner, name)


def _read_c_field(sim: Simulation, descriptor: Any, owner: Instance) -> Value:
    builder, name, defining_class = sim.builder, descriptor.__name__, descriptor.__objclass__
    if name == "__class__":
        return builder.wrap_by_identity(owner.cls)
    if name == "__dict__" and (namespace := builder.get_namespace(owner)) is not None:
        if issubclass(owner.cls, type):
            proxy = types.MappingProxyType
            return make_reconstructible(proxy, getattr, owner, name, viewed=namespace)
        return namespace
    if isinstance(owner, Tensor) and defining_class in sim.backend.tensor_type.__mro__:
        return tensors.get_tensor_attribute(sim, owner, name)
    if defining_class in C_FIELD_READERS and (
        field_value := C_FIELD_READERS[defining_class](sim, owner, name)
    ):
        return field_value
    if issubclass(defining_class, _RUNNING_STATE):
        raise make_unsupported_break(f"{defining_class.__name__}.{name} exposes interpreter state")
    is_slot = (
        not is_immutable_type(defining_class) and type(descriptor) is types.MemberDescriptorType
    )
    if (
        owner.source is not None
        and name not in owner.fields
        and not _is_read_by_getattr(owner, descriptor)
    ):
        try:
            return builder.load_value(
                builder.guards.apply_function(descriptor.__get__, owner.source)
            )
        except UnreadableSource:
            raise make_exception_break(f"{defining_class.__name__}.{name} cannot be read") from None
    attribute = _get_stored_field(sim, owner, name)
    if attribute is not None:
        return attribute
    if is_slot:
        raise errors.make_slot_error(sim, getattr, owner, name, slots=(name,))
    if name == "__context__" and defining_class is BaseException:
        return _get_outer_exception(sim, owner)
    raise make_unsupported_break(
        f"{defining_class.__name__}.{name} is unknown for a new {owner.cls.__name__}"
    )


def _is_read_by_getattr(owner: Instance, descriptor: Any) -> bool:
    """Return whether `getattr` on `owner` reaches `descriptor` without running Python code."""
    cls = owner.cls
    return (
        getattr(cls, descriptor.__name__, None) is descriptor
        and type(cls.__getattribute__) is types.WrapperDescriptorType
        and not hasattr(cls, "__getattr__")
    )


def _get_outer_exception(sim: Simulation, exception: Instance) -> Value:
    """Return None as the `__context__` of `exception`. If it was raised, guard that no real caller
    is handling an exception, which would be its context."""
    if exception.creation_checkpoint is not None:
        require_no_outer_exception(sim)
    return NONE


def require_no_outer_exception(sim: Simulation) -> None:
    guards = sim.builder.guards
    handled = guards.get_child_source(Step.ITEM, guards.apply_function(sys.exc_info), 0)
    if handled.obj is not None:
        raise make_unsupported_break(
            f"the code reads the {handled.obj.__name__} that a caller is handling"
        )
    guards.add_check(Step.IS, handled, None)


def set_attribute(sim: Simulation, owner: Value, name: str, value: Value | None) -> None:
    """Set attribute `name` of `owner` to `value`, or delete it if `value` is None."""
    writer = sim.builder.lookup_in_type(
        owner.cls, "__delattr__" if value is None else "__setattr__"
    )
    assert writer is not None
    sim.call_function(writer, (owner, Constant(name), *([] if value is None else [value])))


def call_c_setattr(
    sim: Simulation, c_type: type, owner: Value, name: str, value: Value | None
) -> None:
    """Simulate `c_type.__setattr__`, or `c_type.__delattr__` if `value` is None."""
    builder = sim.builder
    is_supported = c_type in (type, types.ModuleType) or _has_generic_slot(c_type, _SETATTRO_SLOT)
    if (
        not is_supported
        or not isinstance(owner, Instance)
        or issubclass(owner.cls, type) != (c_type is type)
    ):
        raise make_unsupported_break(f"setting attribute {name!r} of a {owner.cls.__name__}")
    class_attribute = builder.lookup_in_type(owner.cls, name)
    if class_attribute is not None and (
        builder.lookup_in_type(class_attribute.cls, "__set__")
        or builder.lookup_in_type(class_attribute.cls, "__delete__")
    ):
        setter = lookup_special(sim, class_attribute, "__delete__" if value is None else "__set__")
        if setter is None:
            raise make_exception_break(f"attribute {name!r} of {owner.cls.__name__} is read-only")
        sim.call_function(setter, (owner,) if value is None else (owner, value))
    elif c_type is type:
        if is_immutable_type(unwrap_class(owner)):
            raise make_exception_break(
                f"cannot set {name!r} of immutable class {unwrap_class(owner).__name__}"
            )
        builder.set_class_attribute(unwrap_class(owner), name, value)
    else:
        namespace = builder.get_namespace(owner)
        if namespace is None or (value is None and namespace.get(name) is None):
            if class_attribute is not None or issubclass(owner.cls, types.ModuleType):
                raise make_exception_break(f"{owner.cls.__name__} has no attribute {name!r}")
            step: Any = delattr if value is None else lambda obj, key: setattr(obj, key, None)
            raise errors.make_slot_error(sim, step, owner, name, ("__dict__",) if namespace else ())
        if value is None:
            namespace.delete_item(name)
        else:
            namespace.set_item(name, value)


_FIELD_TYPES: dict[tuple[type, str], Any] = {
    (types.FunctionType, "__name__"): str,
    (types.FunctionType, "__qualname__"): str,
    (types.FunctionType, "__doc__"): object,
    (types.FunctionType, "__module__"): object,
    (types.FunctionType, "__annotations__"): dict,
    (types.FunctionType, "__type_params__"): tuple,
    (types.FunctionType, "__defaults__"): tuple | None,
    (types.FunctionType, "__kwdefaults__"): dict | None,
    (types.CellType, "cell_contents"): object,
    (BaseException, "args"): tuple,
    (BaseException, "__cause__"): BaseException | None,
    (BaseException, "__context__"): BaseException | None,
    (BaseException, "__suppress_context__"): bool,
    (BaseException, "__traceback__"): types.TracebackType | None,
}


def write_c_field(sim: Simulation, descriptor: Any, owner: Value, value: Value | None) -> None:
    name, defining_class = descriptor.__name__, descriptor.__objclass__
    if not isinstance(owner, Instance) or not issubclass(owner.cls, defining_class):
        raise make_exception_break(f"descriptor {name!r} does not apply to a {owner.cls.__name__}")
    if (
        isinstance(owner, Tensor)
        and defining_class in sim.backend.tensor_type.__mro__
        and value is not None
    ):
        tensors.set_tensor_attribute(sim, owner, name, value)
    elif (
        "__slots__" in vars(defining_class)
        and getattr(owner.cls, name) is descriptor
        and name != "__dict__"
    ):
        if value is None and _get_stored_field(sim, owner, name) is None:
            raise errors.make_slot_error(sim, delattr, owner, name, slots=(name,))
        sim.builder.set_field(owner, name, value)
    elif name == "__annotate__" and owner.source is None and value is not None:
        if value.cls is not types.NoneType:
            owner.fields.pop("__annotations__", None)  # CPython will compute them anew
        sim.builder.set_field(owner, name, value)
    elif value is not None and issubclass(value.cls, _FIELD_TYPES.get((defining_class, name), ())):
        sim.builder.set_field(owner, name, value)
        if name == "__cause__":
            sim.builder.set_field(owner, "__suppress_context__", TRUE)
    else:
        raise make_unsupported_break(f"setting {defining_class.__name__}.{name}")
