"""Classes that are defined inside compiled code."""

import abc
import collections
import dataclasses
import enum
import gc
import typing

import paddle
import pytest
from differential import (
    assert_matches_eager,
    compare_full_graph_with_eager,
    compare_with_eager,
    make_tensor,
)

import sot


def describe_class(cls):
    entries = [(name, type(value).__name__) for name, value in vars(cls).items()]
    return cls.__qualname__, cls.__module__, cls.__doc__, cls.__mro__, entries


@compare_full_graph_with_eager
def test_local_class_methods_properties_and_attributes_match_eager(jit):
    @jit
    def f(x, gain):
        class Scaler:
            """Scales."""

            instance_count = 0
            bias: float = gain + 1
            doubled = bias * 2

            def __init__(self, value):
                self.value = value
                type(self).instance_count += 1

            @property
            def value(self):
                return self._value * gain

            @value.setter
            def value(self, new):
                self._value = new + self.bias

            @classmethod
            def of(cls, value):
                return cls(cls.negate(value))

            @staticmethod
            def negate(value):
                return -value

            def __add__(self, other):
                return self.value + other.value

        total = Scaler(x) + Scaler.of(x * 3)
        return total, Scaler.instance_count, Scaler.doubled, Scaler.__name__, Scaler.__annotations__

    for gain in (2.0, 2.0, 3.0, 4.0):
        yield f(make_tensor(), gain)


@compare_full_graph_with_eager
def test_local_class_inherits_from_local_and_preexisting_bases(jit):
    class Preexisting:
        gain = 2.0

        def apply(self, x):
            return x * self.gain

    @jit
    def f(x):
        class Left(Preexisting):
            def apply(self, x):
                return super().apply(x) + 1

        class Right(Preexisting):
            def apply(self, x):
                return super().apply(x) - __class__.gain

        class Both(Left, Right):
            pass

        both = Both()
        kinds = {Left: "left", Both: "both"}
        relations = isinstance(both, Preexisting), issubclass(Left, Right), isinstance(x, Left)
        return both.apply(x), relations, kinds[type(both)]

    yield f(make_tensor())
    Preexisting.gain = 5.0
    yield f(make_tensor())
    Preexisting.apply = lambda self, x: -x
    yield f(make_tensor())


@compare_full_graph_with_eager
def test_escaping_class_is_recreated_on_each_call(jit):
    class Named:
        def __set_name__(self, owner, name):
            self.where = owner.__name__, name

    @jit
    def f(x):
        class Base:
            __slots__ = ["held"]

            def __new__(cls, *_):
                return super().__new__(cls)

            def __eq__(self, other):
                return "compared"

        class Box(Base):
            scale = x * 2
            named = Named()
            dropped = 1

            def __init__(self, held):
                self.held, self.free = held, [held]

            @property
            def total(self):
                """The sum."""
                return self.held + self.scale

            @classmethod
            def make(cls, value):
                return cls(value), super().__class__

        del Box.dropped
        Box.added = Box
        return Box(x + 1)

    boxes = [f(make_tensor(float(n))) for n in range(3)]
    yield len({type(box) for box in boxes})
    for box in boxes:
        cls = type(box)
        yield describe_class(cls), describe_class(cls.__base__), box.total, box.free[0] is box.held
        yield cls.make(make_tensor()), cls.named.where, cls.added is cls, box == 1, cls.__hash__
        yield cls.total.__doc__, vars(vars(cls)["make"])
        with pytest.raises(AttributeError) as caught:
            box.total = 1
        yield caught.value.args


@compare_full_graph_with_eager
def test_local_exception_dict_and_context_manager_classes_match_eager(jit):
    @jit
    def f(x, log):
        class Stop(ValueError):
            pass

        class Row(dict):
            def __missing__(self, key):
                raise Stop(key)

        class Scope:
            def __enter__(self):
                log.append("in")

            def __exit__(self, kind, error, _):
                log.append(error.args)
                return kind is Stop

        Pair = type("Pair", (), {"__match_args__": ("left",), "left": x * 2})
        with Scope():
            Row()["absent"]
        match Pair():
            case [_]:
                return None
            case Pair(left):
                return left, Row(a=x), Pair

    for _ in range(3):
        log = []
        left, row, pair = f(make_tensor(), log)
        yield left, row, describe_class(pair), log


@compare_with_eager
def test_invalid_class_statement_raises_as_in_eager(jit):
    class Preexisting:
        pass

    @jit
    def f(x, bases, slots):
        y = x + 1

        class Local(*bases):
            __slots__ = slots
            taken = 1 / len(slots)

        return y, Local.taken

    for bases, slots in [((bool,), "a"), ((), ("taken",)), ((object, Preexisting), "a"), ((), ())]:
        with pytest.raises(Exception) as caught:
            f(make_tensor(), bases, slots)
        yield caught.value


@compare_with_eager
def test_init_subclass_runs_once_per_call(jit):
    class Registered:
        names = []

        def __init_subclass__(cls):
            Registered.names.append(cls.__name__)

    @jit
    def f(x):
        class Plugin(Registered):
            pass

        return x + len(Registered.names)

    for _ in range(3):
        yield f(make_tensor()), Registered.names


def test_translation_leaves_no_extra_subclass():
    class Base:
        pass

    @sot.symbolic_translate
    def f(x):
        class Child(Base):
            gain = 2

        return x * Child.gain, Child

    gc.disable()
    try:
        child = f(make_tensor())[1]
        assert Base.__subclasses__() == [child]
    finally:
        gc.enable()


def define_class_live_at_break(x):
    class Holder:
        def twice(self, value):
            return value * 2

    holder = Holder()
    return holder.twice(x) if x.sum() > 0 else holder.twice(-x)


def define_class_with_metaclass(x):
    class Holder(abc.ABC):
        def twice(self, value):
            return value * 2

    return Holder().twice(x)


def define_generic_class(x):
    class Holder(typing.Generic[typing.AnyStr]):
        gain = 2

    return x * Holder().gain


def define_dataclass(x):
    @dataclasses.dataclass
    class Holder:
        value: paddle.Tensor
        gain: float = 2.0

    holder = Holder(x + 1)
    return holder.value * holder.gain


def define_named_tuple(x):
    pair = collections.namedtuple("Pair", "left right")(x, x + 1)
    return pair.left * pair.right


def define_enum(x):
    class Mode(enum.Enum):
        TWICE = 2

    return x * Mode.TWICE.value


def define_layer(x):
    class Twice(paddle.nn.Layer):
        def forward(self, x):
            return x * 2

    return Twice()(x)


@pytest.mark.parametrize(
    "function",
    [
        *(define_class_live_at_break, define_class_with_metaclass, define_generic_class),
        *(define_dataclass, define_named_tuple, define_enum, define_layer),
    ],
)
def test_class_redefined_on_each_call_has_bounded_recompilations(function):
    def scenario(jit):
        compiled = jit(function)
        for _ in range(12):
            yield compiled(make_tensor())
        translations_after_warmup = sot.stats().translations
        for _ in range(20):
            yield compiled(make_tensor())
        yield sot.stats().translations - translations_after_warmup

    assert assert_matches_eager(scenario).translations < 40
