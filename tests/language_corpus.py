"""Programs that cover Python's features. Each `case_` function is captured with no graph break."""

import abc
import bisect
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import heapq
import inspect
import itertools
import math
import operator
import os
import re
import types
import typing
import weakref

# Descriptors and attributes.


class Doubling:
    def __set_name__(self, owner, name):
        self.name = f"_{name}"

    def __get__(self, instance, owner=None):
        return self if instance is None else getattr(instance, self.name) * 2

    def __set__(self, instance, value):
        setattr(instance, self.name, value)

    def __delete__(self, instance):
        delattr(instance, self.name)


class Shadowable:
    def __get__(self, instance, owner=None):
        return owner.__name__


class Box:
    doubled, label = Doubling(), Shadowable()

    def __init__(self, content):
        self.content = content

    @property
    def negated(self):
        return -self.content

    @functools.cached_property
    def total(self):
        print("summing")
        return self.content.sum()

    @classmethod
    def of(cls, content):
        return cls(content)

    @staticmethod
    def one():
        return 1

    def scaled(self, by, *, plus=0):
        return self.content * by + plus

    __call__ = scaled
    tripled = functools.partialmethod(scaled, 3)


def case_descriptors(x):
    box = Box.of(x)
    box.doubled = x + Box.one()
    results = [box.doubled, box.negated, box.label, Box.doubled.name]
    box.label = "own"
    del box.doubled
    return results, box, hasattr(box, "doubled"), Box.negated.fget(box)


def case_cached_property(x):
    box = Box(x)
    return box.total, box.total, box


class Left(Box):
    def scaled(self, by, **options):
        return super().scaled(by + 1, **options) + 1

    @classmethod
    def of(cls, content):
        return super().of(content * 2)


class Right(Box):
    def scaled(self, by, **options):
        return super(Right, self).scaled(by * 2, **options) * 3

    @property
    def negated(self):
        return super().negated - 1


class Both(Left, Right):
    def __new__(cls, content):
        instance = super().__new__(cls)
        instance.is_created = True
        return instance


def case_super(x):
    both = Both.of(x)
    return both.scaled(2, plus=1), both.negated, both, [cls.__name__ for cls in Both.__mro__]


class Forwarding:
    def __init__(self, target):
        object.__setattr__(self, "target", target)

    def __getattr__(self, name):
        return getattr(self.target, name)

    def __setattr__(self, name, value):
        setattr(self.target, name, value)

    def __delattr__(self, name):
        delattr(self.target, name)


class Settings(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__


def case_getattr(x):
    proxy, settings = Forwarding(Box(x)), Settings(rate=2)
    proxy.extra = settings.size = 3
    result = proxy.scaled(proxy.extra) * settings.rate
    del proxy.extra
    return result, getattr(proxy, "extra", None), vars(proxy), settings.missing, settings.size


class Slotted:
    __slots__ = ("first", "second")


def case_slots(x):
    pair = Slotted()
    pair.first, pair.second = x, x + 1
    del pair.first
    return pair, hasattr(pair, "first")


class Vector:
    def __init__(self, *parts):
        self.parts = parts

    def __add__(self, other):
        if not isinstance(other, Vector):
            return NotImplemented
        return Vector(*map(operator.add, self, other))

    def __rmul__(self, factor):
        return Vector(*(part * factor for part in self))

    def __len__(self):
        return len(self.parts)

    def __getitem__(self, index):
        return self.parts[index]

    def __format__(self, spec):
        return f"<{len(self):{spec}}>"

    def __repr__(self):
        return f"Vector of {len(self)}"


def case_special_methods(x):
    vector = Vector(x, 1)
    vector += 2 * vector
    return vector, list(reversed(vector)), bool(Vector()), 3 in Vector(1, 3), Box(x)(2)


class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self): ...


T = typing.TypeVar("T")


class Square(Shape, typing.Generic[T]):
    def area(self):
        return 4


def case_abstract_classes(x):
    abstract = collections.abc
    kinds = [isinstance(obj, abstract.Sequence) for obj in ([], (), {}, "", x)]
    checks = isinstance(Square(), Shape), issubclass(dict, abstract.Mapping), callable(Square)
    return x * typing.cast(int, Square().area()), kinds, checks, isinstance(1, int | None)


# Dataclasses, named tuples and enums.


