"""Binds a statement's arguments to the parameters of a decomposition or a shape rule.

Such a function takes an `OpContext`, and then exactly the parameters of Paddle's C function: Paddle
ignores one further positional argument, the `name`, so an extra parameter would receive it.

A parameter's type annotation decides the conversion. A tensor arrives as a node if the type
contains `Node`, and otherwise as the numbers that it is known to hold. A symbolic integer arrives
only if the type contains `Node` or `SymInt`. An argument of type `object` is not converted.
"""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Iterator
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from sot.backend.ops.op_def import Function, OpContext
from sot.ir.dtype import DType
from sot.ir.function_graph import Statement, Variable
from sot.ir.primitives import Node, PrimitiveGraph, Unsupported, require_supported
from sot.ir.pytree import find_variables, tree_leaves, tree_map
from sot.symbolic.expr import SymInt, is_symbolic

_KEYWORD_ALIASES = {
    "input": "x", "other": "y", "mat2": "y", "tensor": "y", "dim": "axis", "dims": "axis",
    "keepdims": "keepdim",
}  # fmt: skip
# By annotation. Paddle reads None as False; any other mismatch leaves the call opaque.
_ACCEPTED_TYPES: dict[object, tuple[type, ...]] = {
    Node: (Node,),
    bool: (bool, NoneType),
    int: (int,),
    float: (int, float),
    str: (str,),
    NoneType: (NoneType,),
}


class _Conversion(NamedTuple):
    accepts_nodes: bool
    accepts_symbols: bool
    accepted_types: tuple[type, ...]


@functools.cache
def _inspect_parameters(function: Function) -> tuple[inspect.Signature, dict[str, _Conversion]]:
    """Return the signature of `function`, and the conversion of each parameter that has one."""
    signature, annotations = inspect.signature(function), typing.get_type_hints(function)
    conversions = {}
    for name in list(signature.parameters)[1:]:
        if (annotation := annotations[name]) is not object:
            types = set(_flatten_annotation(annotation))
            accepted_types = _ACCEPTED_TYPES.get(annotation, (object,))
            conversions[name] = _Conversion(
                Node in types, Node in types or SymInt in types, accepted_types
            )
    return signature, conversions


def _flatten_annotation(annotation: object) -> Iterator[object]:
    yield annotation
    for argument in typing.get_args(annotation):
        yield from _flatten_annotation(argument)


def bind_arguments(
    function: Function, ctx: OpContext, statement: Statement, get_node: Callable[[Variable], Node]
) -> tuple[Any, ...]:
    """Return all positional arguments of `function` for `statement`, starting with `ctx`."""
    signature, conversions = _inspect_parameters(function)
    constants, metas = statement.constants, statement.metas

    def convert_to_node(leaf: Any) -> Any:
        if isinstance(leaf, np.floating):  # these promote differently from Python's floats
            operands = find_variables(statement.args)
            require_supported(all(metas[v].dtype.is_floating_point for v in operands))
        if type(leaf) is not Variable:
            return leaf.item() if isinstance(leaf, np.generic) else leaf
        if leaf in constants and leaf not in statement.written:
            return build_literal(ctx.graph, constants[leaf], metas[leaf].dtype)
        return get_node(leaf)

    def convert_to_number(leaf: Any) -> Any:
        if type(leaf) is not Variable:
            return leaf.tolist() if isinstance(leaf, np.generic | np.ndarray) else leaf
        require_supported(leaf in constants)
        return constants[leaf].item() if constants[leaf].size == 1 else constants[leaf].tolist()

    bound = _bind_signature(signature, ctx, statement)
    for name, argument in bound.arguments.items():
        if conversion := conversions.get(name):
            convert = convert_to_node if conversion.accepts_nodes else convert_to_number
            value = bound.arguments[name] = tree_map(convert, argument)
            require_supported(conversion.accepts_symbols or not is_symbolic(*tree_leaves(value)))
            require_supported(isinstance(value, conversion.accepted_types))
    bound.apply_defaults()
    return bound.args


def _bind_signature(
    signature: inspect.Signature, ctx: OpContext, statement: Statement
) -> inspect.BoundArguments:
    kwargs = {
        key if key in signature.parameters else _KEYWORD_ALIASES.get(key, key): argument
        for key, argument in statement.kwargs.items()
        if key != "name" and not (key == "out" and argument is None)
    }
    args = (ctx, *statement.args)
    if len(args) == len(signature.parameters) + 1 and isinstance(args[-1], str | None):
        args = args[:-1]  # the name, which public functions pass on unchanged
    try:
        return signature.bind(*args, **kwargs)
    except TypeError:
        raise Unsupported from None


def build_literal(graph: PrimitiveGraph, array: Any, dtype: DType | None = None) -> Node:
    """Return `array` as a table node. An array of symbolic integers needs an explicit `dtype`."""
    table = graph.add_table(array.ravel().tolist(), dtype or DType(array.dtype.name))
    return table.reshape(array.shape)


def to_list(numbers: Any) -> list[int]:
    """Return `numbers` as a list: a one-element tensor arrives as a number, even for a list."""
    return list(numbers) if isinstance(numbers, list | tuple) else [numbers]


def round_to_float32(number: float) -> float:
    """Return `number` as a kernel's C `float` parameter holds it, even for float64 tensors."""
    return float(np.float32(number))
