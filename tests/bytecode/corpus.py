"""Functions of one `Log` argument that together cover most of Python's syntax."""

# ruff: noqa: F821

import sys
from dataclasses import dataclass

CORPUS = []


class Log:
    """Records side effects. The call numbered `failing_call` raises `KeyError`."""

    def __init__(self, failing_call=None):
        self.events, self.calls, self.failing_call = [], 0, failing_call

    def __call__(self, value=None, *rest, **keywords):
        self.events.append(repr((value, rest, keywords)))
        self.calls += 1
        if self.calls == self.failing_call:
            raise KeyError(self.calls)
        return value

    def __repr__(self):
        return "log"

    def method(self, *args, **keywords):
        return self(*args, **keywords)


@dataclass
class Context:
    log: Log
    suppress: bool = False

    def __enter__(self):
        return self.log("enter")

    def __exit__(self, kind, error, traceback):
        self.log("exit", kind, type(error), traceback is None)
        return self.suppress


class Operand:
    """Returns the name of each operator applied to it."""


for _name in "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor".split():
    for _method in (f"__{_name}__", f"__i{_name}__"):
        setattr(Operand, _method, lambda self, other, name=_method: (name, other))


def register_case(function):
    CORPUS.append(function)
    return function


def register_generated_case(name, lines):
    scope = {}
    exec(f"def {name}(log):\n    " + "\n    ".join(lines), globals(), scope)
    register_case(scope[name])


_OPERATORS = "+ - * @ / // % ** << >> & | ^".split()
register_generated_case(
    "binary_operators",
    [f"x = Operand(); log(x {symbol} 1); x {symbol}= 2; log(x)" for symbol in _OPERATORS],
)
register_generated_case(
    "many_locals_and_constants",
    [f"v{n} = {1000 + n}" for n in range(270)]
    + ["with Context(log):", "    log.method(v269, key=v260)"]
    + ["return (lambda: v268)(), v1"],
)
register_generated_case(
    "long_jumps",
    ["for i in range(3):", "    try:", "        if log(i) == 7:"]
    + ["            log(i.real)"] * 150
    + ["        log(1 / i)", "    except ZeroDivisionError:", "        for j in 1, 2:"]
    + ["            i = i.real + j"] * 150
    + ["\n" * 300 + "    log(i)"],
)


@register_case
def run_other_operators(log):
    a, b = log(3), log(5)
    log(-a, +a, ~a, not a, a < b, a <= b, a == b, a != b, a > b, a >= b, a is b, a is not b)
    log(a in [b, a], a not in [b, a], 1 < a < b, b < a < 9, a and b, a or b, 0 * a and b)
    return f"{a}{'é'!a} {b!r:>{a}} {a:03d} {log!s}"


@register_case
def run_containers(log):
    a, b = log(1), log(2)
    items = [a, *range(4), b]
    items[0], items[1:3] = items[-1], items[::2]
    items[1] += 5
    items[:1] += [7]
    del items[2], items[4:]
    first, *middle, last = items
    a, b, first = b, first, a
    log.field = 1
    log.field += a
    log(log.field, (*middle, last), {a, *middle}, {a: b, **{"x": a, "y": b}}, first)
    del log.field
    c, d = items


@register_case
def run_calls(log):
    args, keywords = (1, 2), {"k": 3}
    log(*args)
    log(0, *args, z=1, **keywords)
    log.method(*args, **keywords)
    bound = log.method
    bound(log(1), key=log.method(2, other=log(3)))
    log(
        "text".upper()
        .center(8, "-")
        .split(
            sep="E",
        )
    )
    log(k=1, **keywords)


@register_case
def run_loops(log):
    total = 0
    for i in range(4):
        if i == 1:
            continue
        for j in range(i):
            if log(j) is None or j > 1:
                break
            total += j
        else:
            log("else")
            if i == 2:
                continue
        while total is not None and total < i:
            total += log(1)
    for i in "ab":
        for j in "cd":
            pass
        else:
            break
    while True:
        for i in "xy":
            return total, log(i)