@dataclasses.dataclass
class Batch:
    data: object
    tags: list = dataclasses.field(default_factory=list)
    size: int = dataclasses.field(init=False, default=0)

    def __post_init__(self):
        self.size = len(self.tags)


@dataclasses.dataclass(frozen=True, order=True, slots=True)
class Point:
    x: int
    y: int = 0


def case_dataclasses(x):
    batch = Batch(x, ["a"])
    other = dataclasses.replace(batch, data=x + 1)
    names = [field.name for field in dataclasses.fields(batch)]
    return batch, other, names, dataclasses.is_dataclass(batch), Batch(1) == Batch(1)


def case_frozen_dataclasses(x):
    point = Point(1, y=2)
    try:
        point.x = 5
    except dataclasses.FrozenInstanceError as error:
        print(error)
    ordered = sorted([point, Point(0, 7), dataclasses.replace(point, y=-1)])
    return x * point.y, ordered, repr(point), hash(point) == hash(Point(1, 2))


def case_dataclass_conversion(x):
    batch = Batch({"points": (Point(1), Point(2, 3))}, [1.5, "a"])
    return x + 1, dataclasses.asdict(batch), dataclasses.astuple(batch)


Pair = collections.namedtuple("Pair", "left right", defaults=[0])


class Span(typing.NamedTuple):
    start: int
    stop: int = 9

    def width(self):
        return self.stop - self.start


def case_named_tuples(x):
    pair = Pair(x)._replace(right=x * 2)
    left, right = pair
    span = Span._make([1, 4])
    return pair._asdict(), left + right, span.width(), span == (1, 4), repr(span), Pair._fields


class Colour(enum.Enum):
    RED, GREEN = "r", "g"

    @property
    def weight(self):
        return 2 if self is Colour.RED else 3


class Level(enum.IntEnum):
    LOW, HIGH = 1, 2


class Mode(str, enum.Enum):
    SUM, MEAN = "sum", "mean"


class Access(enum.Flag):
    READ, WRITE, BOTH = 1, 2, 3


def case_enums(x):
    found = Colour("g"), Colour["RED"], Colour(Colour.RED), [member.name for member in Colour]
    table = {Colour.RED: x, Colour.GREEN: -x}
    text = f"{Colour.RED} {Level.HIGH:d} {Colour.GREEN!r} {Colour.RED.value}"
    return table[found[0]] * found[1].weight, found, text, len(Colour), Colour.RED in Colour


def case_mixed_enums(x):
    both = Access.READ | Access.WRITE
    modes = Mode.SUM == "sum", Mode("mean").upper(), "sum" in (Mode.SUM,)
    return x * (Level.LOW + 1), Level(2) > Level.LOW, [0, 1][Level.LOW], modes, Access.READ in both


# Syntax.


def classify(subject):
    match subject:
        case 0 | None:
            return "nothing"
        case Colour.RED:
            return "red"
        case str(text) | [str(text)]:
            return text
        case Pair(left, right=0):
            return left
        case [first, *rest] if rest:
            return first, rest
        case {"data": data}:
            return data
        case Point(1, y) | Batch(data=y):
            return y
        case _:
            return "other"


def case_match(x):
    subjects = [None, Colour.RED, "a", ["b"], Pair(x), (x, 1), {"data": x}, Point(1, 5), Batch(x)]
    return [classify(subject) for subject in (*subjects, x + 1)]


def case_match_mapping_rest(x):
    match {"data": x, "label": 1}:
        case {"data": data, **rest}:
            return data + 1, rest


def case_formatting(x):
    width, vector = 6, Vector(x, x)
    texts = [f"{1.5:{width}.2f}|{'é'!a}|{width=}|{vector:03}|{vector!r}|{[vector, {1: vector}]}"]
    texts.append("{0} {v!s:>12} {0.__class__.__name__} {1[0]}".format(vector, [7], v=vector))
    texts.append("%s %r %d" % (vector, [vector], 3) + "%(v)s" % {"v": vector})
    texts.append(str((collections.OrderedDict(a=1), collections.deque([1]), {2}, {1: 2}.keys())))
    print(texts, ValueError(vector), types.SimpleNamespace(a=1), collections.Counter("aab"))
    return x + 1, texts, ", ".join(map(str, range(3))).title().split(", ")


def gather(a, b=2, /, c=3, *rest, d, e=5, **more):
    return a, b, c, rest, d, e, more


