"""Guard evaluation: a straight-line program that loads values into registers and checks them."""

import enum
from collections.abc import Sequence
from typing import Any

ABSENT: object  # an unbound local, a NULL on the stack, an empty cell, a missing key or attribute

class Step(enum.IntEnum):
    # Loads fill the next free register from register `r` (-1 where none is read). A load that
    # raises an Exception, or meets a type that it cannot read, fails the program.
    SLOT = ...  # operand: index
    GLOBALS = ...
    BUILTINS = ...
    CONSTANT = ...  # the operand itself
    TYPE_OF = ...
    TYPE_ATTRIBUTE = ...  # operand: name; the raw entry along the class's MRO, or ABSENT
    INSTANCE_DICT = ...  # the object's own dict, without running Python
    DICT_ITEM = ...  # operand: key; as dict.get(r, key, ABSENT), on subclasses too
    ITEM = ...  # operand: index into a list or tuple, or a subclass's storage
    CELL_CONTENTS = ...  # or ABSENT
    ATTRIBUTE = ...  # operand: name; getattr(r, name, ABSENT)
    CALL = ...  # operand: (function, *more); function(r, *more), or function(*more) if r is -1
    APPLY = ...  # operand: (function, *registers); function(*those registers)
    # Checks.
    TYPE_IS = ...  # operand: a class, held weakly
    IS = ...  # operand: an object, held weakly if it can be
    IS_NOT = ...  # operand: a singleton such as None or ABSENT
    CODE_IS = ...  # r is a Python function whose code is the operand, held weakly
    EQUALS = ...  # same type and value; floats by their bits; tuples and slices item by item
    LENGTH = ...  # operand: the size of a list, tuple, dict, set or deque, or a subclass's
    KEYS = ...  # operand: tuple of a dict's keys as by EQUALS, in order (an OrderedDict's own)
    SAME = ...  # operand: another register that holds the same object
    DISTINCT = ...  # operand: (registers, more); each of the first is no other of either group
    PREDICATE = ...  # operand: a `Predicate`

class Predicate:
    """A check in C. Cython subclasses override `cdef int holds(self, object value) except -1`,
    and define `==` so that entries can share the check. Python subclasses define `test`."""

    def __call__(self, value: object) -> bool: ...
    def describe(self, value: object) -> str:
        """Return a description of `value`, which failed, in the format of this object's `repr`."""

class GuardProgram:
    def __init__(self, steps: Sequence[tuple[Step, int, Any]]) -> None: ...
    @property
    def expired(self) -> bool:
        """Return whether a weakly referenced operand was freed, so the program can never pass."""

    def run(
        self, slots: tuple[object, ...], globals: dict[str, Any], builtins: dict[str, Any]
    ) -> tuple[int | None, list[object]]:
        """Run the program for diagnostics. Return the failed step's index, if any, and the
        registers."""
