"""The handler of each instruction.

A handler returns None to continue, a frame to enter, a `Yielded`, or the frame's return value.
"""

from __future__ import annotations

import itertools
import types
from collections.abc import Callable
from typing import Any

from sot.bytecode.instructions import Op
from sot.diagnostics.hints import Hint
from sot.simulator import attributes, errors, iteration, operators, raising, statements
from sot.simulator.builtins.mappings import iterate_pairs, unwrap_keywords
from sot.simulator.builtins.protocols import join_strings
from sot.simulator.calls import dispatch_call
from sot.simulator.context import NO_KEYWORDS, SimulatedError, Simulation
from sot.simulator.folding import fold_call
from sot.simulator.frame import Generator, SimulatedFrame, Yielded
from sot.values.base import (
    FALSE,
    NONE,
    NULL,
    TRUE,
    Constant,
    Instance,
    Value,
    is_none,
    make_exception_break,
    make_unsupported_break,
    wrap_bool,
)
from sot.values.containers import Mapping, Set

HandlerResult = Value | SimulatedFrame | Yielded | None
OpcodeHandler = Callable[[Simulation, SimulatedFrame, Any], HandlerResult]
HANDLERS: dict[Op, OpcodeHandler] = {}


def register_opcode(*ops: Op) -> Callable[[OpcodeHandler], OpcodeHandler]:
    def add_handler(handler: OpcodeHandler) -> OpcodeHandler:
        HANDLERS.update(dict.fromkeys(ops, handler))
        return handler

    return add_handler


@register_opcode(Op.UNSUPPORTED)
def _handle_unsupported(sim: Simulation, frame: SimulatedFrame, opcode: str) -> None:
    raise make_unsupported_break(f"opcode {opcode} is not supported")


# The stack.


@register_opcode(Op.NOP)
def _handle_nop(sim: Simulation, frame: SimulatedFrame, _: None) -> None:
    pass


@register_opcode(Op.POP)
def _handle_pop(sim: Simulation, frame: SimulatedFrame, _: None) -> None:
    frame.stack.pop()


@register_opcode(Op.COPY)
def _handle_copy(sim: Simulation, frame: SimulatedFrame, depth: int) -> None:
    frame.stack.append(frame.stack[-depth])


@register_opcode(Op.SWAP)
def _handle_swap(sim: Simulation, frame: SimulatedFrame, depth: int) -> None:
    stack = frame.stack
    stack[-1], stack[-depth] = stack[-depth], stack[-1]


@register_opcode(Op.PUSH_NULL)
def _handle_push_null(sim: Simulation, frame: SimulatedFrame, _: None) -> None:
    frame.stack.append(NULL)


@register_opcode(Op.LOAD_CONST)
def _handle_load_const(sim: Simulation, frame: SimulatedFrame, obj: object) -> None:
    frame.stack.append(sim.builder.wrap_code_constant(obj))


# Variables.


def _load_bound_local(sim: Simulation, frame: SimulatedFrame, slot: int) -> Value:
    value = sim.builder.load_value(frame.slots[slot])
    if value is NULL:
        raise errors.make_unbound_error(sim, frame.program.code, frame.program.slot_names[slot])
    return value


@register_opcode(Op.LOAD_LOCAL)
def _handle_load_local(sim: Simulation, frame: SimulatedFrame, slot: int) -> None:
    frame.stack.append(_load_bound_local(sim, frame, slot))


@register_opcode(Op.STORE_LOCAL)
def _handle_store_local(sim: Simulation, frame: SimulatedFrame, slot: int) -> None:
    frame.slots[slot] = frame.stack.pop()


@register_opcode(Op.DELETE_LOCAL)
def _handle_delete_local(sim: Simulation, frame: SimulatedFrame, slot: int) -> None:
    _load_bound_local(sim, frame, slot)
    frame.slots[slot] = NULL


@register_opcode(Op.TAKE_LOCAL)
def _handle_take_local(sim: Simulation, frame: SimulatedFrame, slot: int) -> None:
    frame.stack.append(sim.builder.load_value(frame.slots[slot]))
    frame.slots[slot] = NULL


@register_opcode(Op.MAKE_CELL)
def _handle_make_cell(sim: Simulation, frame: SimulatedFrame, slots: tuple[int, int]) -> None:
    slot, origin = slots
    value = sim.builder.load_value(frame.slots[origin])
    cell = Instance(types.CellType)
    cell.reconstructor = (types.CellType,)
    cell.fields["cell_contents"] = None if value is NULL else value
    frame.slots[origin] = NULL
    frame.slots[slot] = cell