def case_star_arguments(x):
    first, *middle, last = *range(3), *[x], x + 1
    options = {**{"d": 1}, "a": x}
    return gather(*middle, *(last,), **options, z=first), gather(x, c=1, d=2), {*"a", *"a"}


def case_closures(x):
    total = x

    def add(by, scale=2):
        nonlocal total
        total = total + by * scale
        return total

    late = [lambda: i for i in range(3)]
    early = [lambda i=i: i for i in range(3)]
    return add(1), add(x), [f() for f in late + early], add


def case_comprehensions(x):
    grid = [[x * i + j for j in range(i)] for i in range(3) if (last := i) != 1]
    return grid, last, {i: i % 2 for i in range(3)}, sorted({i % 2 for i in range(5)})


def case_loops(x):
    for i in range(5):
        if i == 1:
            continue
        while i:
            x, i = x + i, i - 2 if i > 1 else 0
        else:
            x = x * 2
    for i in itertools.count():
        if i > 1:
            break
    else:
        x = None
    return x


def case_imports(x):
    import os.path
    from collections import abc as abstract
    from math import pi, sqrt

    return x * sqrt(pi), os.path.sep, abstract.Sized


# Generators and context managers.


def running_total(total):
    try:
        while (item := (yield total)) is not None:
            total = total + item
    except KeyError:
        yield -total
    finally:
        print("finished")
    return total


def delegating(x):
    result = yield from running_total(x)
    yield from [result, result * 2]


def case_send(x):
    generator = delegating(x)
    return next(generator), generator.send(1), generator.send(x), list(generator)


def case_throw_and_close(x):
    results = []
    for factory in (running_total, delegating):
        generator = factory(x)
        results += [generator.__next__(), generator.throw(KeyError("k")), generator.close()]
        results.append(next(generator, "over"))
    return results


def case_throw_through_delegation(x):
    generator = delegating(x)
    next(generator)
    try:
        generator.throw(ValueError)
    except ValueError:
        return x + 1, list(generator)


def case_generator_results(x):
    generator = running_total(x + 1)
    next(generator)
    try:
        next(generator)
    except StopIteration as stop:
        result = stop.value
    try:
        list(next(iter(())) for _ in "a")
    except RuntimeError as error:
        return result, str(error), type(error.__cause__)


class Countdown:
    def __init__(self, left):
        self.left = left

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.left


def case_iterators(x):
    items = [1, 2, 3].__iter__()
    pairs = list(zip(items, Countdown(2)))
    return [x * i for i in Countdown(3)], pairs, list(iter([0, 1, 2].pop, 0)), iter(items) is items


class Logged(contextlib.ContextDecorator):
    def __enter__(self):
        print("enter")
        return 2

    def __exit__(self, kind, error, traceback):
        print("exit", kind, error)
        return kind is KeyError

    def close(self):
        print("close")


@contextlib.contextmanager
def translate_errors(kind):
    try:
        yield 3
    except kind as error:
        raise LookupError("translated") from error
    finally:
        print("left")


@Logged()
@translate_errors(KeyError)
def decorated_increment(x):
    return x + 1


def case_with(x):
    for i in range(3):
        with Logged() as a, translate_errors(ValueError) as b:
            x = decorated_increment(x) * a + b
            if i == 0:
                continue
            if i == 1:
                raise KeyError(i)
            return x


def case_contextlib(x):
    with (
        contextlib.suppress(LookupError),
        translate_errors(ValueError),
        contextlib.closing(Logged()),
    ):
        with contextlib.nullcontext(x) as y:
            x = y + 1
        raise ValueError
    return x


def case_exit_stack(x):
    with contextlib.ExitStack() as stack:
        stack.callback(print, "callback", end="!\n")
        for manager in (Logged(), translate_errors(ValueError)):
            x = x * stack.enter_context(manager)
        raise KeyError("inside")
    return x


# Exceptions.


class Failure(ValueError):
    def __init__(self, code, *, detail=None):
        super().__init__(f"failed with {code}")
        self.code, self.detail = code, detail


def case_exception_chaining(x):
    results = []
    for cause in (None, KeyError("cause"), Ellipsis):
        try:
            try:
                {}["key"]
            except KeyError:
                if cause is Ellipsis:
                    raise Failure(1, detail=x + 1)
                raise Failure(2) from cause
        except Failure as error:
            chain = repr(error.__cause__), repr(error.__context__), error.__suppress_context__
            results.append((str(error), error.code, error.detail, chain))
    return results


