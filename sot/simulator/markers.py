"""The marks that users put on functions, keyed by code because the frame hook sees only that."""

from __future__ import annotations

from weakref import WeakKeyDictionary, WeakSet

from sot.bytecode.program import DecodedCode
from sot.symbolic.sym_values import DynamicAxes

SKIPPED: WeakSet[DecodedCode] = WeakSet()
MUST_NOT_BREAK: WeakSet[DecodedCode] = WeakSet()
MUST_NOT_FALL_BACK: WeakSet[DecodedCode] = WeakSet()
DYNAMIC_DIMENSIONS: WeakKeyDictionary[DecodedCode, DynamicAxes] = WeakKeyDictionary()