def _get_cell(sim: Simulation, frame: SimulatedFrame, slot: int) -> Instance:
    cell = sim.builder.load_value(frame.slots[slot])
    assert isinstance(cell, Instance)
    return cell


def _load_cell_contents(sim: Simulation, frame: SimulatedFrame, slot: int) -> Value:
    value = sim.builder.get_field(_get_cell(sim, frame, slot), "cell_contents")
    if value is None:
        raise errors.make_unbound_error(sim, frame.program.code, frame.program.slot_names[slot])
    return value


@register_opcode(Op.LOAD_DEREF)
def _handle_load_deref(sim: Simulation, frame: SimulatedFrame, slot: int) -> None:
    frame.stack.append(_load_cell_contents(sim, frame, slot))


@register_opcode(Op.STORE_DEREF)
def _handle_store_deref(sim: Simulation, frame: SimulatedFrame, slot: int) -> None:
    sim.builder.set_field(_get_cell(sim, frame, slot), "cell_contents", frame.stack.pop())


@register_opcode(Op.DELETE_DEREF)
def _handle_delete_deref(sim: Simulation, frame: SimulatedFrame, slot: int) -> None:
    _load_cell_contents(sim, frame, slot)
    sim.builder.set_field(_get_cell(sim, frame, slot), "cell_contents", None)


@register_opcode(Op.LOAD_GLOBAL)
def _handle_load_global(sim: Simulation, frame: SimulatedFrame, name: str) -> None:
    value = sim.get_globals(frame).get(name) or sim.get_builtins(frame).get(name)
    if value is None:
        raised = sim.make_error(NameError, f"name '{name}' is not defined")
        raised.exception.fields["name"] = Constant(name)
        raise SimulatedError(raised.exception)
    frame.stack.append(value)


@register_opcode(Op.STORE_GLOBAL)
def _handle_store_global(sim: Simulation, frame: SimulatedFrame, name: str) -> None:
    sim.get_globals(frame).set_item(name, frame.stack.pop())


@register_opcode(Op.DELETE_GLOBAL)
def _handle_delete_global(sim: Simulation, frame: SimulatedFrame, name: str) -> None:
    if sim.get_globals(frame).get(name) is None:
        raise make_exception_break(f"global {name!r} is not defined")
    sim.get_globals(frame).delete_item(name)


def _get_class_namespace(frame: SimulatedFrame) -> Mapping:
    if frame.names is None:
        raise make_unsupported_break(
            f"module or class body {frame.program.code.co_name} is called as a function"
        )
    return frame.names


@register_opcode(Op.LOAD_NAMESPACE)
def _handle_load_namespace(sim: Simulation, frame: SimulatedFrame, _: None) -> None:
    frame.stack.append(_get_class_namespace(frame))


@register_opcode(Op.LOAD_NAME)
def _handle_load_name(sim: Simulation, frame: SimulatedFrame, arg: tuple[str, int | None]) -> None:
    (name, slot), names = arg, frame.stack.pop()
    if names is not frame.names:
        raise make_unsupported_break(f"loading {name!r} in an annotation scope")
    value = _get_class_namespace(frame).get(name)
    if value is None and slot is None:
        _handle_load_global(sim, frame, name)
    else:
        frame.stack.append(value or _load_cell_contents(sim, frame, slot or 0))


@register_opcode(Op.SETUP_ANNOTATIONS)
def _handle_setup_annotations(sim: Simulation, frame: SimulatedFrame, _: None) -> None:
    if _get_class_namespace(frame).get("__annotations__") is None:
        _get_class_namespace(frame).set_item("__annotations__", sim.builder.new_dict())


# Attributes.


@register_opcode(Op.LOAD_ATTR)
def _handle_load_attr(sim: Simulation, frame: SimulatedFrame, name: str) -> None:
    frame.stack.append(attributes.get_attribute(sim, frame.stack.pop(), name))


@register_opcode(Op.STORE_ATTR)
def _handle_store_attr(sim: Simulation, frame: SimulatedFrame, name: str) -> None:
    value, owner = frame.pop_values(2)
    attributes.set_attribute(sim, owner, name, value)


@register_opcode(Op.DELETE_ATTR)
def _handle_delete_attr(sim: Simulation, frame: SimulatedFrame, name: str) -> None:
    attributes.set_attribute(sim, frame.stack.pop(), name, None)


