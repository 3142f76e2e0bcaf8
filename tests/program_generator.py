"""Generates random programs, and runs each both eagerly and compiled.

A program is a function, and the mutations of its namespace between calls. Its source comes from a
typed grammar: `<T>` is any tensor expression, and so on.
"""

import functools
import re
from typing import NamedTuple

from observation import observe_call

FILE = "<program>"

DEFINITIONS = """
import collections, contextlib, copy, functools

class Failure(Exception):
    pass

class Base:
    rate = 2
    def __init__(self, v, t):
        self.v, self.t, self.items = v, t, [v]
    def step(self, t, by=1):
        self.v += by
        return t * self.rate
    @property
    def twice(self):
        return self.v * 2
    @twice.setter
    def twice(self, value):
        self.v = value - 1

class Child(Base):
    def step(self, t, by=2):
        return super().step(t, by=by) - self.t
    def __getattr__(self, name):
        if name == "extra":
            return 7
        raise AttributeError(name)

class Slotted:
    __slots__ = ("v", "w")

class Scope:
    def __init__(self, log, swallows):
        self.log, self.swallows = log, swallows
    def __enter__(self):
        self.log.append(10)
        return len(self.log)
    def __exit__(self, kind, error, trace):
        self.log.append(11 if kind is None else 12)
        return self.swallows

@contextlib.contextmanager
def setting(owner, v):
    before, owner.v = owner.v, v
    try:
        yield before
    finally:
        owner.v = before

def shift(t, by=1, *, times=2):
    return t * times + by

def flip(t, by=1, *, times=2):
    return -t - by

def checked(v):
    if v > 2:
        raise Failure(v)
    return v

def counting(log, count):
    for i in range(count):
        log.append(i)
        yield i

def closing(log):
    try:
        yield from (1, 2, 3)
    finally:
        log.append(13)

def make_counter(total):
    def counter(by):
        nonlocal total
        total += by
        return total
    return counter

def state():
    return (G, GT, GL, globals().get("H"), Base.rate, vars(Child).get("rate"), counter, slotted,
            queue, ordered, members)
"""
DATA = """
G, GT, GL = 1, tensor([0.5, 1.0, -1.0]), [4]
counter, slotted = make_counter(0), Slotted()
slotted.v = 1
queue = collections.deque([1, 2], 3)
ordered = collections.OrderedDict(a=1, b=2)
members = {1, 2}

x, y = tensor([[1.0, -2.0, 3.0], [0.5, 0.0, -1.5]]), tensor([[2.0, 1.0, -1.0], [1.0, 3.0, 0.25]])
n, flag, a, b, ts = 1, True, [1, 2, 3], [3, 0], [tensor([1.0, 2.0, 4.0])]
d, e = {"a": 1, "b": 2}, {"b": 3, "c": 0}
o, p, h = Base(1, tensor([1.0, 0.0, 2.0])), Base(2, tensor([3.0, 1.0, 1.0])), shift
"""
PARAMETERS = "x, y, n, flag, a, b, ts, d, e, o, p, h"

