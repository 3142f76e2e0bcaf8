"""The observable behaviour of a call, as comparable Python constants."""

import collections
import contextlib
import io
import re
import traceback
import types

_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, slice)
_NAMED = (type, types.BuiltinFunctionType, types.ModuleType)
_TENSOR_NUMBER = re.compile(r"(?<=generated_tensor_)\d+")  # a unique counter in error messages
_COLLECTIONS = (list, tuple, collections.deque)


def describe_object(obj, seen=None):
    """Return the types, contents and aliasing of all objects that are reachable from `obj`."""
    seen = {} if seen is None else seen
    if type(obj) in _SCALARS:
        return _TENSOR_NUMBER.sub("", repr(obj))
    if isinstance(obj, _NAMED):
        return obj.__name__
    if not isinstance(obj, (tuple, frozenset, types.MethodType)):
        if id(obj) in seen:
            return f"object {seen[id(obj)][0]}"
        seen[id(obj)] = (len(seen), obj)
    if hasattr(type(obj), "tolist"):
        return type(obj).__name__, repr(obj.tolist()), getattr(obj, "stop_gradient", None)
    return type(obj).__name__, [describe_object(part, seen) for part in _iterate_children(obj)]


def _iterate_children(obj):
    if isinstance(obj, _COLLECTIONS):
        yield from obj
    elif isinstance(obj, dict):
        yield from obj.items()
    elif isinstance(obj, (set, frozenset)):
        yield from sorted(obj, key=repr)
    elif isinstance(obj, BaseException):
        yield from (obj.args, obj.__cause__, obj.__context__, obj.__suppress_context__)
    elif isinstance(obj, types.FunctionType):
        yield from (obj.__qualname__, obj.__defaults__, obj.__kwdefaults__, obj.__closure__)
    elif isinstance(obj, types.MethodType):
        yield from (obj.__func__, obj.__self__)
    elif isinstance(obj, types.CellType):
        with contextlib.suppress(ValueError):
            yield obj.cell_contents
    for name in getattr(type(obj), "__slots__", ()):
        yield getattr(obj, name, "unset")
    yield from getattr(obj, "__dict__", {}).items()


def observe_call(function, args, file, state=lambda: None):
    """Return the observable behaviour of `function(*args)`, with its traceback lines in `file`."""
    printed, lines = io.StringIO(), []
    with contextlib.redirect_stdout(printed):
        try:
            outcome = function(*args)
        except Exception as error:
            outcome = error
            lines = [
                (frame.f_code.co_name, line)
                for frame, line in traceback.walk_tb(error.__traceback__)
                if frame.f_code.co_filename == file
            ]
            traceback.clear_frames(error.__traceback__)
    seen = {}
    return {
        "arguments": describe_object(args, seen),
        "state": describe_object(state(), seen),
        "outcome": describe_object(outcome, seen),
        "traceback": lines,
        "printed": printed.getvalue(),
    }
