import abc
import collections
import gc
import sys
import threading
import types
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sot._core.guards import ABSENT, GuardProgram, Predicate, Step

LOAD_FIRST_SLOT = (Step.SLOT, -1, 0)


class Placeholder:
    pass


def run_steps(steps, *slots):
    return GuardProgram(steps).run(slots, {}, {})


def check_passes(step, operand, value):
    return run_steps([LOAD_FIRST_SLOT, (step, 0, operand)], value)[0] is None


def make_loader(step, operand=None):
    program = GuardProgram([LOAD_FIRST_SLOT, (step, 0, operand)])

    def load(value):
        failed, registers = program.run((value,), {}, {})
        return registers[1] if failed is None else "failed"

    return load


def test_root_steps_fill_registers_in_order():
    steps = [
        (Step.GLOBALS, -1, None),
        (Step.BUILTINS, -1, None),
        (Step.CONSTANT, -1, 7),
        LOAD_FIRST_SLOT,
    ]
    program = GuardProgram([*steps, (Step.TYPE_OF, 3, None), (Step.SLOT, -1, 1)])
    assert program.run(("a",), {"g": 1}, {"b": 2}) == (5, [{"g": 1}, {"b": 2}, 7, "a", str])


@pytest.mark.parametrize(
    "step",
    [
        (Step.TYPE_OF, 1, None),
        (Step.TYPE_OF, -1, None),
        (Step.SAME, 0, 1),
        (Step.APPLY, -1, (len, 1)),
        (Step.CALL, 0, ()),
        (Step.DISTINCT, -1, ((0,), (1,))),
        (Step.PREDICATE, 0, len),
        (Step.TYPE_IS, 0, len),
        (Step.ATTRIBUTE, 0, 1),
        (99, 0, None),
    ],
)
def test_malformed_step_is_rejected(step):
    with pytest.raises((TypeError, ValueError)):
        GuardProgram([LOAD_FIRST_SLOT, step])


def test_type_attribute_step_follows_mro_changes():
    base = type("Base", (), {"x": staticmethod(len)})
    derived = type("Derived", (base,), {})
    load = make_loader(Step.TYPE_ATTRIBUTE, "x")
    assert load(derived) is load(derived) is vars(base)["x"]
    base.x = 1
    assert load(derived) == 1
    derived.__bases__ = (type("Other", (), {}),)
    assert load(derived) is ABSENT
    assert load(derived()) == "failed"


def test_instance_dict_step_runs_no_python_code():
    class Hidden:
        __dict__ = property(lambda self: 1 / 0)

    hidden, load = Hidden(), make_loader(Step.INSTANCE_DICT)
    assert load(hidden) == {}
    hidden.x = 1
    assert load(hidden) == {"x": 1}
    assert load(types) is vars(types)
    assert load(1) == "failed"


def test_instance_dict_step_reads_current_thread_of_thread_local():
    local, load, observed = (
        type("Local", (threading.local,), {})(),
        make_loader(Step.INSTANCE_DICT),
        [],
    )
    local.x = 1
    thread = threading.Thread(target=lambda: observed.append(load(local)))
    thread.start()
    thread.join()
    assert (load(Placeholder()), load(local), observed) == ({}, {"x": 1}, [{}])


def test_attribute_store_is_visible_to_finalizer_of_old_value():
    class Value(int):
        def __del__(self):
            observed.append(int(load_attribute()))

    def load_attribute():
        return program.run((obj,), {}, {})[1][2]

    obj, observed = Placeholder(), []
    obj.__dict__ = {}  # a dict that shares no keys with the class
    program = GuardProgram(
        [LOAD_FIRST_SLOT, (Step.INSTANCE_DICT, 0, None), (Step.DICT_ITEM, 1, "x")]
    )
    for number in range(3000):  # enough for CPython to specialise the store
        obj.x = Value(number)
        assert load_attribute() == number
    obj.x = 3000
    assert observed == list(range(1, 3001))


