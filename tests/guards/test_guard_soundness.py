"""Each test changes one value that a cached translation depends on, and compares with eager."""

import abc
import collections
import enum
import itertools
import math
import types

import numpy as np
import paddle
import pytest
from differential import (
    assert_matches_eager,
    compare_full_graph_with_eager,
    compare_with_eager,
    make_tensor,
)

import sot

EQUAL_VALUES = [
    *(1, 1.0, True, 1 + 0j, 0, 0.0, -0.0, False, math.nan, "1", b"1", None),
    *(np.float32(0.0), np.float32(-0.0), np.int64(1), range(0), range(3, 3), (1,), (1.0,), [1]),
    *(frozenset([1]), frozenset([1.0]), {1: 0}, {True: 0}, {0.0: 0}, {-0.0: 0}, {1}, {1.0}),
]


@compare_full_graph_with_eager
def test_guards_distinguish_equal_values_of_different_types(jit):
    f = jit(lambda x, box: (x + 1, repr(box[0]), type(box[0])))
    for value in EQUAL_VALUES * 2:
        yield f(make_tensor(), [value])


@compare_full_graph_with_eager
def test_guards_distinguish_signed_zeros(jit):
    f = jit(lambda x, k: (1 / (x * k), math.copysign(1, k)))
    for k in (0.0, -0.0, 2.0, 3.0, 0.0, -0.0, math.inf):
        yield f(make_tensor(), k)


class Slotted:
    __slots__ = ("value",)


def make_cell_owner():
    value = 0

    def read():
        return value

    def write(new):
        nonlocal value
        value = new

    return read, write


def set_value(owner):
    owner.value = 5


ALIASES = {
    "list": (lambda: [0], lambda a: a.append(1), len),
    "dict": (dict, lambda a: a.update(k=1), lambda b: "k" in b),
    "set": (set, lambda a: a.add(1), lambda b: 1 in b),
    "deque": (collections.deque, lambda a: a.append(1), bool),
    "attribute": (types.SimpleNamespace, set_value, lambda b: hasattr(b, "value")),
    "its dict": (types.SimpleNamespace, set_value, lambda b: len(vars(b))),
    "slot": (Slotted, set_value, lambda b: hasattr(b, "value")),
    "class": (lambda: type("C", (), {}), set_value, lambda b: hasattr(b(), "value")),
    "cell": (make_cell_owner, lambda a: a[1](5), lambda b: b[0]()),
    "nested": (lambda: {"k": [[]]}, lambda a: a["k"][0].append(1), lambda b: len(b["k"][-1])),
    "tensor": (make_tensor, lambda a: a.scale_(2.0), lambda b: b + 1),
    "shape": (make_tensor, lambda a: a.unsqueeze_(0), lambda b: b.ndim),
    "flag": (make_tensor, lambda a: setattr(a, "stop_gradient", False), lambda b: b.stop_gradient),
}


@pytest.mark.parametrize("kind", ALIASES)
@pytest.mark.parametrize("aliased_first", [False, True])
def test_guards_detect_aliasing_between_sources(kind, aliased_first):
    factory, write, read = ALIASES[kind]

    def scenario(jit):
        f = jit(lambda x, a, box: (read(box[0]), write(a), read(box[0]), x + 1)[::2])
        for aliased in (aliased_first, not aliased_first) * 2:
            a = factory()
            yield f(make_tensor(), a, [a if aliased else factory()])

    assert_matches_eager(scenario, full_graph=kind != "shape")


@compare_full_graph_with_eager
def test_guards_detect_aliasing_of_identity_keys(jit):
    class Key:
        pass

    f = jit(lambda x, a, b: x * len({a: 1, b: 2}) * len({id(a), id(b)}) + ([a] == [b]))
    for factory in (Key, Key):
        a, b = factory(), factory()
        yield f(make_tensor(), a, b), f(make_tensor(), a, a)


@compare_with_eager
def test_id_stored_by_earlier_call_matches_eager(jit):
    seen, cache = set(), {}

    @jit
    def f(x):
        is_new = id(x) not in seen
        seen.add(id(x))
        return x * is_new

    @jit
    def g(x):
        if (id(x), 0) not in cache:
            cache[id(x), 0] = x * len(cache)
        return cache[id(x), 0]

    h = jit(lambda x, address: x * (id(x) in {address: 0}))
    a, b = make_tensor(), make_tensor()
    for x in (a, a, b, a, b):
        yield f(x), g(x), h(x, id(a))