# The rules of each kind are split at `;`. Those before the `;;` end the recursion.
_RULES = {
    "t": "x; y; u;;",
    "n": "n; m;;",
    "l": "a; b; a; b; GL; <o>.items;;",
    "d": "d; e; d; ordered;;",
    "o": "o; p;;",
    "K": "'a'; 'a'; 'b'; 'b'; 'b'; 'b'; 'c';;",
    "I": "0; 0; -1; 1;;",
    "E": """Failure; Exception; (KeyError, IndexError); LookupError; ValueError; ArithmeticError;
        AttributeError; TypeError;;""",
    "T": """<t>; <t>; <t>; GT; <o>.t; ts[-1];;
        (<T> + <T>); (<T> - <T>); (<T> * <T>); (<T> * <N>); (<N> + <T>); (-<T>); <T>.sin();
        <T>.sum(); <t>[<I>]; <t>[:1]; <t>[: len(<t>) - 1 or 1];
        h(<T>); shift(<T>, <N>); shift(<T>, times=<N>);
        shift(*[<T>], **{'by': <N>}); <o>.step(<T>); <o>.step(<T>, by=<N>); (<T> if <B> else <T>);
        sum(ts, <T>); (lambda z, w=<N>: z * w + <n>)(<T>); functools.partial(h, by=<N>)(<T>)""",
    "N": """<n>; <n>; G; 0; 1; 2; 3; 0.5; <o>.v; <o>.rate; len(<l>); slotted.v;;
        (<N> + <N>); (<N> - <N>); (<N> * 2); (3 // <N>); -<N>; abs(<N>); <l>[<I>]; <d>[<K>];
        <d>.get(<K>, <N>); len(<d>); <o>.twice; getattr(<o>, 'extra', <N>); counter(<N>); sum(<L>);
        max(<N>, <N>); min(<L>, default=0); checked(<N>); <l>.pop(); <d>.pop(<K>, 0); len(<t>);
        <d>.setdefault(<K>, <N>); (<N> if <B> else <N>); (<N> or <N>); <l>.count(<N>); len(members);
        next(iter(<L>), 5); len(f'{<n>}'); globals().get('H', 0); len(queue);
        <T>.sum().item(); len({id(a), id(b), id(GL)}); <l>.index(<N>); len(<t>) * <n> % 3;
        getattr(slotted, 'w', 4); int(<N>)""",
    "B": """flag; <n> > 1; <l>; <K> in <d>; a is b; o is p; x is y; d is e;;
        <N> < <N>; <N> == <N>; (not <B>); (<B> and <B>); (<B> or <B>); <N> in <L>; <L> == <L>;
        <T>.sum() > <N>; isinstance(<N>, float); isinstance(<o>, Child); hasattr(<o>, 'extra');
        <N> in members; any(v > <n> for v in <L>); 0 <= <N> < 3; d == e; type(<n>) is bool""",
    "L": """<l>; <l>; <l>;;
        [<N>, <N>]; <L>[:2]; <L>[::-1]; (<L> + <L>)[:4]; [v + <n> for v in <L>]; list(<d>.values());
        [v for v in <L> if v > <n>]; sorted(<L>); [*<L>[:2], <N>]; list(map(abs, <L>)); list(queue);
        list(counting(<l>, 2)); sorted(members); sorted(<L>, key=lambda v: -v)""",
    "D": """<d>;; {<K>: <N>}; {**<D>, <K>: <N>}; dict(<D>); dict(zip('abc', <L>));
        {k: v + 1 for k, v in <D>.items()}""",
    "R": """range(2); range(3); <L>[:3]; counting(<l>, 2); closing(<l>); (v for v in <L>[:3]);
        <d>.values();
        (v for _, v in zip(range(3), <l>)); reversed(<L>[:3]); map(checked, <L>[:3]);;""",
    "V": """<T>; <T>; <N>; <L>; <D>; <o>;;
        (<V>, <V>); [<V>, <V>]; {'k': <V>}; list(<d>); (lambda: (m, u)); <o>.step; Child(<N>, <T>);
        copy.copy(<o>); copy.deepcopy([<L>, <D>, <l>]); '%s %r' % (<N>, <D>); members | {<N>};
        {8, <N>, 0} - {<N>};
        f'{<n>!r:>5}|{<l>}'""",
    "S": """<t> = <T>; u = <T>; u = u + <T>; u = u * <N>; <t> += <T>; <n> = <N>; m += <N>;
        u = u + (m := <N>);
        <t>.scale_(<N>); <T>.scale_(2); <t>[0] = <N>; <t>.add_(<T>); <t>[0].scale_(-1);
        <l>.append(<N>); <l>.extend(<L>[:2]); <l>[<I>] = <N>; del <l>[<I>]; <l>.insert(<I>, <N>);
        <l>.reverse(); <l>.sort(); <l>[1:] = <L>[:2]; a += [<N>]; a = <L>; a, b = b, a; b.clear();
        m, *b = <L>; n, m = <L>[:2]; ts.append(<T>); ts[0] = <T>;
        <d>[<K>] = <N>; <d>[<K>] += 1; del <d>[<K>]; <d>.update(<D>); d = <D>; e.clear();
        ordered.move_to_end(<K>); queue.append(<N>); queue.rotate(); members.add(<N>);
        members.discard(<N>); <o>.v = <N>; <o>.v += 1; <o>.t = <T>; <o>.items = <L>;
        <o>.twice = <N>; <o>.extra = <N>; vars(<o>).pop('extra', 0); <o>.rate = <N>; o = <o>;
        p = Child(<N>, <T>); Base.rate = <N>; Child.rate = <N>; slotted.v = <N>;
        slotted.w = <N>; G = <N>; G += 1; GT = <T>; GL = <L>; H = <N>;
        print(<N>, <L>); print(<K>, <D>, sep='-'); print(<T>); counter(<N>);
        <X>; <X>; <X>; <X>;;""",
    "X": """if <B>: raise Failure(<N>); if <B>: raise ValueError from Failure(<N>);
        if <B>: return <V>; if <B>: return <V>; if <B>: del m; assert <B>, <N>; unknown();
        <l>.remove(<N>); del <o>.extra; del Child.rate; del slotted.w; del H;
        if 'H' in globals(): del H; if 'rate' in vars(Child): del Child.rate;
        if hasattr(slotted, 'w'): del slotted.w;
        if 'v' in vars(p): del p.v;;""",
    "J": "if <B>: break; if <B>: continue;;",
    # Blocks: `|` ends a line, `<>` is an indented block, and `<@>` the body of a loop.
    "C": """if <B>:|<>; if <B>:|<>|else:|<>; for m in <R>:|<@>; for m in <R>:|<@>|else:|<>;
        for i, m in enumerate(<R>):|<@>; for u in ts[:2]:|<@>;
        fuel# = 2|while (fuel# := fuel# - 1) >= 0 and <B>:|<@>;
        try:|<>|except <E>:|<>; try:|<>|finally:|<>; try:|<>|except <E>:|<>|else:|<>|finally:|<>;
        try:|<>|except <E> as error:|    print(type(error).__name__, error.args)|<>;
        try:|<>|except <E>:|<>|    raise; try:|<>|except <E> as error:|    raise Failure from error;
        with Scope(<l>, <B>) as m:|<>; with setting(<o>, <N>) as n:|<>;
        with contextlib.suppress(<E>):|<>;
        def inner#(n, x=<T>):|<def>|    return <T>|u = inner#(<N>);
        def inner#(n, x):|<def>|    return <T>|u = inner#(<N>, <T>) + inner#(<N>, <T>);
        def steps#(n, x=<T>):|<def>|    yield <T>|    m = 1|    yield <T>|for u in steps#(<N>):|<@>;
        class Local#(Base):|    rate = <N>|    def step(self, t, by=3): return t - by * self.rate|
            p = Local#(<N>, <T>);
        match <L>:|    case [m]: <S0>|    case [1, m, *_] if <B>: <S0>|    case _: <S0>;;""",
    "S0": "u = <T>; <l>.append(<N>); G = <N>;;",
    "CHANGE": """n = 2; n = 1.0; n = True; n = 0.0; n = -0.0; n += 1; flag = not flag; b = a;
        a = [1, 2, 3]; a = a + [2]; b = []; a[:1] = [5]; GL = a; o.items = b; e = d; d = dict(d);
        d = dict(reversed(d.items())); d['c'] = 5; d.pop('a', 0); d = collections.Counter(d);
        p = o; o = Child(1, x); p.__class__ = Child; o.v = 3; o.rate = 5; o.extra = 1; o.t = y;
        Base.rate = 3; Child.rate = 4; Base.step = lambda self, t, by=0: t + by; h = flip;
        Base.twice = 9; shift.__code__ = flip.__code__; shift.__defaults__ = (3,);
        shift.__kwdefaults__['times'] = 3; G = 2; G = 1.0; H = 1; GT = x; y = x; y = x[:1];
        x = tensor([[1.0, 2.0, 0.0]]); x = -x;
        x = y = tensor([[1.0, 0.0, 2.0]] * (len(x) + 1)); a[0:0] = [len(a)]; ts = [y];
        y = y * 2; ts = [x, y]; ts.append(x); counter(1);
        counter = make_counter(5); slotted.v = 2; slotted.w = 1; queue.append(0); members.add(3);
        ordered = collections.OrderedDict(reversed(ordered.items())); abs = lambda v: v + 1;
        x.stop_gradient = False; pass;;""",
}
_GLOBALS = "global G, GT, GL, H"
_NONTERMINAL = re.compile(r"<(\w+)>")