@register_opcode(Op.LOAD_SPECIAL)
def _handle_load_special(sim: Simulation, frame: SimulatedFrame, name: str) -> None:
    method = attributes.lookup_special(sim, frame.stack.pop(), name)
    if method is None:
        raise make_exception_break(f"the context manager has no method {name}")
    frame.stack.append(method)


# Calls.


@register_opcode(Op.APPLY)
def _handle_apply(
    sim: Simulation, frame: SimulatedFrame, arg: tuple[Callable[..., Any], int]
) -> None:
    function, count = arg
    frame.stack.append(sim.call_builtin(function, *frame.pop_values(count)))


def _finish_call(frame: SimulatedFrame, outcome: Value | SimulatedFrame) -> SimulatedFrame | None:
    if isinstance(outcome, SimulatedFrame):
        return outcome
    frame.stack.append(outcome)
    return None


@register_opcode(Op.CALL)
def _handle_call(
    sim: Simulation, frame: SimulatedFrame, arg: tuple[int, tuple[str, ...]]
) -> SimulatedFrame | None:
    count, names = arg
    frame.operands = frame.pop_values(count)
    callee, *args = [operand for operand in frame.operands if operand is not NULL]
    kwargs = NO_KEYWORDS
    if names:
        kwargs = dict(zip(names, args[-len(names) :], strict=True))
        del args[-len(names) :]
    return _finish_call(frame, dispatch_call(sim, callee, args, kwargs))


@register_opcode(Op.CALL_UNPACKED)
def _handle_call_unpacked(
    sim: Simulation, frame: SimulatedFrame, arg: tuple[int, bool]
) -> SimulatedFrame | None:
    count, has_keywords = arg
    operands = frame.operands = frame.pop_values(count + 1 + has_keywords)
    (callee,) = (operand for operand in operands[:count] if operand is not NULL)
    kwargs = NO_KEYWORDS
    if has_keywords and operands[-1] is not NULL:
        merged = sim.builder.new_dict()
        _merge_mapping(sim, merged, operands[-1], reject_duplicates=True)
        kwargs = unwrap_keywords(merged)
    return _finish_call(
        frame, dispatch_call(sim, callee, _unpack_starred(sim, operands[count]), kwargs)
    )


def _unpack_starred(sim: Simulation, iterable: Value) -> list[Value]:
    if not iteration.is_iterable(sim, iterable):
        raise make_exception_break(
            f"argument after * must be iterable, not {iterable.cls.__name__}"
        )
    return iteration.unpack_iterable(sim, iterable)


@register_opcode(Op.MAKE_FUNCTION)
def _handle_make_function(sim: Simulation, frame: SimulatedFrame, _: None) -> None:
    code = frame.stack.pop()
    assert isinstance(code, Constant)
    builder, namespace = sim.builder, sim.get_globals(frame)
    template = types.FunctionType(
        code.obj, {}, closure=tuple(types.CellType() for _ in code.obj.co_freevars)
    )
    function = Instance(types.FunctionType)
    function.fields = {
        "__code__": code,
        "__globals__": namespace,
        "__closure__": NONE,
        "__builtins__": sim.get_builtins(frame),
        "__module__": namespace.get("__name__") or NONE,
        "__defaults__": NONE,
        "__kwdefaults__": NONE,
        "__annotations__": builder.new_dict(),
    }
    for name in ("__name__", "__qualname__", "__doc__", "__type_params__", "__annotate__"):
        if hasattr(template, name):
            function.fields[name] = builder.wrap_static(getattr(template, name))
    frame.stack.append(function)


@register_opcode(Op.SET_FUNCTION_ATTRIBUTE)
def _handle_set_function_attribute(sim: Simulation, frame: SimulatedFrame, name: str) -> None:
    value, function = frame.pop_values(2)
    assert isinstance(function, Instance)
    if name == "__annotations__" and value.cls is tuple:
        value = _build_dict(sim, iteration.unpack_iterable(sim, value))
    elif name == "__annotate__":
        del function.fields["__annotations__"]
    function.fields[name] = value
    frame.stack.append(function)


# Containers.


def _build_dict(sim: Simulation, items: list[Value]) -> Mapping:
    return sim.builder.new_dict(
        zip(map(sim.builder.make_key, items[::2]), items[1::2], strict=True)
    )