@register_case
def run_with_in_try_in_for(log):
    for i in range(3):
        try:
            with Context(log) as entered, Context(log, suppress=i == 1):
                log(entered, log(i))
                if i == 0:
                    continue
            log("after")
        except KeyError as error:
            log("caught", error)
        finally:
            log("finally")
    with Context(log):
        for i in "a":
            return log(i)


@register_case
def run_nested_handlers(log):
    try:
        try:
            log(1)
            raise ValueError(2)
        except (TypeError, ValueError):
            try:
                with Context(log, suppress=True):
                    log(sys.exc_info()[1])
                raise IndexError from None
            except IndexError:
                log([log(x) for x in "ab"] and sys.exc_info()[1])
            log(sys.exc_info()[1])
            raise
        else:
            log("unreached")
    except ValueError as error:
        for i in range(2):
            log(i, error)
    except KeyError:
        return log("key")
    finally:
        log("finally")
    log(sys.exc_info()[1])
    assert log(0), "message"


@register_case
def run_leaving_handlers(log):
    for i in range(4):
        try:
            log(1 / i)
            [][i - 1 if i < 3 else slice(0)]
        except ZeroDivisionError:
            continue
        except IndexError:
            if i == 2:
                break
    try:
        raise OSError
    except OSError as error:
        with Context(log):
            for i in "ab":
                return log(i), repr(error)


@register_case
def run_closures(log):
    count = 0

    def increment(step: int = 1, *, scale=2) -> int:
        nonlocal count
        count += step * scale
        return log(count)

    log(increment(), increment(3), count, increment.__qualname__, increment.__annotations__)
    log(sorted(locals()), locals()["count"], locals()["log"])
    del count
    return count


@register_case
def run_comprehensions(log):
    x = "outer"
    log([log(x) for x in range(3) if x != 1], x)
    log({k: [k * v for v in range(2)] for k in "ab"}, {y for y in (1, 1)})
    log([f() for f in [lambda: z for z in range(2)]], [last := n for n in range(2)], last)
    log(any(n > 1 for n in range(3)), all(n for n in range(3)), tuple(n for n in "ab"))
    try:
        [1 / x for x in (1, 0)]
    except ZeroDivisionError:
        pass
    return x, sorted(locals())


@register_case
def run_unbound_locals(log, *rest, option=None, **keywords):
    if log(False):
        never = 1
    deleted = 2
    del deleted
    log(sorted(locals().items()))
    try:
        log(deleted)
    except UnboundLocalError:
        log("unbound")
    return never


@register_case
def run_patterns(log):
    for subject in ([1, 2, 3], (4,), {"k": 5}, {"j": 6}, Context(log), "text", None):
        match subject:
            case [first, *_, last]:
                log(first, last)
            case [only] if only > 3:
                log(only)
            case {"k": value}:
                log(value)
            case Context(inner, suppress=False):
                log(inner)
            case "text" | 7:
                log("literal")
            case _:
                log("other")


@register_case
def run_globals_and_imports(log):
    global temporary
    import os.path as path
    from math import floor, pi

    temporary = floor(pi)
    value = temporary
    del temporary
    log(path.basename("a/b"), value)
    return temporary


@register_case
def run_classes(log):
    size = 2

    class Local(Base):
        width: int = size
        area = width * len("abc")

        def describe(self, prefix):
            return super().describe(prefix), size

    return log(Local.area), Local.__annotations__, Local().describe("x")


class Base:
    label = "base"

    def describe(self, prefix):
        return prefix + self.label


class Derived(Base, Log):
    @register_case
    def run_zero_argument_super(self):
        return self(super().describe("a"), super().label, super(Derived, self).describe(prefix="b"))

    @register_case
    def run_super_with_self_in_a_cell(self):
        return (lambda: self(1))(), super().describe("a"), sorted(locals())


def run_with_log(run, failing_call=None):
    """Call `run(log)`, and return the logged events, the result and the exception."""
    log = Derived(failing_call)
    try:
        return log.events, run(log), None
    except Exception as error:
        return log.events, None, error


def get_failure_points(function):
    """Return None, for no failure, and then the index of each log call that `function` makes."""
    return [None, *range(1, len(run_with_log(function)[0]) + 1)]