def case_finally(x):
    def attempt(fails):
        try:
            try:
                assert not fails, "failed"
            except AssertionError:
                raise
            else:
                return x + 1
            finally:
                print("inner")
        finally:
            if fails:
                return x - 1

    return attempt(False), attempt(True)


def collect_errors(x, *attempts):
    results = [x + 1]
    for attempt in attempts:
        try:
            attempt()
        except Exception as error:
            results.append((type(error), str(error)))
    assert len(results) == len(attempts) + 1
    return results


def case_errors_of_unpacking(x):
    def unpack_pair(items):
        a, b = items

    def unpack_starred(items):
        a, *b, c = items

    sources = [[x], (x, x, x), None, Box(x), Countdown(5), {1: 1, 2: 2, 3: 3}]
    attempts = [functools.partial(unpack_pair, items) for items in sources]
    return collect_errors(
        x, *attempts, lambda: unpack_starred([x]), lambda: [*Box(x)], lambda: list(Box(x))
    )


def case_errors_of_names(x):
    def local():
        late += 1  # noqa: F821

    def deleted():
        del late  # noqa: F821

    def cell():
        print(late)  # noqa: F821
        late = lambda: late

    results = collect_errors(x, local, deleted, cell, lambda: free, lambda: undefined)  # noqa: F821
    free = 1
    return results


def case_errors_of_calls(x):
    return collect_errors(
        x,
        lambda: gather(),
        lambda: gather(x, 1, 2, c=3, d=4),
        lambda: Box(x, x),
        lambda: Box(x).scaled(1, minus=2),
        lambda: Box(x).scaled(1, 2, plus=2),
        lambda: Slotted(1),
        lambda: Shape(),
        lambda: Slotted()(),
        lambda: Box(None).content(),
    )


def case_errors_of_operators(x):
    box = Box(x)
    return collect_errors(
        x,
        *(lambda: box + 1, lambda: [x] + (x,), lambda: "a" + box, lambda: [x] * None),
        *(lambda: -box, lambda: box < box, lambda: [x] < 1, lambda: 1 / 0, lambda: 1 in box),
        *(
            lambda: box[0],
            lambda: list([x])["a"],
            lambda: [x][1],
            lambda: {"a": x}["b"],
            lambda: Box(None).content[0],
        ),
        *(lambda: operator.setitem((x,), 0, 1), lambda: operator.iadd(None, [x])),
        *(
            lambda: len(box),
            lambda: int("a"),
            lambda: float(box),
            lambda: int([x]),
            lambda: max([]),
        ),
        *(lambda: next(box), lambda: hash([x]), lambda: [box].index(1), lambda: [box].remove(1)),
        *(lambda: [].pop(), lambda: {}.popitem(), lambda: set().pop(), lambda: min(iter([]))),
        *(lambda: list(zip([x], [], strict=True)), lambda: Colour("b"), lambda: reversed(box)),
    )


def case_errors_of_attributes(x):
    box = Box(x)
    return collect_errors(
        x,
        *(lambda: box.missing, lambda: Box.missing, lambda: None.missing, lambda: math.missing),
        *(lambda: Slotted().first, lambda: delattr(Slotted(), "first")),
        *(lambda: setattr(Slotted(), "third", 1), lambda: delattr(box, "missing")),
        *(lambda: setattr(box, "negated", 1),),
    )


# The standard library.


def case_builtins(x):
    numbers, pairs = [3, -1, 2.5], [("b", x), ("a", -x)]
    return (
        (sum([x, x]), sum(n * 0.1 for n in numbers * 4), sum(([n] for n in numbers), [])),
        (min(pairs, key=operator.itemgetter(0)), max(abs(n) for n in numbers), max(1, 2.0)),
        (sorted(pairs, reverse=True), dict(pairs), list(enumerate(reversed(pairs), 1))),
        (all(n for n in numbers), any(map(callable, numbers)), list(filter(None, [0, 1]))),
        (divmod(7, 2), round(2.567, 1), pow(2, 5, 7), int("11", 2), complex(1, 2), chr(ord("a"))),
        (type(x).__name__, slice(1, None).indices(4), range(9)[2:5], bytes(n for n in (1, 2))),
        (frozenset([1]) | {2}, id(x) == id(x), id(x) != id(pairs), object() is object()),
    )


