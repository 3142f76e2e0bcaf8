"""Object creation, class checks, and the methods of `object`, `type` and exceptions."""

from __future__ import annotations

import _abc  # type: ignore[import-not-found]
import abc
import builtins
import collections
import functools
import inspect
import sys
import threading
import types
from typing import Any

import numpy as np

from sot._core.guards import Step
from sot.simulator import attributes, errors, operators
from sot.simulator.attributes import unwrap_class
from sot.simulator.builtins.classes import call_type
from sot.simulator.builtins.protocols import unwrap_name
from sot.simulator.builtins.registry import get_methods, register_handler
from sot.simulator.builtins.text import format_proxies, make_proxy
from sot.simulator.context import Simulation
from sot.simulator.folding import fold_call
from sot.simulator.iteration import unpack_iterable
from sot.values.base import (
    NONE,
    NOT_IMPLEMENTED,
    NULL,
    TRUE,
    BoundMethod,
    Constant,
    IdentityGuardedValue,
    Instance,
    Value,
    make_exception_break,
    make_reconstructible,
    make_unsupported_break,
    wrap_bool,
)
from sot.values.builder import is_immutable_type
from sot.values.containers import Sequence


class _EmptyClass:
    pass


_EXCEPTIONS = tuple(
    member
    for member in vars(builtins).values()
    if isinstance(member, type) and issubclass(member, BaseException)
)
# These parse their arguments into further fields, unless there is only a message.
_STRUCTURED_EXCEPTIONS = (OSError, SyntaxError, SystemExit)
_MULTI_ARGUMENT_EXCEPTIONS = (UnicodeDecodeError, UnicodeEncodeError, UnicodeTranslateError)
_C_CLASSES = (
    *_EXCEPTIONS,
    *(object, type, list, tuple, dict, set, frozenset, int, float, str, super, threading.local),
    *(collections.deque, collections.defaultdict, functools.partial, types.SimpleNamespace),
    types.ModuleType,
)
_NON_PROTOCOL_NAMES = {"__init__", "__qualname__", *vars(_EmptyClass)}
_C_DESCRIPTORS = (
    *(property, classmethod, staticmethod, types.FunctionType),
    *(types.MemberDescriptorType, types.GetSetDescriptorType),
)


@register_handler(type.__call__)
def _construct_instance(
    sim: Simulation, cls_value: Value, /, *args: Value, **kwargs: Value
) -> Value:
    cls = unwrap_class(cls_value)
    instance = sim.call_function(
        attributes.get_attribute(sim, cls_value, "__new__"), (cls_value, *args), kwargs
    )
    if cls in instance.cls.__mro__:
        initializer = attributes.lookup_special(sim, instance, "__init__")
        assert initializer is not None
        if sim.call_function(initializer, args, kwargs).cls is not types.NoneType:
            raise make_exception_break(f"{cls.__name__}.__init__ must return None")
    return instance


def require_allocatable_class(sim: Simulation, allocator: Any, cls_value: Value) -> type:
    """Return the class in `cls_value`. Break the graph if `allocator` fails on it or it has a
    finalizer."""
    cls = unwrap_class(cls_value)
    if sim.builder.lookup_in_type(cls, "__del__") is not None:
        raise make_unsupported_break(f"{cls.__name__} defines __del__")
    try:
        allocator(cls)
    except TypeError as error:
        if inspect.isabstract(cls):
            raise sim.wrap_error(error) from None
        raise make_exception_break(
            f"{allocator.__qualname__} cannot allocate {cls.__name__}"
        ) from None
    return cls


def set_allocator(instance: Instance, allocator: Any, sim: Simulation) -> Instance:
    instance.reconstructor = (allocator, sim.builder.wrap_by_identity(instance.cls))
    return instance