def _parse_rules(text):
    leaves, branches = ([r.strip() for r in s.split(";") if r.strip()] for s in text.split(";;"))
    return leaves, branches


_GRAMMAR = {kind: _parse_rules(text) for kind, text in _RULES.items()}


class Program(NamedTuple):
    source: str
    changes: list[list[str]]  # the statements that run before each call

    def __repr__(self):
        steps = [
            ["DATA" if statement is DATA else statement for statement in step]
            for step in self.changes
        ]
        return f"{self.source}\n# changes: {steps}"


class _ProgramGenerator:
    def __init__(self, random):
        self.random = random
        self.name_count = 0

    def expand_text(self, text, depth=0):
        return _NONTERMINAL.sub(lambda match: self.expand_nonterminal(match[1], depth), text)

    def expand_nonterminal(self, kind, depth=0):
        leaves, branches = _GRAMMAR[kind]
        recurses = branches and self.random.random() > 0.4 + 0.25 * depth
        rule = self.random.choice(branches if recurses else leaves)
        return self.expand_text(rule, depth + bool(branches))

    def generate_block(self, size, depth, in_loop=False):
        lines = []
        for _ in range(self.random.randint(1, size)):
            sample = self.random.random()
            if sample > 0.7 + 0.1 * depth:
                lines += self.generate_compound(depth, in_loop)
            else:
                lines.append(self.expand_nonterminal("J" if in_loop and sample > 0.65 else "S"))
        return [f"    {line}" for line in lines]

    def generate_compound(self, depth, in_loop):
        self.name_count += 1
        rule = self.random.choice(_GRAMMAR["C"][0]).replace("#", str(self.name_count))
        lines = []
        for line in re.split(r"\|(?:\n *)?", rule):
            if line == "<def>":
                lines += [
                    f"    {_GLOBALS}",
                    "    nonlocal u, m, a, b, d, o, p",
                    *self.generate_block(2, depth + 1),
                ]
            elif line in ("<>", "<@>"):
                lines += self.generate_block(2, depth + 1, in_loop or line == "<@>")
            else:
                lines.append(self.expand_text(line))
        return lines

    def generate_changes(self):
        """Return the mutations before one call. Most are relative to the initial state, so that
        only a guard distinguishes the call from the first."""
        restart = [DATA] if self.random.random() < 0.75 else []
        return [*restart, self.expand_nonterminal("CHANGE"), self.expand_nonterminal("CHANGE")]


def generate_program(random):
    """Return a random program. `random` is a `random.Random`, or hypothesis's equivalent."""
    generator = _ProgramGenerator(random)
    body = [f"    {_GLOBALS}", "    u, m = x + 1, 2", *generator.generate_block(7, 0)]
    lines = [f"def f({PARAMETERS}):", *body, generator.expand_text("    return u, m, <V>")]
    return Program("\n".join(lines), [[], *(generator.generate_changes() for _ in range(4))])


@functools.cache
def _compile_source(source):
    return compile(source, FILE, "exec")


def run_program(program, tensor, wrap=lambda function: function):
    """Run `program` in a new namespace, and return the observable behaviour of each call."""
    namespace = {"tensor": tensor, "__name__": "program"}
    for code in (
        _compile_source(DEFINITIONS),
        _compile_source(DATA),
        compile(program.source, FILE, "exec"),
    ):
        exec(code, namespace)
    function, observations = wrap(namespace["f"]), []
    for changes in program.changes:
        for change in changes:
            exec(_compile_source(change), namespace)
        args = [namespace[name] for name in PARAMETERS.split(", ")]
        observations.append(observe_call(function, args, FILE, namespace["state"]))
    return observations