@compare_full_graph_with_eager
def test_guards_detect_changes_to_class_bases_and_descriptors(jit):
    class First:
        gain = 2

    class Second:
        gain = 3

    class Child(First):
        def up(self):
            return super().gain

    class Other(Child):
        gain = 9

    f = jit(lambda x, o: (x * o.gain, o.up(), isinstance(o, First), getattr(o, "extra", 0)))
    o = Child()
    changes = [
        lambda: None,
        lambda: setattr(First, "gain", 4),
        lambda: setattr(Child, "__bases__", (Second,)),
        lambda: vars(o).update(gain=5),
        lambda: setattr(Child, "gain", property(lambda self: 6)),
        lambda: setattr(Second, "__getattr__", lambda self, name: 7),
        lambda: setattr(o, "__dict__", {"extra": 8}),
        lambda: setattr(o, "__class__", Other),
        lambda: setattr(Other, "__name__", "Renamed"),
        lambda: setattr(Child, "__getattribute__", lambda s, n: (lambda: 1) if n == "up" else 1),
    ]
    for change in changes:
        change()
        yield f(make_tensor(), o)


@compare_full_graph_with_eager
def test_guards_detect_abc_registration(jit):
    class Kind(abc.ABC):
        pass

    class Placeholder:
        pass

    f = jit(lambda x, o: x + isinstance(o, Kind))
    yield f(make_tensor(), Placeholder())
    Kind.register(Placeholder)
    yield f(make_tensor(), Placeholder())


@compare_full_graph_with_eager
def test_guards_detect_added_special_methods(jit):
    class Placeholder:
        pass

    f = jit(lambda x, o: (x + bool(o), o == 3))
    yield f(make_tensor(), Placeholder())
    for name, result in (("__len__", 0), ("__bool__", True), ("__eq__", "yes")):
        setattr(Placeholder, name, lambda *_, result=result: result)
        yield f(make_tensor(), Placeholder())


@compare_full_graph_with_eager
def test_guards_detect_replaced_code_defaults_closures_and_globals(jit):
    gain = 2

    def helper(x, a=1, b=2, *, c=3):
        return x * gain + a * 10 + b * 100 + c + abs(-1)

    f = jit(lambda x, function: function(x))
    other_function = types.FunctionType(
        helper.__code__, {"abs": lambda _: 9}, "h", (0, 0), helper.__closure__
    )
    other_function.__kwdefaults__ = {"c": 0}
    changes = [
        lambda: None,
        lambda: setattr(helper, "__defaults__", (7, 8, 9)),
        lambda: helper.__kwdefaults__.update(c=4),
        lambda: setattr(helper.__closure__[0], "cell_contents", 5),
        lambda: setattr(helper, "__code__", (lambda x, a, *, c: x - gain * a).__code__),
    ]
    for change in changes:
        change()
        yield f(make_tensor(), helper), f(make_tensor(), other_function)


@compare_full_graph_with_eager
def test_guards_detect_added_removed_and_reordered_layer_hooks(jit):
    net = jit(paddle.nn.Sequential(paddle.nn.Identity(), paddle.nn.ReLU()))
    yield net(make_tensor())
    first = net[0].register_forward_pre_hook(lambda _, args: (args[0] + 3,))
    net[0].register_forward_pre_hook(lambda _, args: (args[0] * 2,))
    yield net(make_tensor())
    net[0]._forward_pre_hooks.move_to_end(first._hook_id)
    yield net(make_tensor())
    first.remove()
    yield net(make_tensor())


@compare_full_graph_with_eager
def test_guards_detect_dict_and_set_iteration_order(jit):
    f = jit(lambda x, items: (x + 1, list(items)))
    for cls in (dict.fromkeys, collections.OrderedDict.fromkeys, set, frozenset):
        for keys in itertools.permutations((0, 8, 16)):
            yield f(make_tensor(), cls(keys))


@compare_full_graph_with_eager
def test_guards_detect_new_object_at_reused_address(jit):
    f = jit(lambda x, cls, module, mode: x * cls.gain + module.bias + mode.value)
    for n in range(6):
        module = types.ModuleType("m")
        module.bias = n
        yield f(make_tensor(), type("C", (), {"gain": n}), module, enum.Enum("E", {"A": n}).A)