MUTATIONS = [
    lambda d, v: d.__setitem__("k", v),
    lambda d, v: d.pop("k", None),
    lambda d, v: d.update({"k": v}),
    lambda d, v: d.setdefault("k", v),
    lambda d, v: d and d.popitem(),
    lambda d, v: d.clear(),
]


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from(MUTATIONS))))
def test_dict_item_step_follows_every_mutation(changes):
    dicts = [{}, collections.OrderedDict(), collections.defaultdict(list)]
    load = make_loader(Step.DICT_ITEM, "k")
    for index, change in changes:
        change(dicts[index], Placeholder())
        assert load(dicts[index]) is load(dicts[index]) is dicts[index].get("k", ABSENT)


def test_item_and_cell_contents_steps_load_values():
    assert [make_loader(Step.ITEM, i)([1, 2]) for i in (0, -1, 2, -3)] == [1, 2, "failed", "failed"]
    assert make_loader(Step.CELL_CONTENTS)(types.CellType(3)) == 3
    assert make_loader(Step.CELL_CONTENTS)(types.CellType()) is ABSENT


@pytest.mark.parametrize(
    "name", "__globals__ __defaults__ __kwdefaults__ __closure__ __func__ __self__ other".split()
)
def test_attribute_step_matches_getattr(name):
    def full(a=1, *, b=2):
        return name

    for value in (full, lambda: 0, types.MethodType(full, 1), len, Placeholder()):
        assert make_loader(Step.ATTRIBUTE, name)(value) is getattr(value, name, ABSENT)


@pytest.mark.parametrize("count", [0, 2, 20])
def test_call_and_apply_steps_pass_their_arguments(count):
    def pack_arguments(*args):
        return args

    extra_arguments = tuple(range(count))
    steps = [
        (Step.CALL, 0, (pack_arguments, *extra_arguments)),
        (Step.CALL, -1, (pack_arguments, *extra_arguments)),
    ]
    _, registers = run_steps(
        [LOAD_FIRST_SLOT, *steps, (Step.APPLY, -1, (pack_arguments, *[0] * count))], "x"
    )
    assert registers[1:] == [("x", *extra_arguments), extra_arguments, ("x",) * count]


def test_exception_fails_guard_but_keyboard_interrupt_propagates():
    def raise_error(error):
        raise error

    assert make_loader(Step.CALL, (raise_error,))(KeyError) == "failed"
    with pytest.raises(KeyboardInterrupt):
        make_loader(Step.CALL, (raise_error,))(KeyboardInterrupt)
    assert not check_passes(Step.PREDICATE, Predicate(), 1)


@pytest.mark.parametrize("step", [Step.IS, Step.TYPE_IS, Step.CODE_IS])
def test_identity_operands_are_weakly_referenced(step):
    value = eval("lambda: 0") if step is Step.CODE_IS else type("Passing", (), {})()
    operand = {Step.IS: lambda v: v, Step.TYPE_IS: type, Step.CODE_IS: lambda v: v.__code__}[step]
    program = GuardProgram([LOAD_FIRST_SLOT, (step, 0, operand(value))])
    assert program.run((value,), {}, {})[0] is None
    assert program.run((lambda: 0,), {}, {})[0] == 1
    assert not program.expired
    del value
    gc.collect()
    assert program.expired
    assert program.run((None,), {}, {})[0] == 1


def test_type_and_identity_checks_accept_class_with_metaclass():
    cls = abc.ABCMeta("Abstract", (), {})
    assert check_passes(Step.TYPE_IS, cls, cls()) and check_passes(Step.IS, cls, cls)


def test_predicate_can_be_subclassed_in_python():
    class Positive(Predicate):
        def test(self, value):
            return value > 0

    assert [check_passes(Step.PREDICATE, Positive(), x) for x in (1, 0, "a")] == [
        True,
        False,
        False,
    ]


def test_is_and_is_not_and_same_steps_compare_identity():
    items = [1]
    assert check_passes(Step.IS, items, items) and not check_passes(Step.IS, items, [1])
    assert check_passes(Step.IS, None, None)
    assert check_passes(Step.IS_NOT, None, 0) and not check_passes(Step.IS_NOT, ABSENT, ABSENT)
    same = [LOAD_FIRST_SLOT, (Step.SLOT, -1, 1), (Step.SAME, 0, 1)]
    assert (run_steps(same, items, items)[0], run_steps(same, items, [1])[0]) == (None, 2)


