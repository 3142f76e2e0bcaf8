"""Wraps real objects as symbolic values, and adds the guards that this requires."""

from __future__ import annotations

import collections
import enum
import gc
import operator
import re
import threading
import types
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from sot._core.guards import ABSENT, Step
from sot.guards.sources import Source
from sot.ir.backend_protocol import Backend
from sot.symbolic.sym_values import SymValueTable
from sot.values.base import (
    NULL,
    BoundMethod,
    Constant,
    IdentityGuardedValue,
    Instance,
    Item,
    SymbolicConstant,
    Tensor,
    Value,
    make_exception_break,
    make_reconstructible,
    make_unsupported_break,
)
from sot.values.classes import LocalClassValue
from sot.values.containers import Container, Mapping, Sequence, Set, has_original_hash
from sot.values.dataclass_keys import DataclassKey, get_compared_fields
from sot.values.finalizers import get_field_value, guard_overwritten_value
from sot.values.limits import InstructionLimit
from sot.values.side_effects import SideEffects

_SINGLETON_TYPES = frozenset({types.NoneType, bool, types.EllipsisType, types.NotImplementedType})
_SCALAR_TYPES = frozenset({int, float, complex, str, bytes})
_CONSTANT_TYPES = _SINGLETON_TYPES | _SCALAR_TYPES | {range, types.CodeType, re.Pattern}
_NUMPY_CONSTANTS = (np.number, np.bool_, np.dtype, np.finfo, np.iinfo)
_NUMPY_NUMBERS = frozenset({np.float32, np.float64, np.int32, np.int64})
_ANNOTATION_TYPES = (types.UnionType, types.GenericAlias)
# Before NumPy 1.25, a function that dispatches on `__array_function__` is a Python function. Those
# must not be guarded by identity: a closure is a new object on each call, and references user data.
_NUMPY_DISPATCHER_TYPES = {type(np.prod)} - {types.FunctionType}
C_METHOD_TYPES = (types.MethodDescriptorType, types.WrapperDescriptorType)
C_TYPES = (
    *C_METHOD_TYPES,
    types.BuiltinFunctionType,
    types.ClassMethodDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    np.ufunc,
    *_NUMPY_DISPATCHER_TYPES,
)
_IMMUTABLE_TYPE_FLAG = 1 << 8
_MIN_ADDRESS = 1 << 20
_KEY_METHODS = ("__hash__", "__eq__")
_CONTAINERS: tuple[type[Container], ...] = (Sequence, Mapping, Set)


def is_immutable_type(cls: type) -> bool:
    return bool(cls.__flags__ & _IMMUTABLE_TYPE_FLAG)


def _has_metaclass_equality(cls: type) -> bool:
    """Return whether the metaclass of `cls` overrides `__eq__` or `__hash__`. The simulator's
    tables require classes to compare by identity."""
    meta: Any = type(cls)
    return meta is not type and (meta.__eq__, meta.__hash__) != (object.__eq__, object.__hash__)


def get_container_class(cls: type) -> type[Container] | None:
    return next((container for container in _CONTAINERS if issubclass(cls, container.BASES)), None)


class _TupleKey(tuple[Hashable, ...]):
    """The key of a tuple subclass, such as a named tuple. It equals the key of the plain tuple."""

    value: Value

    def __new__(cls, keys: Iterable[Hashable], value: Value) -> _TupleKey:
        key = super().__new__(cls, keys)
        key.value = value
        return key