@compare_full_graph_with_eager
def test_guards_detect_strides_that_make_reshape_a_view(jit):
    @jit
    def f(x):
        flat = x.reshape([-1])
        flat[0] = 9.0
        return flat, x.is_contiguous(), x.strides

    for transposed in (False, True) * 3:
        x = paddle.arange(4.0).reshape([2, 2])
        x = x.t() if transposed else x
        yield f(x), x


@compare_full_graph_with_eager
def test_guards_detect_stop_gradient_and_grad_mode(jit):
    f = jit(lambda x: x * 2)
    for stopped, enabled in [*itertools.product((True, False), repeat=2)] * 5:
        x = make_tensor()
        x.stop_gradient = stopped
        with paddle.set_grad_enabled(enabled):
            y = f(x)
        if not y.stop_gradient:
            y.sum().backward()
        yield y, x.grad


@compare_full_graph_with_eager
def test_guards_detect_default_dtype(jit):
    f = jit(lambda x: (paddle.ones([1]), x / 2, x * 0.5))
    try:
        for dtype in ("float32", "float64") * 2:
            paddle.set_default_dtype(dtype)
            yield [(str(output.dtype), output) for output in f(paddle.arange(2))]
    finally:
        paddle.set_default_dtype("float32")


@pytest.mark.filterwarnings("ignore::UserWarning")
@compare_with_eager
def test_guards_detect_auto_cast_state(jit):
    f = jit(lambda x: paddle.matmul(x, x))
    x = paddle.eye(2)
    tracer = paddle.base.framework._dygraph_tracer()
    for enabled in (False, True, False, True):
        with paddle.amp.auto_cast(enabled, dtype="bfloat16"):
            yield str(f(x).dtype), str(tracer._amp_level)


@compare_full_graph_with_eager
def test_place_queries_are_captured_after_set_device(jit):
    f = jit(lambda x: (x + 1, x.place.is_cpu_place(), paddle.zeros([1]).place.is_cpu_place()))
    for _ in range(2):
        paddle.set_device("cpu")
        yield f(make_tensor())


@compare_with_eager
def test_guards_detect_sparse_tensors(jit):
    f = jit(lambda x: x * 2 if x.is_dense() else x.to_dense())
    dense = paddle.eye(2)
    for x in (dense, dense.to_sparse_coo(2), dense):
        yield f(x)


@compare_with_eager
def test_guards_detect_patched_tensor_method(jit):
    f = jit(lambda x: x.tanh() * 0 + x.abs())
    yield f(make_tensor())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paddle.Tensor, "abs", lambda self: self * 5)
        yield f(make_tensor())
    x = make_tensor()
    x.abs = lambda: 7.0
    yield f(x), f(make_tensor())


def test_unread_values_are_not_guarded():
    f = sot.symbolic_translate(lambda x, log, options: log.append(x * options["gain"]))
    for n in range(5):
        f(make_tensor(), [None] * n, {"gain": 2, n: object()})
    assert sot.stats().translations == 1


@compare_with_eager
def test_guards_distinguish_classes_with_metaclass_equality(jit):
    class AlwaysEqualMeta(type):
        def __eq__(cls, other):
            return True

    f = jit(lambda x, cls, instance: x * cls.gain + instance.gain)
    for gain in range(3):
        cls = AlwaysEqualMeta("C", (), {"gain": gain})
        yield f(make_tensor(), cls, cls())


@compare_full_graph_with_eager
def test_split_of_symbolic_string_returns_distinct_lists(jit):
    @jit
    def f(x, text):
        first, second = text.split(), text.split()
        first.append("more")
        return x + len(second), first, second

    for text in ("a b", "c", "d e", "f g"):
        yield f(make_tensor(), text)


@compare_full_graph_with_eager
def test_operator_never_runs_on_scalar_value_from_other_branch(jit):
    power = jit(lambda x, n: x**n if n >= 0 else x)
    filled = jit(lambda x, n: paddle.ones([n, 4]) if n < 100 else x)
    yield [power(paddle.arange(3), n) for n in (-1, 2, 3, 4)]
    yield [filled(make_tensor(), n) for n in (10**10, 2, 3, 4)]


@compare_with_eager
def test_guards_detect_shared_autograd_meta(jit):
    @jit
    def function(first, second):
        first.stop_gradient = False
        return second * 2, second.stop_gradient

    for shares_autograd_meta in (False, True, False):
        first = make_tensor()
        yield function(first, first[...] if shares_autograd_meta else make_tensor())