@register_handler(object.__new__, types.SimpleNamespace.__new__, pass_original=True)
def _call_object_new(
    sim: Simulation, allocator: Any, cls_value: Value, /, *args: Value, **kwargs: Value
) -> Value:
    cls, builder = require_allocatable_class(sim, allocator, cls_value), sim.builder
    if allocator is object.__new__ and (args or kwargs):
        overrides_new = builder.lookup_in_type(cls, "__new__") is not builder.wrap_static(allocator)
        if overrides_new:
            raise make_exception_break(f"object.__new__({cls.__name__}) takes no further arguments")
        if builder.lookup_in_type(cls, "__init__") is builder.wrap_static(object.__init__):
            raise errors.reproduce_error(sim, lambda dummy: type(dummy)(None), Instance(cls))
    return set_allocator(Instance(cls), allocator, sim)


@register_handler(object.__init__)
def _call_object_init(sim: Simulation, instance: Value, /, *args: Value, **kwargs: Value) -> Value:
    if (args or kwargs) and sim.builder.lookup_in_type(
        instance.cls, "__init__"
    ) is not sim.builder.wrap_static(object.__init__):
        raise make_exception_break(
            f"object.__init__ takes no arguments, got {len(args) + len(kwargs)}"
        )
    return NONE


@register_handler(types.SimpleNamespace.__init__)
def _call_namespace_init(sim: Simulation, instance: Instance, /, **attributes: Value) -> Value:
    namespace = sim.builder.get_namespace(instance)
    assert namespace is not None
    for name, value in attributes.items():
        namespace.set_item(name, value)
    return NONE


@register_handler(*get_methods(types.SimpleNamespace, "__eq__ __ne__"), pass_original=True)
def _compare_namespaces(sim: Simulation, method: Any, left: Value, right: Value, /) -> Value:
    if not issubclass(right.cls, types.SimpleNamespace):
        return NOT_IMPLEMENTED
    return sim.call_builtin(
        getattr(dict, method.__name__), sim.call_builtin(vars, left), sim.call_builtin(vars, right)
    )


@register_handler(*get_methods(_EXCEPTIONS, "__new__"), pass_original=True)
def _call_exception_new(
    sim: Simulation, allocator: Any, cls_value: Value, /, *args: Value, **_: Value
) -> Value:
    cls = unwrap_class(cls_value)
    if issubclass(cls, _MULTI_ARGUMENT_EXCEPTIONS) or (
        issubclass(cls, _STRUCTURED_EXCEPTIONS) and [arg.cls for arg in args] not in ([], [str])
    ):
        raise make_unsupported_break(f"{cls.__name__} parses its {len(args)} arguments into fields")
    return sim.new_exception(require_allocatable_class(sim, allocator, cls_value), *args)


@register_handler(*get_methods(_EXCEPTIONS, "__init__"), pass_original=True)
def _call_exception_init(
    sim: Simulation, method: Any, exception: Instance, /, *args: Value
) -> Value:
    is_structured = issubclass(method.__objclass__, _STRUCTURED_EXCEPTIONS)
    if exception.source is not None or (
        is_structured and [arg.cls for arg in args] not in ([], [str])
    ):
        raise make_unsupported_break(
            f"{exception.cls.__name__}.__init__ has a pre-existing or structured receiver"
        )
    if is_structured:
        fold_call(
            sim,
            lambda *constants: method(method.__objclass__.__new__(method.__objclass__), *constants),
            args,
        )
    fields = sim.new_exception(exception.cls, *args).fields
    exception.fields.update({name: fields[name] for name in ("args", "value") if name in fields})
    return NONE


@register_handler(*get_methods(_EXCEPTIONS, "__str__ __repr__"), pass_original=True)
def _format_exception(sim: Simulation, method: Any, exception: Instance, /) -> Value:
    defining_class = method.__objclass__
    if exception.source is not None and defining_class not in (BaseException, KeyError):
        raise make_unsupported_break(
            f"{method.__name__} of a pre-existing {defining_class.__name__}"
        )
    if method.__name__ == "__repr__" and not is_immutable_type(exception.cls):
        defining_class = type(exception.cls.__name__, (defining_class,), {})
    elif method.__name__ == "__repr__":
        defining_class = exception.cls
    arguments = unpack_iterable(sim, sim.builder.require_field(exception, "args"))
    return format_proxies(
        lambda: method(defining_class(*(make_proxy(sim, argument) for argument in arguments)))
    )