class VariableBuilder:
    """Creates and caches the symbolic values of one simulation."""

    def __init__(self, scalars: SymValueTable, backend: Backend) -> None:
        self.scalars = scalars
        self.guards = scalars.guards
        self.backend = backend
        self.side_effects = SideEffects()
        self.instruction_limit = InstructionLimit()
        self.new_classes: list[LocalClassValue] = []
        self.has_seen_tensor = False
        self.has_written_tensors = False  # graph inputs, which an array may alias
        self.array_contents: dict[Value, np.ndarray] = {}
        self.array_values: dict[int, Instance] = {}
        self._by_source: dict[Source, Value] = {}
        self._by_id: dict[int, Instance] = {}
        self._class_attributes: dict[tuple[type, str], Value | None] = {}
        self._identities: dict[Hashable, Instance] = {}
        self._names_set_on_classes: set[str] = set()
        self._address_keys: set[type] = set()  # `Value` for a simulated `id`, `int` for a real one

    # Reading.

    def load_value(self, item: Item) -> Value:
        if not isinstance(item, Source):
            return item
        value = self._by_source.get(item)
        if value is None:
            value = self._by_source[item] = self._wrap_source(item)
        return value

    def make_symbolic(self, source: Source) -> Value:
        if source not in self._by_source:
            self._by_source[source] = SymbolicConstant(source, self.guards)
        return self._by_source[source]

    def wrap_static(self, obj: Any) -> Value:
        """Return a value for `obj`, which a code object or an immutable type owns. Adds no
        guard."""
        if type(obj) in _CONSTANT_TYPES:
            return Constant(obj)
        if id(obj) in self._by_id and isinstance(
            value := self._by_id[id(obj)], IdentityGuardedValue
        ):
            return value
        if self.is_constant(obj):
            return Constant(obj)
        if type(obj) is tuple:
            return self.new_tuple(map(self.wrap_static, obj))
        if type(obj) is slice:
            return self.new_slice(*map(self.wrap_static, (obj.start, obj.stop, obj.step)))
        return (
            self._intern_by_identity(obj)
            if self.is_identity_guarded(obj)
            else self.load_value(self.guards.get_constant_source(obj))
        )

    def wrap_code_constant(self, obj: Any) -> Value:
        """Return a value for the code constant `obj`. A tuple keeps its identity between loads."""
        if type(obj) is not tuple:
            return self.wrap_static(obj)
        source = self.guards.get_constant_source(obj)
        if source not in self._by_source:
            items = tuple(map(self.wrap_code_constant, obj))
            self._by_source[source] = Sequence(self, tuple, source, items)
        return self._by_source[source]

    def is_constant(self, obj: Any) -> bool:
        cls = type(obj)
        if cls in _CONSTANT_TYPES or cls in _ANNOTATION_TYPES:
            return True
        if cls is frozenset:
            return all(map(self.is_literal, obj))
        if issubclass(cls, _NUMPY_CONSTANTS):
            return cls.__module__.startswith("numpy")
        if issubclass(cls, type):
            return False
        return cls.__module__ == "typing" or self.backend.is_constant(obj)

    def is_literal(self, obj: Any) -> bool:
        """Return whether `obj` is a constant or a tuple of constants."""
        return all(map(self.is_literal, obj)) if type(obj) is tuple else self.is_constant(obj)

    def is_identity_guarded(self, obj: Any) -> bool:
        cls = type(obj)
        return (
            cls in C_TYPES
            or issubclass(cls, (type, types.ModuleType, enum.Enum))
            or self.backend.is_handle(obj)
        )

    def _wrap_source(self, source: Source) -> Value:
        obj, guards = source.obj, self.guards
        cls = type(obj)
        if _has_metaclass_equality(obj if issubclass(cls, type) else cls):
            guards.add_check(Step.TYPE_IS, source, cls)
            raise make_unsupported_break(
                f"the class of {source.name} has a metaclass that defines equality"
            )
        if obj is ABSENT or cls in _SINGLETON_TYPES:
            guards.add_check(Step.IS, source, obj)
            return NULL if obj is ABSENT else Constant(obj)
        can_be_symbolic = cls in _SCALAR_TYPES or cls in _NUMPY_NUMBERS
        if can_be_symbolic and self.scalars.has_changed(source):
            return SymbolicConstant(source, guards)
        if self.is_constant(obj):
            guards.add_check(Step.EQUALS, source, obj)
            return Constant(obj, source)
        if cls in (types.BuiltinMethodType, types.MethodWrapperType):
            method = self._wrap_c_method(source)
            if method is not None:
                return method
        if self.is_identity_guarded(obj):
            guards.add_check(Step.IS, source, obj)
            return self._intern_by_identity(obj)
        instance = self._by_id.get(id(obj))
        if instance is not None and instance.source is not None:
            guards.check_same(source, instance.source)
            return instance
        guards.add_check(Step.TYPE_IS, source, cls)
        instance = self._by_id[id(obj)] = self._wrap_preexisting(cls, source)
        return instance

    def _wrap_preexisting(self, cls: type, source: Source) -> Instance:
        if issubclass(cls, self.backend.tensor_type):
            self.has_seen_tensor = True
            return Tensor(cls, source)
        container = get_container_class(cls)
        return Instance(cls, source) if container is None else container(self, cls, source, None)

    def _wrap_c_method(self, source: Source) -> BoundMethod | None:
        """Return the bound C method at `source`, or None. Each access creates a new method object,
        so it is guarded by its name and receiver."""
        receiver, name = source.obj.__self__, source.obj.__name__
        descriptor = getattr(type(receiver), name, None)
        if type(descriptor) not in C_METHOD_TYPES:
            return None
        if descriptor.__get__(receiver, type(receiver)) != source.obj:  # type: ignore[union-attr]
            return None
        guards = self.guards
        guards.add_check(Step.TYPE_IS, source, type(source.obj))
        guards.add_check(
            Step.EQUALS, guards.get_child_source(Step.ATTRIBUTE, source, "__name__"), name
        )
        bound_to = self.load_value(guards.get_child_source(Step.ATTRIBUTE, source, "__self__"))
        method = BoundMethod(self.wrap_static(descriptor), bound_to, type(source.obj))
        method.source = source
        return method

    def _intern_by_identity(self, obj: Any) -> Instance:
        if id(obj) not in self._by_id:
            cls = type(obj)
            is_collectable = (
                not is_immutable_type(obj) if issubclass(cls, type) else cls not in C_TYPES
            )
            is_weak = is_collectable and cls.__weakrefoffset__ != 0
            source = (
                self.guards.get_weak_source(obj)
                if is_weak
                else self.guards.get_constant_source(obj)
            )
            self._by_id[id(obj)] = IdentityGuardedValue(source)
        return self._by_id[id(obj)]

    def wrap_by_identity(self, obj: Any) -> IdentityGuardedValue:
        value = self._intern_by_identity(obj)
        assert isinstance(value, IdentityGuardedValue)
        return value

    def add_class(self, cls: LocalClassValue) -> None:
        self.new_classes.append(cls)
        self._by_id[id(cls.obj)] = cls

    def is_new_class(self, cls: type) -> bool:
        return bool(self.new_classes) and isinstance(self._by_id.get(id(cls)), LocalClassValue)

    # Stored attributes, bypassing descriptors and hooks.

    def get_namespace(self, instance: Instance) -> Mapping | None:
        """Return the `__dict__` of `instance`, or None if it has none."""
        if instance.namespace is None:
            cls, source = instance.cls, instance.source
            if cls.__dictoffset__ == 0 and not issubclass(cls, threading.local):
                return None
            if source is None:
                namespace = self.new_dict()
                namespace.owner = instance
            elif issubclass(cls, type):
                namespace = self.load_proxied_mapping(
                    self.guards.apply_function(_CLASS_DICT, source)
                )
                namespace.owner = instance
            else:
                namespace = self.load_mapping(
                    self.guards.get_child_source(Step.INSTANCE_DICT, source)
                )
            instance.namespace = namespace
        assert isinstance(instance.namespace, Mapping)
        return instance.namespace

    def load_mapping(self, source: Source) -> Mapping:
        value = self.load_value(source)
        if not isinstance(value, Mapping):
            raise make_unsupported_break(f"{source.name} is not a dict")
        return value

    def load_proxied_mapping(self, proxy: Source) -> Mapping:
        """Return the dict that the mapping `proxy` wraps, which only `gc.get_referents` exposes."""
        referents = self.guards.apply_function(gc.get_referents, proxy)
        return self.load_mapping(self.guards.get_child_source(Step.ITEM, referents, 0))

    def get_field(self, instance: Instance, name: str) -> Value | None:
        if name not in instance.fields:
            if instance.source is None:
                return None
            if instance.cls is types.CellType:
                source = self.guards.get_child_source(Step.CELL_CONTENTS, instance.source)
            else:
                source = self.guards.get_child_source(Step.ATTRIBUTE, instance.source, name)
            value = self.load_value(source)
            instance.fields[name] = None if value is NULL else value
        return instance.fields[name]

    def require_field(self, instance: Value, name: str) -> Value:
        value = self.get_field(instance, name) if isinstance(instance, Instance) else None
        if value is None:
            raise make_unsupported_break(f"field {instance.cls.__name__}.{name} is unknown")
        return value

    def set_field(self, instance: Instance, name: str, value: Value | None) -> None:
        if instance.source is not None:
            guard_overwritten_value(self.guards, get_field_value, instance.source, name)
        instance.fields[name] = value
        if value is None:
            self.side_effects.record_mutation(object.__delattr__, instance, name)
        else:
            self.side_effects.record_store(name, object.__setattr__, instance, name, value)

    def lookup_in_type(self, cls: type, name: str) -> Value | None:
        """Return the first entry for `name` in the MRO of `cls`, or None."""
        if name in self._names_set_on_classes or self.is_new_class(cls):
            return self.lookup_in_classes(self.get_mro(cls), name)
        key = (cls, name)
        if key not in self._class_attributes:
            source = self.guards.get_child_source(
                Step.TYPE_ATTRIBUTE, self.wrap_by_identity(cls).source, name
            )
            if is_immutable_type(cls):
                value = NULL if source.is_absent else self.wrap_static(source.obj)
            else:
                value = self.load_value(source)
            self._class_attributes[key] = None if value is NULL else value
        return self._class_attributes[key]

    def lookup_in_classes(self, classes: Iterable[type], name: str) -> Value | None:
        for cls in classes:
            if is_immutable_type(cls):
                value = self.wrap_static(vars(cls)[name]) if name in vars(cls) else None
            else:
                value = self._get_class_namespace(cls).get(name)
            if value is not None:
                return value
        return None

    def get_mro(self, cls: type) -> tuple[type, ...]:
        if not is_immutable_type(cls) and not self.is_new_class(cls):
            ancestors = self.load_value(
                self.guards.apply_function(_CLASS_MRO, self.wrap_by_identity(cls).source)
            )
            if not isinstance(ancestors, Sequence):
                raise make_unsupported_break(f"class {cls.__name__} has no MRO yet")
            ancestors.load_values()
        return cls.__mro__

    def set_class_attribute(self, cls: type, name: str, value: Value | None) -> None:
        namespace = self._get_class_namespace(cls)
        self._names_set_on_classes.add(name)
        if value is not None:
            namespace.set_item(name, value)
        elif namespace.get(name) is None:
            raise make_exception_break(f"{cls.__name__} has no attribute {name!r}")
        else:
            namespace.delete_item(name)

    def _get_class_namespace(self, cls: type) -> Mapping:
        namespace = self.get_namespace(self.wrap_by_identity(cls))
        assert namespace is not None
        return namespace

    # Keys: hashable proxies that are equal exactly when their objects are.

    def make_key(self, value: Value) -> Hashable:
        if isinstance(value, (Constant, IdentityGuardedValue)) and not isinstance(
            value, LocalClassValue
        ):
            if value.cls is int and value.source is not None:
                self.track_preexisting_keys((value.obj,))
            return value.obj  # type: ignore[no-any-return]
        assert isinstance(value, Instance)
        if value.cls is tuple and isinstance(value, Sequence):
            return tuple(map(self.make_key, value.load_values()))
        if isinstance(value, Sequence) and all(
            self.lookup_in_type(value.cls, name) is self.lookup_in_type(tuple, name)
            for name in _KEY_METHODS
        ):
            return _TupleKey(map(self.make_key, value.load_values()), value)
        if value.cls is int:
            self._track_address_key(Value)
            return value
        if (dataclass_key := self._make_dataclass_key(value)) is not None:
            return dataclass_key
        identity_hash = self.wrap_static(object.__hash__)
        if (
            not isinstance(value, Tensor)
            and self.lookup_in_type(value.cls, "__hash__") is not identity_hash
        ):
            raise make_unsupported_break(f"key type {value.cls.__name__} overrides __hash__")
        if value.source is not None:
            self.side_effects.unaliased[value] = None
        return value

    def _make_dataclass_key(self, instance: Instance) -> DataclassKey | None:
        names = get_compared_fields(instance.cls)
        if names is None:
            return None
        for name in _KEY_METHODS:
            method = self.lookup_in_type(instance.cls, name)
            if method is None or method.source is None:
                return None
            self.guards.add_check(Step.IS, method.source, vars(instance.cls)[name])
        parts = []
        for name in names:
            field = self._get_stored_attribute(instance, name)
            parts.append(None if field is None else self.make_key(field))
            if field is None or not has_original_hash(parts[-1]) or parts[-1] != parts[-1]:
                return None
        return DataclassKey(instance.cls, tuple(parts), instance)

    def _get_stored_attribute(self, instance: Instance, name: str) -> Value | None:
        """Return attribute `name` of `instance`, or None if it is missing or reading it runs
        code."""
        cls = instance.cls
        if self.lookup_in_type(cls, "__getattribute__") is not self.lookup_in_type(
            object, "__getattribute__"
        ):
            return None
        class_attribute = self.lookup_in_type(cls, name)
        if class_attribute is not None and class_attribute.cls is types.MemberDescriptorType:
            return self.get_field(instance, name)
        if (
            class_attribute is not None
            and self.lookup_in_type(class_attribute.cls, "__set__") is not None
        ):
            return None
        namespace = self.get_namespace(instance)
        return None if namespace is None else namespace.get(name)

    def track_preexisting_keys(self, keys: Iterable[object]) -> None:
        for key in keys:
            if type(key) is tuple:
                self.track_preexisting_keys(key)
            elif type(key) is int and key >= _MIN_ADDRESS:
                self._track_address_key(int)

    def _track_address_key(self, kind: type) -> None:
        self._address_keys.add(kind)
        if len(self._address_keys) > 1:
            raise make_unsupported_break(
                f"id() keys are mixed with pre-existing int keys of at least {_MIN_ADDRESS}"
            )

    def wrap_key(self, key: Hashable) -> Value:
        if type(key) is tuple:
            return self.new_tuple(map(self.wrap_key, key))
        if isinstance(key, (_TupleKey, DataclassKey)):
            return key.value
        return key if isinstance(key, Value) else self.wrap_static(key)

    # New objects.

    def new_tuple(self, items: Iterable[Item], cls: type = tuple) -> Sequence:
        return Sequence(self, cls, None, tuple(items))

    def new_list(self, items: Iterable[Item], cls: type = list) -> Sequence:
        return Sequence(self, cls, None, list(items))

    def new_dict(self, items: Iterable[tuple[Hashable, Item]] = (), cls: type = dict) -> Mapping:
        ordered = issubclass(cls, collections.OrderedDict)
        return Mapping(self, cls, None, collections.OrderedDict(items) if ordered else dict(items))

    def new_slice(self, start: Value, stop: Value, step: Value) -> Instance:
        return make_reconstructible(
            slice, slice, start, stop, step, start=start, stop=stop, step=step
        )

    def get_slice_bounds(self, value: Value) -> list[Value]:
        return [self.require_field(value, name) for name in ("start", "stop", "step")]

    # Identity.

    def get_identity(self, value: Value) -> Value:
        """Return `id(value)` as an opaque integer that can only be compared or used as a key."""
        if value.source is not None and isinstance(value, Instance):
            self.side_effects.unaliased[value] = None
        key = (value.cls, id(value.obj)) if type(value) is Constant else value
        if key not in self._identities:
            self._identities[key] = make_reconstructible(int, id, value, of=value)
        return self._identities[key]

    def is_same_object(self, first: Value, second: Value) -> bool:
        if first is second:
            return True
        if first.cls is not second.cls:
            return False
        if isinstance(first, Constant) and isinstance(second, Constant):
            if first.cls in _SCALAR_TYPES and (first.source or second.source):
                return self._is_same_scalar(first, second)
            return first.obj is second.obj or (
                first.cls not in _CONSTANT_TYPES and self._is_same_library_constant(first, second)
            )
        if first.source and second.source and not isinstance(first, IdentityGuardedValue):
            self.guards.check_distinct([first.source], [second.source])
            return first.source.obj is second.source.obj
        if first.cls is tuple and isinstance(first, Sequence) and isinstance(second, Sequence):
            return first.get_length() == second.get_length() == 0
        return False

    def _is_same_library_constant(self, first: Constant, second: Constant) -> bool:
        """Return False if `first` and `second` differ, or else break the graph: a library may or
        may not intern objects such as dtypes."""
        if first.obj == second.obj:
            raise make_unsupported_break(f"`is` between two equal {first.cls.__name__} objects")
        return False

    def _is_same_scalar(self, *scalars: Constant) -> bool:
        sources = [
            scalar.source or self.guards.get_constant_source(scalar.obj) for scalar in scalars
        ]
        same = self.guards.apply_function(operator.is_, *sources)
        self.guards.add_check(Step.IS, same, same.obj)
        return bool(same.obj)

    def guard_no_aliasing(self) -> None:
        """Add guards that no mutated or identity-keyed object aliases another loaded object."""
        groups: dict[type, tuple[list[Source], list[Source]]] = {}
        for instance in self._by_id.values():
            if instance.source is not None and not isinstance(instance, IdentityGuardedValue):
                unaliased, others = groups.setdefault(instance.cls, ([], []))
                (unaliased if instance in self.side_effects.unaliased else others).append(
                    instance.source
                )
        for unaliased, others in groups.values():
            if unaliased:
                self.guards.check_distinct(unaliased, others)


_CLASS_DICT = vars(type)["__dict__"].__get__
_CLASS_MRO = vars(type)["__mro__"].__get__