def test_reference_cycle_through_operand_is_collected():
    obj = Placeholder()
    obj.program = GuardProgram([(Step.CONSTANT, -1, obj)])
    reference = weakref.ref(obj)
    del obj
    gc.collect()
    assert reference() is None


VALUES = """1; 1.0; True; 0.0; -0.0; float('nan'); 1j; complex(-0.0, 1); 'a' * 50; b'a'; None;
2 ** 70; (1,); (1.0,); (1, (0.0,)); (1, (-0.0,)); slice(1, None); slice(True, None); range(0);
range(1, 1); frozenset([1]); frozenset([True])""".split(";")


def test_equals_step_distinguishes_types_and_signed_zeros():
    for a in VALUES:
        assert [
            b for b in VALUES if check_passes(Step.EQUALS, eval(a.strip()), eval(b.strip()))
        ] == [a]


def test_equals_step_compares_numpy_scalars_by_type_and_bits():
    np = pytest.importorskip("numpy")
    for cls in (np.float16, np.float32, np.float64, np.complex64):
        assert check_passes(Step.EQUALS, cls("nan"), cls("nan"))
        assert not check_passes(Step.EQUALS, cls(0.0), cls(-0.0))
    assert check_passes(Step.EQUALS, np.int32(3), np.int32(3))
    assert not check_passes(Step.EQUALS, np.int32(3), np.int64(3))
    assert check_passes(Step.EQUALS, np.datetime64(3, "s"), np.datetime64(3, "s"))


@pytest.mark.parametrize("cls", [list, tuple, set, frozenset, dict, collections.deque])
def test_length_step_ignores_overridden_len(cls):
    overriding = type("Lying", (cls,), {"__len__": lambda self: 3})({1: 1, 2: 2})
    assert check_passes(Step.LENGTH, 2, overriding) and not check_passes(Step.LENGTH, 3, overriding)


def test_keys_step_checks_order_and_types():
    assert check_passes(Step.KEYS, ("a", 1), {"a": 0, 1: 0})
    for other in ({1: 0, "a": 0}, {"a": 0, True: 0}, {"a": 0}, ["a", 1]):
        assert not check_passes(Step.KEYS, ("a", 1), other)
    ordered = collections.OrderedDict(a=0, b=0)
    ordered.move_to_end("a")
    assert check_passes(Step.KEYS, ("b", "a"), ordered) and not check_passes(
        Step.KEYS, ("a", "b"), ordered
    )


@given(st.lists(st.integers(0, 200), max_size=40), st.lists(st.integers(0, 200), max_size=40))
def test_distinct_step_detects_aliased_objects(unique, others):
    count = len(unique) + len(others)
    groups = (range(len(unique)), range(len(unique), count))
    steps = [*[(Step.SLOT, -1, i) for i in range(count)], (Step.DISTINCT, -1, groups)]
    expected = len(set(unique)) == len(unique) and set(unique).isdisjoint(others)
    assert (run_steps(steps, *unique, *others)[0] is None) == expected


def test_every_step_accepts_any_value_without_leaking():
    obj = Placeholder()
    values = [obj, Placeholder, int, None, ABSENT, "s", [obj], {"x": obj}, types.CellType(obj)]
    operands = {
        **dict.fromkeys([Step.SLOT, Step.ITEM, Step.LENGTH, Step.SAME], 0),
        **dict.fromkeys([Step.CALL, Step.KEYS], (len,)),
        Step.APPLY: (len, 0),
        Step.TYPE_IS: Placeholder,
        Step.CODE_IS: run_steps.__code__,
        Step.DISTINCT: ((0,), ()),
        Step.PREDICATE: Predicate(),
    }

    def run_all():
        for step in Step:
            for value in values:
                assert run_steps([LOAD_FIRST_SLOT, (step, 0, operands.get(step, "x"))], value)[
                    0
                ] in (None, 1)

    run_all()
    before = sys.getrefcount(obj), sys.getrefcount(ABSENT)
    run_all()
    assert (sys.getrefcount(obj), sys.getrefcount(ABSENT)) == before
