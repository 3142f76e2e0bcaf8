"""A reference interpreter that runs lowered instructions on real values."""

import builtins
import inspect
import sys
import types

from sot._core.guards import ABSENT
from sot.bytecode.instructions import Op
from sot.bytecode.program import decode_code


class UnsupportedInstruction(BaseException):
    pass


def make_initial_slots(function, *args):
    code = function.__code__
    bound = inspect.signature(function).bind(*args)
    bound.apply_defaults()
    program = decode_code(code)
    slots = [ABSENT] * program.first_free_slot + list(function.__closure__ or ())
    for name, value in bound.arguments.items():
        slots[code.co_varnames.index(name)] = value
    return slots


class Frame:
    def __init__(self, program, globals, slots, index=0, namespace=None):
        self.program, self.globals, self.index, self.namespace = program, globals, index, namespace
        self.slots = list(slots[: len(program.slot_names)])
        self.stack = list(slots[len(program.slot_names) :])
        self.handled = None
        self.finished, self.result, self.yielded = False, None, []

    @property
    def resume_offset(self):
        return self.program.instructions[self.index].resume_offset

    def run(self):
        while not self.finished:
            self.step()
        return self.result

    def run_to_resume_point(self):
        self.step()
        while not self.finished and self.resume_offset is None:
            self.step()
        assert self.handled is None

    def step(self):
        instruction = self.program.instructions[self.index]
        self.index += 1
        try:
            self.stack += self.execute(instruction.op, instruction.arg) or ()
        except Exception as error:
            handler = instruction.handler
            if handler is None:
                raise
            assert len(self.stack) >= handler.depth
            self.stack[handler.depth :] = [-1] * handler.pushes_offset + [error]
            self.index = handler.target

    def pop(self, count):
        items = [self.stack.pop() for _ in range(count)]
        return items[::-1]

    def execute(self, op, arg):
        """Execute `op` with `arg`, and return the items to push."""
        stack, slots, pop = self.stack, self.slots, self.stack.pop
        match op:
            case Op.UNSUPPORTED:
                raise UnsupportedInstruction(arg)
            case Op.NOP:
                pass
            case Op.POP:
                pop()
            case Op.COPY:
                return [stack[-arg]]
            case Op.SWAP:
                stack[-1], stack[-arg] = stack[-arg], stack[-1]
            case Op.PUSH_NULL:
                return [ABSENT]
            case Op.LOAD_CONST:
                return [arg]
            case Op.LOAD_LOCAL:
                return [require_bound(slots[arg])]
            case Op.STORE_LOCAL:
                slots[arg] = pop()
            case Op.DELETE_LOCAL:
                require_bound(slots[arg])
                slots[arg] = ABSENT
            case Op.TAKE_LOCAL:
                stack.append(slots[arg])
                slots[arg] = ABSENT
            case Op.MAKE_CELL:
                value, slots[arg[1]] = slots[arg[1]], ABSENT
                slots[arg[0]] = types.CellType() if value is ABSENT else types.CellType(value)
            case Op.LOAD_DEREF:
                return [require_bound(get_cell_contents(slots[arg]))]
            case Op.STORE_DEREF:
                slots[arg].cell_contents = pop()
            case Op.DELETE_DEREF:
                del slots[arg].cell_contents
            case Op.LOAD_GLOBAL:
                return [self.load_global(arg)]
            case Op.STORE_GLOBAL:
                self.globals[arg] = pop()
            case Op.DELETE_GLOBAL:
                del self.globals[arg]
            case Op.LOAD_NAMESPACE:
                return [self.namespace]
            case Op.LOAD_NAME:
                (name, slot), mapping = arg, pop()
                if name in mapping:
                    return [mapping[name]]
                return [self.load_global(name) if slot is None else slots[slot].cell_contents]
            case Op.SETUP_ANNOTATIONS:
                self.namespace.setdefault("__annotations__", {})
            case Op.LOAD_ATTR:
                return [getattr(pop(), arg)]
            case Op.STORE_ATTR:
                setattr(pop(), arg, pop())
            case Op.DELETE_ATTR:
                delattr(pop(), arg)
            case Op.LOAD_SPECIAL:
                owner = pop()
                return [getattr(type(owner), arg).__get__(owner)]
            case Op.APPLY:
                return [arg[0](*self.pop(arg[1]))]
            case Op.CALL:
                callee, *values = remove_nulls(self.pop(arg[0]))
                split = len(values) - len(arg[1])
                return [self.call(callee, values[:split], dict(zip(arg[1], values[split:])))]
            case Op.CALL_UNPACKED:
                callee, values, *keywords = remove_nulls(self.pop(arg[0] + 1 + arg[1]))
                return [self.call(callee, values, dict(*keywords))]
            case Op.MAKE_FUNCTION:
                return [self.make_function(pop())]
            case Op.BUILD:
                return [build_container(arg[0], self.pop(arg[1]))]
            case Op.BUILD_KEYED_DICT:
                return [dict(zip(pop(), self.pop(arg)))]
            case Op.ADD_TO:
                operands = self.pop(arg[1])
                arg[0](stack[-arg[2]], *operands)
            case Op.MERGE_KEYWORDS:
                keywords = pop()
                stack[-arg].update(dict(**stack[-arg], **keywords))
            case Op.UNPACK:
                return unpack_items(list(pop()), *arg)[::-1]
            case Op.JUMP:
                self.index = arg
            case Op.JUMP_IF:
                if bool(pop()) is arg[1]:
                    self.index = arg[0]
            case Op.FOR_ITER:
                for item in stack[-1]:
                    return [item]
                pop()
                self.index = arg
            case Op.RETURN:
                self.finished, self.result = True, pop()
                assert not stack
            case Op.YIELD:
                self.yielded.append(pop())
                return [None]
            case Op.YIELD_FROM:
                self.yielded += delegate_to(pop(), stack)
            case Op.RAISE if arg == 2:
                exception, cause = self.pop(2)
                raise exception from cause
            case Op.RAISE | Op.RERAISE:
                raise self.handled if arg == 0 else pop()
            case Op.PUSH_EXC_INFO:
                before, self.handled = self.handled, pop()
                return [before, self.handled]
            case Op.POP_EXCEPT:
                self.handled = pop()
                assert self.handled is None or isinstance(self.handled, Exception)
            case Op.MATCH_EXCEPTION:
                return [isinstance(*self.pop(2))]
            case Op.EXCEPTION_TRIPLE:
                exception = pop()
                return [type(exception), exception, exception.__traceback__]
            case Op.IMPORT_NAME:
                return [__import__(arg, self.globals, None, pop(), pop())]
            case Op.IMPORT_FROM:
                return [getattr(stack[-1], arg)]
            case Op.MATCH_KIND:
                return [bool(type(stack[-1]).__flags__ & arg)]
            case Op.MATCH_KEYS:
                subject, keys = stack[-2:]
                return [tuple(map(subject.get, keys)) if subject.keys() >= set(keys) else None]
            case Op.MATCH_CLASS:
                subject, kind, names = self.pop(3)
                if not isinstance(subject, kind):
                    return [None]
                names = getattr(kind, "__match_args__", ())[:arg] + names
                return [tuple(getattr(subject, name) for name in names)]
            case _:
                raise UnsupportedInstruction(op)

    def load_global(self, name):
        for scope in (self.globals, vars(builtins)):
            if name in scope:
                return scope[name]
        raise NameError(name)

    def make_function(self, code):
        """Create a function from `code`. Also consume the following `SET_FUNCTION_ATTRIBUTE`
        instructions, because a real function needs its closure at creation."""
        attributes = {}
        while (following := self.program.instructions[self.index]).op is Op.SET_FUNCTION_ATTRIBUTE:
            attributes[following.arg] = self.stack.pop()
            self.index += 1
        closure = attributes.pop("__closure__", None)
        function = types.FunctionType(code, self.globals, closure=closure)
        for name, value in attributes.items():
            setattr(
                function, name, build_container(dict, value) if name == "__annotations__" else value
            )
        return function

    def call(self, callee, values, keywords):
        """Call `callee`, emulating the builtins that read the caller's frame or run a class
        body."""
        names = self.program.slot_names
        if callee is super and not values:
            cell = self.slots[names.index("__class__")]
            first = self.slots[len(names) - 1 - names[::-1].index(names[0])]
            return super(get_cell_contents(cell), get_cell_contents(first))
        if callee is locals:
            pairs = zip(names, map(get_cell_contents, self.slots))
            return {name: value for name, value in pairs if value is not ABSENT}
        if callee is sys.exc_info:
            return type(self.handled) if self.handled else None, self.handled, None
        if callee is builtins.__build_class__:
            body, name, *bases = values
            program, slots, namespace = decode_code(body.__code__), make_initial_slots(body), {}
            Frame(program, self.globals, slots, namespace=namespace).run()
            return type(name, tuple(bases), namespace)
        return callee(*values, **keywords)


def require_bound(value):
    if value is ABSENT:
        raise UnboundLocalError
    return value


def get_cell_contents(value):
    try:
        return value.cell_contents if isinstance(value, types.CellType) else value
    except ValueError:
        return ABSENT


def remove_nulls(items):
    return [item for item in items if item is not ABSENT]


def build_container(kind, items):
    if kind is dict:
        return dict(zip(items[::2], items[1::2]))
    return "".join(items) if kind is str else kind(items)


def unpack_items(items, before, after):
    if after is not None and len(items) >= before + after:
        end = len(items) - after
        return [*items[:before], items[before:end], *items[end:]]
    if len(items) != before or after is not None:
        raise ValueError
    return items


def delegate_to(iterable, stack):
    stack.append((yield from iterable))