@register_handler(BaseException.with_traceback)
def _call_with_traceback(sim: Simulation, exception: Value, traceback: Value, /) -> Value:
    attributes.write_c_field(sim, vars(BaseException)["__traceback__"], exception, traceback)
    return exception


@register_handler(sys.exc_info)
def _call_exc_info(sim: Simulation, /) -> Value:
    exception = sim.handled_exception
    if exception is None:
        attributes.require_no_outer_exception(sim)
        return sim.builder.new_tuple((NONE, NONE, NONE))
    traceback = sim.builder.require_field(exception, "__traceback__")
    return sim.builder.new_tuple(
        (sim.builder.wrap_by_identity(exception.cls), exception, traceback)
    )


@register_handler(*filter(None, [getattr(sys, "exception", None)]))
def _call_sys_exception(sim: Simulation, /) -> Value:
    return unpack_iterable(sim, _call_exc_info(sim))[1]


@register_handler(object.__eq__)
def _call_object_eq(sim: Simulation, left: Value, right: Value, /) -> Value:
    return TRUE if sim.builder.is_same_object(left, right) else NOT_IMPLEMENTED


@register_handler(object.__ne__)
def _call_object_ne(sim: Simulation, left: Value, right: Value, /) -> Value:
    equal = operators.call_special(sim, "__eq__", left, right)
    return (
        equal
        if equal.cls is types.NotImplementedType
        else wrap_bool(not operators.evaluate_truth(sim, equal))
    )


@register_handler(*get_methods(object, "__lt__ __le__ __gt__ __ge__"))
def _call_object_ordering(sim: Simulation, left: Value, right: Value, /) -> Value:
    return NOT_IMPLEMENTED


@register_handler(*get_methods(_C_CLASSES, "__getattribute__"), pass_original=True)
def _call_getattribute(sim: Simulation, method: Any, owner: Value, name: Value, /) -> Value:
    attribute = attributes.call_c_getattribute(sim, method.__objclass__, owner, unwrap_name(name))
    if attribute is None:
        raise attributes.make_attribute_error(sim, owner, unwrap_name(name))
    return attribute


@register_handler(*get_methods(_C_CLASSES, "__setattr__"), pass_original=True)
def _call_setattr(
    sim: Simulation, method: Any, owner: Value, name: Value, value: Value, /
) -> Value:
    attributes.call_c_setattr(sim, method.__objclass__, owner, unwrap_name(name), value)
    return NONE


@register_handler(*get_methods(_C_CLASSES, "__delattr__"), pass_original=True)
def _call_delattr(sim: Simulation, method: Any, owner: Value, name: Value, /) -> Value:
    attributes.call_c_setattr(sim, method.__objclass__, owner, unwrap_name(name), None)
    return NONE


@register_handler(*get_methods(_C_DESCRIPTORS, "__get__"), pass_original=True)
def _call_descriptor_get(
    sim: Simulation, method: Any, descriptor: Value, owner: Value, cls: Value = NONE, /
) -> Value:
    receiver = None if owner.cls is types.NoneType else owner
    if cls.cls is types.NoneType and receiver is None:
        raise make_exception_break("__get__(None, None) is invalid")
    owner_class = owner.cls if cls.cls is types.NoneType else unwrap_class(cls)
    return attributes.call_c_descriptor_get(
        sim, method.__objclass__, descriptor, receiver, owner_class
    )


@register_handler(*get_methods(_C_DESCRIPTORS, "__set__ __delete__"), pass_original=True)
def _call_descriptor_set(
    sim: Simulation, method: Any, descriptor: Value, owner: Value, /, *value: Value
) -> Value:
    if len(value) != (method.__name__ == "__set__"):
        raise make_exception_break(f"{method.__name__} got {len(value)} values")
    if isinstance(descriptor, IdentityGuardedValue):
        attributes.write_c_field(sim, descriptor.obj, owner, value[0] if value else None)
    else:
        attributes.call_accessor(sim, descriptor, method, owner, *value)
    return NONE


@register_handler(type)
def _call_type(sim: Simulation, value: Value, /, *other_args: Value, **options: Value) -> Value:
    if len(other_args) == 2 and not options:
        return call_type(sim, value, *other_args)
    if other_args or options:
        raise make_unsupported_break(
            f"type() got {1 + len(other_args)} arguments and keywords {list(options)}"
        )
    return sim.builder.wrap_by_identity(value.cls)


