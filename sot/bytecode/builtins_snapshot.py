"""A snapshot of the builtins that decoding and translation need, which a program may replace."""

from __future__ import annotations

import builtins
from typing import Any

_NAMES = """all any bool bytes dict enumerate getattr hasattr id int isinstance issubclass iter len
list map max min next range reversed set sorted str sum tuple type zip"""
_CURRENT = vars(builtins)
_ORIGINAL = {name: _CURRENT[name] for name in _NAMES.split()}
_REMOVED = object()


def find_replaced_builtins() -> dict[str, Any]:
    return {
        name: current
        for name, original in _ORIGINAL.items()
        if (current := _CURRENT.get(name, _REMOVED)) is not original
    }


class OriginalBuiltins:
    """Temporarily restores the original builtins. It is a class because `contextmanager` itself
    calls builtins."""

    def __enter__(self) -> None:
        self._replaced = find_replaced_builtins()
        _CURRENT.update({name: _ORIGINAL[name] for name in self._replaced})

    def __exit__(self, *_: object) -> None:
        for name, replacement in self._replaced.items():
            if replacement is _REMOVED:
                del _CURRENT[name]
            else:
                _CURRENT[name] = replacement
