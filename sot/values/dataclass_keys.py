"""Dict and set keys for frozen dataclasses, which hash and compare by their fields."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Hashable
from typing import Any

from sot.values.base import Value


@dataclasses.dataclass(frozen=True)
class DataclassKey:
    cls: type
    parts: tuple[Hashable, ...]
    value: Value = dataclasses.field(compare=False)

    def __hash__(self) -> int:
        return hash(self.parts)  # the dataclass's hash, which determines set order


def contains_dataclass_key(key: Hashable) -> bool:
    return (
        any(map(contains_dataclass_key, key))
        if isinstance(key, tuple)
        else type(key) is DataclassKey
    )


def get_compared_fields(cls: Any) -> list[str] | None:
    """Return the fields that `cls` compares, or None unless it is a frozen dataclass with generated
    `__hash__` and `__eq__`."""
    members = vars(cls)
    options = members.get("__dataclass_params__")
    is_generated = all(
        type(method) is types.FunctionType and method.__code__.co_filename == "<string>"
        for method in map(members.get, ("__hash__", "__eq__"))
    )
    if options is None or not (options.frozen and is_generated):
        return None
    fields = dataclasses.fields(cls)
    if any(field.hash is not None for field in fields):
        return None
    return [field.name for field in fields if field.compare]