@register_handler(id)
def _call_id(sim: Simulation, value: Value, /) -> Value:
    if isinstance(value, IdentityGuardedValue) and value.source is not None:
        return Constant(id(value.obj))
    return sim.builder.get_identity(value)


@register_handler(super)
def _call_super(sim: Simulation, /, *args: Value) -> Value:
    if len(args) == 1 or len(args) > 2:
        raise make_unsupported_break(f"super() with {len(args)} arguments")
    this_class, receiver = args or _get_implicit_super_arguments(sim)
    cls = unwrap_class(this_class)
    if (
        isinstance(receiver, IdentityGuardedValue)
        and isinstance(receiver.obj, type)
        and cls in sim.builder.get_mro(receiver.obj)
    ):
        receiver_class = receiver
    elif cls in sim.builder.get_mro(receiver.cls):
        receiver_class = sim.builder.wrap_by_identity(receiver.cls)
    else:
        raise make_exception_break(
            f"super() receiver of type {receiver.cls.__name__} is not an instance of {cls.__name__}"
        )
    fields = {"__thisclass__": this_class, "__self__": receiver, "__self_class__": receiver_class}
    return make_reconstructible(super, super, this_class, receiver, **fields)


def _get_implicit_super_arguments(sim: Simulation) -> tuple[Value, Value]:
    frame, builder = sim.frames[-1], sim.builder
    code, names = frame.program.code, frame.program.slot_names
    if not code.co_argcount or "__class__" not in code.co_freevars:
        raise make_exception_break(f"super() in {code.co_name}, which is not a method")

    def load_variable(name: str) -> Value:
        value = builder.load_value(frame.slots[len(names) - 1 - names[::-1].index(name)])
        if name in code.co_cellvars or name in code.co_freevars:
            return builder.require_field(value, "cell_contents")
        if value is NULL:
            raise make_exception_break(f"super() after argument {name!r} was deleted")
        return value

    return load_variable("__class__"), load_variable(code.co_varnames[0])


def is_subclass(sim: Simulation, cls: type, ancestor: type) -> bool:
    """Return whether `ancestor` is in the MRO of `cls`, ignoring `__subclasscheck__` overrides."""
    if cls is not ancestor and ancestor is not object and not is_immutable_type(cls):
        return _guard_subclass_check(sim, type.__subclasscheck__, ancestor, cls)
    return type.__subclasscheck__(ancestor, cls)


def _guard_subclass_check(sim: Simulation, check: Any, ancestor: type, cls: type) -> bool:
    builder = sim.builder
    if builder.is_new_class(cls) or builder.is_new_class(ancestor):
        if check is type.__subclasscheck__:
            return any(ancestor_class is ancestor for ancestor_class in builder.get_mro(cls))
        if ancestor.__module__ != "collections.abc" or not _has_no_protocol(sim, cls):
            raise make_unsupported_break(
                f"issubclass({cls.__name__}, {ancestor.__name__}) with a new class and an ABC"
            )
        cls = object
    result = builder.guards.apply_function(
        check, builder.wrap_by_identity(ancestor).source, builder.wrap_by_identity(cls).source
    )
    builder.guards.add_check(Step.IS, result, result.obj)
    return bool(result.obj)


def _has_no_protocol(sim: Simulation, cls: type) -> bool:
    namespace = sim.builder.get_namespace(sim.builder.wrap_by_identity(cls))
    assert namespace is not None
    special_names = {name for name in namespace.storage if name.startswith("__")}
    return cls.__bases__ == (object,) and special_names <= _NON_PROTOCOL_NAMES


