"""Distinguishes Paddle's optimizers, clips and regularizers from patched or derived ones."""

from __future__ import annotations

import operator
import types
from typing import Any

from sot.backend.paddle_api.internals import ROOT
from sot.backend.paddle_api.patches import OPTIMIZER_STEPS


class UnpatchedClassCheck:
    """Holds a class of Paddle's, and the methods that it had when the check was created."""

    def __init__(self, cls: type, method_names: str) -> None:
        self._cls, self._names = cls, frozenset(method_names.split())
        self._get_methods = operator.attrgetter(*self._names, "__getattribute__")
        methods = self._get_methods(cls)
        self._methods = methods if all(map(_is_defined_by_paddle, methods[:-1])) else None

    def matches(self, instance: object) -> bool:
        """Return whether `instance` has exactly this class, and none of its methods is replaced."""
        return (
            type(instance) is self._cls
            and self._get_methods(self._cls) == self._methods
            and vars(instance).keys().isdisjoint(self._names)
        )


def _is_defined_by_paddle(function: Any) -> bool:
    if type(function) is not types.FunctionType:
        return False
    inner = getattr(function, "__wrapped__", None)
    is_known = (
        function.__code__.co_filename.startswith(ROOT) or function in OPTIMIZER_STEPS.values()
    )
    return is_known and (inner is None or _is_defined_by_paddle(inner))
