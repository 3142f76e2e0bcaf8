"""Generates straight-line functions as source, which CPython compiles on any version."""

from __future__ import annotations

import keyword
from collections.abc import Callable
from typing import Any

from sot._core.frames import CALL_WITHOUT_SIGNAL_CHECK


class PyCodeGen:
    """Builds a function one statement at a time. Values are referenced by generated names, so no
    user text becomes source code."""

    def __init__(self) -> None:
        self._parameters: list[str] = []
        self._lines: list[str] = []
        self._constants: dict[str, Any] = {"__builtins__": {}}
        self._constant_names: dict[int, str] = {}
        self._count = 0

    def add_parameter(self, hint: str = "") -> str:
        """Add a positional parameter and return its name, which is `hint` if that is available."""
        is_valid = hint.isascii() and hint.isidentifier() and not keyword.iskeyword(hint)
        is_reserved = hint.startswith("_") or hint in self._parameters
        self._parameters.append(hint if is_valid and not is_reserved else self.new_variable())
        return self._parameters[-1]

    def new_variable(self) -> str:
        self._count += 1
        return f"_v{self._count}"

    def add_constant(self, obj: object) -> str:
        if id(obj) not in self._constant_names:
            name = self._constant_names[id(obj)] = f"_c{len(self._constants)}"
            self._constants[name] = obj
        return self._constant_names[id(obj)]

    def format_call(self, function: Callable[..., Any], *arguments: str) -> str:
        """Return an expression that calls `function` with no signal check after it, so that a
        sequence of such calls is never interrupted."""
        caller, callee = self.add_constant(CALL_WITHOUT_SIGNAL_CHECK), self.add_constant(function)
        return f"{caller}[{callee}, {', '.join(arguments)}]"

    @staticmethod
    def format_tuple(items: list[str]) -> str:
        return f"({''.join(f'{item}, ' for item in items)})"

    def emit_assignment(self, expression: str) -> str:
        name = self.new_variable()
        self.emit_statement(f"{name} = {expression}")
        return name

    def emit_statement(self, statement: str) -> None:
        self._lines.append(statement)

    def prepend_statements(self, *statements: str) -> None:
        self._lines[:0] = statements

    def build_function(self, name: str) -> Callable[..., Any]:
        body = "".join(f"\n {line}" for line in self._lines)
        source = f"def replacement({', '.join(self._parameters)}):{body}"
        exec(compile(source, f"{__file__}:<generated>", "exec"), self._constants)
        function: Callable[..., Any] = self._constants.pop("replacement")
        function.__code__ = function.__code__.replace(co_name=name)
        return function