@register_opcode(Op.BUILD)
def _handle_build(sim: Simulation, frame: SimulatedFrame, arg: tuple[type, int]) -> None:
    cls, count = arg
    builder, items = sim.builder, frame.pop_values(count)
    container: Value
    if cls is tuple:
        container = builder.new_tuple(items)
    elif cls is list:
        container = builder.new_list(items)
    elif cls is set:
        container = Set(builder, set, None, set())
        for item in items:
            container.apply_mutation(set.add, builder.make_key(item))
    elif cls is dict:
        container = _build_dict(sim, items)
    else:
        container = fold_call(sim, join_strings, (Constant(""), *items))
    frame.stack.append(container)


@register_opcode(Op.BUILD_KEYED_DICT)
def _handle_build_keyed_dict(sim: Simulation, frame: SimulatedFrame, count: int) -> None:
    *values, keys = frame.pop_values(count + 1)
    pairs = zip(
        map(sim.builder.make_key, iteration.unpack_iterable(sim, keys)), values, strict=True
    )
    frame.stack.append(sim.builder.new_dict(pairs))


@register_opcode(Op.ADD_TO)
def _handle_add_to(sim: Simulation, frame: SimulatedFrame, arg: tuple[Any, int, int]) -> None:
    method, count, depth = arg
    operands = frame.pop_values(count)
    if method is dict.update:
        _merge_mapping(sim, frame.stack[-depth], operands[0], reject_duplicates=False)
        return
    if method is list.extend and not iteration.is_iterable(sim, operands[0]):
        raise errors.reproduce_error(sim, lambda items: [*items], operands[0])
    sim.call_builtin(method, frame.stack[-depth], *operands)


@register_opcode(Op.MERGE_KEYWORDS)
def _handle_merge_keywords(sim: Simulation, frame: SimulatedFrame, depth: int) -> None:
    other = frame.stack.pop()
    _merge_mapping(sim, frame.stack[-depth], other, reject_duplicates=True)


def _merge_mapping(sim: Simulation, target: Value, other: Value, reject_duplicates: bool) -> None:
    assert isinstance(target, Mapping)
    if not isinstance(other, Mapping) and attributes.find_attribute(sim, other, "keys") is None:
        raise make_exception_break(f"argument after ** must be a mapping, not {other.cls.__name__}")
    for key_value, value in iterate_pairs(sim, other):
        key = sim.builder.make_key(key_value)
        if reject_duplicates and target.get(key) is not None:
            raise make_exception_break(f"duplicate keyword argument {key!r}")
        target.set_item(key, value)


@register_opcode(Op.UNPACK)
def _handle_unpack(sim: Simulation, frame: SimulatedFrame, arg: tuple[int, int | None]) -> None:
    before, after = arg
    iterable = frame.stack.pop()
    if not iteration.is_iterable(sim, iterable):
        raise errors.make_unpack_error(sim, arg, iterable, -1)
    if after is None:
        items = list(itertools.islice(iteration.iterate_values(sim, iterable), before + 1))
    else:
        items = iteration.unpack_iterable(sim, iterable)
    if len(items) != before if after is None else len(items) < before + after:
        raise errors.make_unpack_error(sim, arg, iterable, len(items))
    if after is not None:
        end = len(items) - after
        items[before:end] = [sim.builder.new_list(items[before:end])]
    frame.stack.extend(reversed(items))


# Control flow.


@register_opcode(Op.JUMP)
def _handle_jump(sim: Simulation, frame: SimulatedFrame, target: int) -> None:
    frame.index = target


@register_opcode(Op.JUMP_IF)
def _handle_jump_if(sim: Simulation, frame: SimulatedFrame, arg: tuple[int, bool]) -> None:
    condition = frame.stack.pop()
    is_true = condition is TRUE or (
        condition is not FALSE and operators.evaluate_truth(sim, condition)
    )
    if is_true == arg[1]:
        frame.index = arg[0]


@register_opcode(Op.FOR_ITER)
def _handle_for_iter(sim: Simulation, frame: SimulatedFrame, target: int) -> None:
    item = iteration.advance_iterator(sim, frame.stack[-1])
    if item is None:
        frame.stack.pop()
        frame.index = target
    else:
        frame.stack.append(item)


@register_opcode(Op.RETURN)
def _handle_return(sim: Simulation, frame: SimulatedFrame, _: None) -> Value:
    return frame.stack.pop()


@register_opcode(Op.YIELD)
def _handle_yield(sim: Simulation, frame: SimulatedFrame, _: None) -> Yielded:
    return Yielded(frame.stack.pop())