@register_handler(isinstance, issubclass, pass_original=True)
def _call_class_check(sim: Simulation, function: Any, subject: Value, classes: Value, /) -> Value:
    if isinstance(classes, Sequence) and classes.base is tuple:
        options = classes.load_values()
    elif isinstance(classes, Constant) and hasattr(classes.obj, "__origin__") | (
        classes.cls is types.UnionType
    ):
        options = _get_annotation_classes(sim, classes.obj)
    else:
        if (
            function is isinstance
            and isinstance(classes, IdentityGuardedValue)
            and classes.obj is subject.cls
        ):
            return TRUE
        name = "__instancecheck__" if function is isinstance else "__subclasscheck__"
        return wrap_bool(
            operators.evaluate_truth(sim, operators.call_special(sim, name, classes, subject))
        )
    return wrap_bool(
        any(_call_class_check(sim, function, subject, option) is TRUE for option in options)
    )


def _get_annotation_classes(sim: Simulation, annotation: Any) -> list[Value]:
    try:
        isinstance(object(), annotation)
    except TypeError:
        raise make_exception_break(
            f"isinstance does not accept an annotation of type {type(annotation).__name__}"
        ) from None
    origin = getattr(annotation, "__origin__", None)
    is_alias = isinstance(origin, type) and origin is not types.UnionType
    return [sim.builder.wrap_static(cls) for cls in ([origin] if is_alias else annotation.__args__)]


@register_handler(type.__instancecheck__, abc.ABCMeta.__instancecheck__, pass_original=True)
def _call_instancecheck(sim: Simulation, method: Any, classes: Value, subject: Value, /) -> Value:
    builder, ancestor = sim.builder, unwrap_class(classes)
    reported_class = subject.cls
    if not isinstance(subject, Constant) and (
        builder.lookup_in_type(reported_class, "__class__")
        is not builder.lookup_in_type(object, "__class__")
        or attributes.get_slot_owner(builder.lookup_in_type(reported_class, "__getattribute__"))
        is None
    ):
        if method is type.__instancecheck__ and is_subclass(sim, reported_class, ancestor):
            return TRUE
        reported_class = unwrap_class(attributes.find_attribute(sim, subject, "__class__") or NONE)
    candidates = dict.fromkeys((subject.cls, reported_class))
    if method is type.__instancecheck__:
        return wrap_bool(any(is_subclass(sim, cls, ancestor) for cls in candidates))
    checks = (
        sim.call_builtin(issubclass, builder.wrap_by_identity(cls), classes) for cls in candidates
    )
    return wrap_bool(any(check is TRUE for check in checks))


@register_handler(type.__subclasscheck__)
def _call_subclasscheck(sim: Simulation, ancestor: Value, cls: Value, /) -> Value:
    return wrap_bool(is_subclass(sim, unwrap_class(cls), unwrap_class(ancestor)))


@register_handler(
    *get_methods(type(np.dtype), "__instancecheck__ __subclasscheck__"), pass_original=True
)
def _call_dtype_check(sim: Simulation, method: Any, ancestor: Value, subject: Value, /) -> Value:
    """Simulate newer NumPy's class checks, which differ from those of `type` only for abstract
    dtypes."""
    if unwrap_class(ancestor) is not np.dtype:
        raise make_unsupported_break(
            f"{method.__name__} of dtype class {unwrap_class(ancestor).__name__}"
        )
    return sim.call_builtin(vars(type)[method.__name__], ancestor, subject)


@register_handler(abc.ABCMeta.__subclasscheck__)
def _call_abstract_subclasscheck(sim: Simulation, ancestor: Value, cls: Value, /) -> Value:
    builder = sim.builder
    if any(
        builder.wrap_by_identity(ancestor_class) in builder.side_effects.unaliased
        for ancestor_class in unwrap_class(cls).__mro__
    ):
        raise make_unsupported_break(
            f"ABC subclass check of {unwrap_class(cls).__name__} after it was mutated"
        )
    return wrap_bool(
        _guard_subclass_check(
            sim, _abc._abc_subclasscheck, unwrap_class(ancestor), unwrap_class(cls)
        )
    )


@register_handler(types.MethodType)
def _create_method(sim: Simulation, function: Value, receiver: Value, /) -> Value:
    if (
        receiver.cls is types.NoneType
        or sim.builder.lookup_in_type(function.cls, "__call__") is None
    ):
        raise make_exception_break(
            f"cannot bind a {function.cls.__name__} to a {receiver.cls.__name__}"
        )
    return BoundMethod(function, receiver)