def case_containers(x):
    items, table, members = [x, 1, 2], {"a": x}, {1, 2}
    items[1:] = [x + 1] * 2
    items.insert(0, items.pop())
    table |= {"b": 2}
    table.setdefault("c", []).append(table.pop("a"))
    members.update([3], (4,))
    members -= {1}
    views = table.keys() & {"b"}, table.keys() - ["b"], ("b", 2) in table.items()
    keyed = {(1, "a"): 1, Span(1): 2, x: 3}
    found = keyed[1, 9], keyed[x], list(keyed), (0, 1, 0).index(0, 1), [Box, x].index(Box, 0, 1)
    return items, table, members, views, found, dict.fromkeys("ab", x), items.copy()


def log_calls(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        print(function.__name__)
        return function(*args, **kwargs)

    return wrapper


@functools.total_ordering
class Rank:
    def __init__(self, rank):
        self.rank = rank

    def __eq__(self, other):
        return self.rank == other.rank

    def __lt__(self, other):
        return self.rank < other.rank


def case_functools(x):
    wrapped = log_calls(gather)
    bound = functools.partial(functools.partial(wrapped, x, d=1), e=2)
    product = functools.reduce(operator.mul, [x, x, 2])
    ordered = sorted([1, 3, 2], key=functools.cmp_to_key(lambda a, b: b - a))
    names = wrapped.__name__, wrapped.__wrapped__ is gather, bound.keywords
    return bound(7), product, ordered, names, Rank(1) >= Rank(2)


def case_partial_methods(x):
    return Box(x).tripled(plus=1)


@functools.singledispatch
def negate(value):
    return -value


@negate.register(collections.abc.Sequence)
def _(value):
    return [negate(item) for item in value]


def case_single_dispatch(x):
    return negate(x), negate((x, [1]))


def case_itertools(x):
    it, items = itertools, [x, x + 1]
    first, second = it.tee(items)
    streams = (
        *(it.chain(items, "a"), it.chain.from_iterable([items]), it.islice(it.cycle(items), 3)),
        *(it.accumulate(items), it.product(items, repeat=2), it.permutations(items), first, second),
        *(it.combinations(range(3), 2), it.zip_longest(items, "a"), it.pairwise(items)),
        *(it.starmap(operator.mul, zip(items, it.count(2))), it.repeat(x, 2)),
        *(it.compress(items, [0, 1]), it.takewhile(bool, [1, 0, 1]), it.dropwhile(bool, [1, 0, 1])),
        ((key, list(run)) for key, run in it.groupby([1, 3, 2], lambda n: n % 2)),
    )
    batches = list(it.batched([*items, 1], 2)) if hasattr(it, "batched") else None
    return [list(stream) for stream in streams], batches


def case_operator(x):
    box = Box(x)
    getters = operator.attrgetter("content", "label"), operator.methodcaller("scaled", 2, plus=1)
    searches = operator.countOf([box, 1], box), operator.indexOf([1, box], box)
    return [get(box) for get in getters], searches, operator.neg(x), operator.concat([x], [1])


def case_patterns(x):
    found = re.match(r"(?P<kind>[a-z]+)(\d+)", "Block12", re.IGNORECASE)
    parts = re.split(",", "a,b"), re.sub("a", "b", "aa"), re.compile("z").search("a")
    return x * int(found[2]), found.groupdict(), parts, os.path.splitext("a.b"), "%d" % Level.HIGH


def case_math(x):
    factors = math.sqrt(2), math.prod([2, 3]), math.fsum(n / 10 for n in range(4)), math.gcd(4, 6)
    return [x * factor for factor in factors], math.isclose(1, 1.0), math.ceil(2.5), -math.inf


def case_counter(x):
    counts = collections.Counter("abca")
    counts.update(b=3)
    counts["z"] += 1
    rest = counts - collections.Counter(a=5)
    return x * counts["y"], counts.most_common(), counts.most_common(2), sorted(rest.elements())


def case_chain_map(x):
    chain = collections.ChainMap({"a": x}, {"a": 0, "b": 2})
    child = chain.new_child()
    child["b"] = child["a"] + 1
    return dict(child), chain.get("b"), len(child), "c" in child, child


def case_deque(x):
    window = collections.deque([x], maxlen=3)
    window.extend([x + 1, 2, 3])
    window.rotate()
    window.appendleft(window.pop())
    return window, window[-1], window.copy(), window + window, window.maxlen


def case_default_and_ordered_dicts(x):
    groups, ordered = collections.defaultdict(list), collections.OrderedDict(a=x, b=1, c=2)
    for key in "aba":
        groups[key].append(x + 1)
    ordered.move_to_end("a")
    return groups, groups | {"c": 1}, ordered.popitem(last=False), ordered, list(reversed(ordered))


def case_user_collections(x):
    table, items = collections.UserDict(a=x), collections.UserList([x])
    table.update(b=x + 1)
    space = types.SimpleNamespace(a=1)
    return table, {**table}, items + [1], space == types.SimpleNamespace(a=1), vars(space)


def case_heaps(x):
    heap = [(2, x), (3, x + 1)]
    heapq.heapify(heap)
    heapq.heappush(heap, (1, x * 2))
    steps = [1, 5]
    bisect.insort(steps, 3)
    return heapq.heappop(heap), heap, heapq.nsmallest(2, [3, 1, 2]), bisect.bisect(steps, 4)


def make_samples():
    return [
        *([1, [2]], {"a": [1]}, {1, 2}, (1, [2]), Box([1]), Point(1), Batch([1]), Pair([1])),
        *(collections.OrderedDict(a=[1]), collections.defaultdict(list, a=[1]), Colour.RED),
        *(collections.deque([[1]], 2), collections.Counter("a"), types.SimpleNamespace(a=[1])),
    ]


def case_copy(x):
    originals = [*make_samples(), Box(x + 1)]
    return originals, [copy.copy(original) for original in originals]


def case_deepcopy(x):
    originals, pair = make_samples(), Slotted()
    pair.first = originals
    originals += [originals[0], pair]
    return x + 1, originals, copy.deepcopy(originals)


SHARED = {"sizes": [1, 2], "box": Box((1.5, "a"))}
REFERENCE = weakref.ref(SHARED["box"])


def case_copies_of_preexisting_objects(x):
    return x + 1, SHARED, copy.deepcopy(SHARED), copy.copy(REFERENCE())


def case_signature(x):
    parameters = inspect.signature(gather).parameters
    method = inspect.signature(Box(x).scaled)
    defaults = [
        parameter.default
        for parameter in parameters.values()
        if parameter.default is not parameter.empty
    ]
    return x + 1, list(parameters), defaults, parameters["rest"].kind, str(method)


def case_binding(x):
    bound = inspect.signature(log_calls(gather)).bind(x, d=x + 1, z=1)
    bound.apply_defaults()
    return bound.arguments, gather(*bound.args, **bound.kwargs)


def case_static_attributes(x):
    box, stored = Box(x), inspect.getattr_static
    vars(box).update(label=1, negated=2)
    kinds = [type(stored(box, name, None)) for name in ("label", "negated", "one", "missing")]
    return x + 1, kinds, type(stored(Box, "of"))


def case_inspection(x):
    tests = inspect.isfunction, inspect.ismethod, inspect.isclass, inspect.isgeneratorfunction
    checks_by_object = [
        test(obj) for test in tests for obj in (gather, Box(x).scaled, Box, delegating)
    ]
    return (
        x + 1,
        checks_by_object,
        inspect.getfullargspec(gather),
        list(inspect.signature(Box).parameters),
    )


@dataclasses.dataclass(frozen=True)
class Route:
    start: Point
    stops: tuple = ()


DISTANCES = {Route(Point(0)): 1, Route(Point(1), (2,)): 2}


def case_frozen_dataclasses_as_keys(x):
    table = {Point(1): x, (Route(Point(2)), 3): x + 1}
    table[Point(1, 0)] = x * DISTANCES[Route(Point(1), (2,))]
    return table, (1, 0) in table, [point.x for point in {Point(5), Point(1), Point(5)}]


def case_abc_checks_of_local_class(x):
    class Shape:
        def __init__(self, sizes):
            self.sizes = sizes

    kinds = collections.abc.Sequence, collections.abc.Mapping, collections.abc.Hashable
    return x + 1, [isinstance(Shape([1]), kind) for kind in kinds]


CASES = [function for name, function in globals().items() if name.startswith("case_")]