@register_opcode(Op.YIELD_FROM)
def _handle_yield_from(sim: Simulation, frame: SimulatedFrame, _: None) -> Yielded | None:
    """Advance the delegate. Runs again after each item, with the sent value instead of the
    iterable."""
    sent = frame.stack.pop()
    delegate, frame.delegate = frame.delegate, None
    if delegate is None:
        delegate, sent = iteration.get_iterator(sim, sent), NONE
    try:
        if isinstance(delegate, Generator):
            outcome = iteration.resume_generator(sim, delegate, sent)
        elif is_none(sent):
            outcome = Yielded(sim.call_builtin(next, delegate))
        else:
            outcome = Yielded(
                sim.call_function(attributes.get_attribute(sim, delegate, "send"), (sent,))
            )
    except SimulatedError as raised:
        if not raised.is_instance_of(StopIteration):
            raise
        outcome = sim.builder.require_field(raised.exception, "value")
    if isinstance(outcome, Yielded):
        frame.delegate = delegate
        frame.index -= 1
        return outcome
    frame.stack.append(outcome)
    return None


# Exceptions.


@register_opcode(Op.RAISE)
def _handle_raise(sim: Simulation, frame: SimulatedFrame, count: int) -> None:
    if count == 0:
        if sim.handled_exception is None:
            raise make_unsupported_break("a bare `raise` re-raises a caller's exception")
        raise SimulatedError(sim.handled_exception)
    operand, *causes = frame.pop_values(count)
    exception = raising.instantiate_exception(sim, operand)
    for cause in causes:
        cause = cause if is_none(cause) else raising.instantiate_exception(sim, cause)
        attributes.write_c_field(sim, vars(BaseException)["__cause__"], exception, cause)
    raise sim.prepare_raise(exception)


@register_opcode(Op.RERAISE)
def _handle_reraise(sim: Simulation, frame: SimulatedFrame, _: None) -> None:
    exception = frame.stack.pop()
    assert isinstance(exception, Instance)
    raise SimulatedError(exception)


@register_opcode(Op.PUSH_EXC_INFO)
def _handle_push_exc_info(sim: Simulation, frame: SimulatedFrame, _: None) -> None:
    exception = frame.stack[-1]
    assert isinstance(exception, Instance)
    frame.stack.insert(-1, frame.handled_exception or NONE)
    frame.handled_exception = exception


@register_opcode(Op.POP_EXCEPT)
def _handle_pop_except(sim: Simulation, frame: SimulatedFrame, _: None) -> None:
    previous = frame.stack.pop()
    frame.handled_exception = previous if isinstance(previous, Instance) else None


@register_opcode(Op.MATCH_EXCEPTION)
def _handle_match_exception(sim: Simulation, frame: SimulatedFrame, _: None) -> None:
    frame.stack.append(wrap_bool(raising.is_caught_by(sim, *frame.pop_values(2))))


@register_opcode(Op.EXCEPTION_TRIPLE)
def _handle_exception_triple(sim: Simulation, frame: SimulatedFrame, _: None) -> None:
    builder, exception = sim.builder, frame.stack.pop()
    traceback = builder.require_field(exception, "__traceback__")
    frame.stack += [builder.wrap_by_identity(exception.cls), exception, traceback]


# Imports and patterns.


@register_opcode(Op.IMPORT_NAME)
def _handle_import_name(sim: Simulation, frame: SimulatedFrame, name: str) -> None:
    frame.stack.append(statements.import_name(sim, frame, name, *frame.pop_values(2)))


@register_opcode(Op.IMPORT_FROM)
def _handle_import_from(sim: Simulation, frame: SimulatedFrame, name: str) -> None:
    member = attributes.find_attribute(sim, frame.stack[-1], name)
    if member is None:
        raise make_unsupported_break(f"the first import of {name}", Hint.ONE_TIME)
    frame.stack.append(member)


@register_opcode(Op.MATCH_KIND)
def _handle_match_kind(sim: Simulation, frame: SimulatedFrame, flag: int) -> None:
    frame.stack.append(wrap_bool(statements.get_type_flags(sim, frame.stack[-1].cls) & flag))


@register_opcode(Op.MATCH_KEYS)
def _handle_match_keys(sim: Simulation, frame: SimulatedFrame, _: None) -> None:
    frame.stack.append(statements.match_keys(sim, *frame.stack[-2:]))


@register_opcode(Op.MATCH_CLASS)
def _handle_match_class(sim: Simulation, frame: SimulatedFrame, count: int) -> None:
    subject, cls, keywords = frame.pop_values(3)
    frame.stack.append(statements.match_class(sim, subject, cls, count, keywords))
