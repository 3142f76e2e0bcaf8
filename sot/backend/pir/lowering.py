"""Appends statements to the Paddle program that is being built.

Paddle's operators take a program's values as they take tensors, so a statement is lowered by
making its call again. Only the methods of a tensor, and a few operators, need rules.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from sot.backend.ops import get_op
from sot.backend.paddle_api import internals
from sot.backend.paddle_api.internals import StaticValue, static_ops
from sot.diagnostics.signals import reraise_if_signalled
from sot.ir.dtype import DType
from sot.ir.function_graph import UNKNOWN_META, Statement, Variable
from sot.ir.pytree import find_variables, get_operands, tree_leaves, tree_map

Values = dict[Variable, Any]

_COPY_METHODS = ("Tensor.clone", "Tensor.contiguous", "Tensor.data", "Tensor.detach")
_COMPARISONS = ("lt", "le", "eq", "ne", "gt", "ge")
FINER_THAN_FLOAT32 = {DType.INT32, DType.INT64, DType.FLOAT64, DType.COMPLEX128}
_LEGACY_OPTIONS = {
    "multiclass_nms3": """score_threshold nms_top_k keep_top_k nms_threshold normalized nms_eta
        background_label""",
    "matrix_nms": """score_threshold nms_top_k keep_top_k post_threshold use_gaussian
        gaussian_sigma background_label normalized""",
    "gelu": "approximate",
    "softmax": "axis",
}


class PirLoweringError(Exception):
    """A statement has no static form that equals eager's."""


def lower_statement(statement: Statement, values: Values) -> None:
    """Add the values of the statement's results to `values`, which has those of its operands."""
    name = statement.name
    if not values.keys() >= set(get_operands(statement)):
        raise PirLoweringError(f"{name} reads a result that a program does not have")
    args, kwargs = tree_map(
        lambda leaf: values[leaf] if type(leaf) is Variable else _convert_numpy_leaf(leaf, name),
        (statement.args, statement.kwargs),
    )
    function = _get_lowering(statement)
    try:
        result = function(*map(_convert_size_list, args), **kwargs)
    except Exception as error:
        reraise_if_signalled(error)
        raise PirLoweringError(f"Paddle has no static form of this {name}") from error
    expected, actual = tree_leaves(statement.result), tree_leaves(result)
    if len(expected) != len(actual):
        raise PirLoweringError(
            f"{name} has {len(actual)} results in a program, not {len(expected)}"
        )
    for variable, value in get_op(name).select_public_results(
        args, list(zip(expected, actual, strict=True))
    ):
        if type(variable) is Variable and variable not in values:
            _check_result(value, variable, statement)
            values[variable] = value


def _convert_numpy_leaf(leaf: Any, name: str) -> Any:
    """Return a NumPy `leaf` as a value if `name` is a tensor's method, or else as Python numbers:
    Paddle crashes on an array where it expects a number."""
    if isinstance(leaf, np.ndarray) and leaf.ndim and name.startswith("Tensor.__"):
        return paddle.assign(leaf)
    return leaf.tolist() if isinstance(leaf, (np.generic, np.ndarray)) else leaf


def _get_lowering(statement: Statement) -> Callable[..., Any]:
    name = statement.name
    owner, _, method = name.rpartition(".")
    function: Callable[..., Any] | None = None
    if name in _RULES:
        function = _RULES[name]
    elif get_op(name).has_scale_factors:
        function = functools.partial(_lower_interpolation, getattr(static_ops, name))
    elif name == "to_tensor" and _is_stack_of_values(statement):
        function = functools.partial(
            _stack_values, internals.get_paddle_dtype(statement.result.meta.dtype)
        )
    elif owner == "legacy" and method in _LEGACY_OPTIONS:
        function = functools.partial(_lower_legacy_operator, method)
    elif not owner:
        function = getattr(static_ops, name, None)
    elif owner == "Tensor" and method.startswith("__"):
        dtypes = {variable.meta.dtype for variable in find_variables(statement.args)}
        if method.strip("_") not in _COMPARISONS or len(dtypes) <= 1:
            function = getattr(StaticValue, method, None)
    if function is None:
        raise PirLoweringError(f"Paddle has no static form of {name}")
    return function


def _is_stack_of_values(statement: Statement) -> bool:
    """Return whether `statement`, a `to_tensor`, stacks values and records no gradient."""
    has_values = get_operands(statement) or _find_values(statement.args)
    return bool(has_values and statement.result.meta.stop_gradient)


def _find_values(data: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(data) if isinstance(leaf, StaticValue)]


def _lower_linear(x: Any, weight: Any, bias: Any = None, transposes: bool = False) -> Any:
    """Lower `linear` to the two operators that every reader of a saved program supports."""
    product = static_ops.matmul(x, weight, False, transposes)
    return product if bias is None else static_ops.add(product, bias)


def _lower_interpolation(operator: Callable[..., Any], x: Any, *args: Any) -> Any:
    """Lower an interpolation, whose computed sizes use another parameter than constant ones."""
    size_tensor, size_tensors, scale, layout, *sizes = args[:7]
    if not _find_values(sizes):
        return operator(x, size_tensor, size_tensors, scale, layout, *sizes, *args[7:])
    spatial_sizes = sizes[2 - x.ndim :]
    size_tensors = [convert_to_value(size, "int32").reshape([1]) for size in spatial_sizes]
    sizes = [size if type(size) is int else -1 for size in sizes]
    result = operator(x, size_tensor, size_tensors, scale, layout, *sizes, *args[7:])
    return declare_sizes(
        result, x, dict(enumerate(spatial_sizes, 1 if layout.endswith("C") else 2))
    )


def _stack_values(dtype: Any, data: Any, *_: Any, **__: Any) -> Any:
    if isinstance(data, (list, tuple)):
        return paddle.stack([_stack_values(dtype, item) for item in data])
    return static_ops.assign(convert_to_value(data, dtype))


def convert_to_value(number: Any, dtype: Any) -> Any:
    """Return `number`, a Python number or a value, as a value of `dtype`."""
    if isinstance(number, StaticValue):
        return number.astype(dtype)
    return paddle.full([], number, dtype)


def _lower_legacy_operator(name: str, *args: Any) -> Any:
    """Lower the legacy operator `name`, whose `args` are tensors and then names and values."""
    count = next((index for index, arg in enumerate(args) if type(arg) is str), len(args))
    options = dict(zip(args[count::2], args[count + 1 :: 2], strict=True))
    ordered = [options[key] for key in _LEGACY_OPTIONS[name].split()]
    return getattr(static_ops, name)(*args[:count], *ordered)


def _lower_pow(x: Any, exponent: Any, **options: Any) -> Any:
    """Lower `pow`, whose static form takes no tensor as `exponent`."""
    if isinstance(exponent, StaticValue):
        return static_ops.elementwise_pow(x, exponent.astype(x.dtype), **options)
    return static_ops.pow(x, exponent, **options)


def _lower_expand_as(x: Any, y: Any, *options: Any) -> Any:
    """Lower `expand_as`, whose static kernel leaves -1 in the shape of an empty result."""
    if not isinstance(y, StaticValue) or min(y.shape, default=0) >= 0:
        return static_ops.expand_as(x, y, *options)
    return static_ops.expand(x, paddle.shape(y))


def _lower_topk(x: Any, k: Any, axis: int, *options: Any, out: None = None) -> Any:
    results = static_ops.topk(x, k, axis, *options)
    if min(x.shape, default=0) >= 0 and type(k) is int:
        return results
    return [declare_sizes(result, x, {axis: k}) for result in results]


def declare_sizes(value: Any, reference: Any, sizes: dict[int, Any]) -> Any:
    """Return `value` reshaped to its own shape: that of `reference`, but for `sizes` by axis.

    A static kernel that takes a size as an operand leaves -1 for it in an empty result.
    """
    reference_shape = paddle.shape(reference)
    shape = [
        size if size >= 0 else reference_shape[axis] for axis, size in enumerate(reference.shape)
    ]
    for axis, size in sizes.items():
        shape[axis] = size if type(size) is int else convert_to_value(size, "int64").reshape([])
    return static_ops.reshape(value, _convert_size_list(shape))


def _lower_set_item(x: Any, index: tuple[Any, ...], value: Any) -> Any:
    """Lower `x[index] = value`. The static kernel rejects an empty `value` unless `x` is empty, so
    one element replaces a `value` that may be."""
    is_sliced = [type(part) is slice and not (part.start is part.stop is None) for part in index]
    if any(is_sliced) and isinstance(value, StaticValue) and -1 in value.shape[not is_sliced[0] :]:
        count, shape = value.numel(), paddle.shape(value)
        padded = paddle.concat([value.flatten(), paddle.zeros([1], value.dtype)])
        shape = paddle.where(count > 0, shape, paddle.ones_like(shape))
        value = padded[: count.clip(1)].reshape([shape[axis] for axis in range(value.ndim)])
    return paddle.static.setitem(x, index, value)


def _lower_repeat_interleave(x: Any, repeats: Any, axis: int, *options: Any) -> Any:
    """Lower `repeat_interleave`, which takes a computed count only as one for each element."""
    if not isinstance(repeats, StaticValue):
        return static_ops.repeat_interleave(x, repeats, axis, *options)
    counts = repeats.expand([paddle.shape(x)[axis]])
    return static_ops.repeat_interleave_with_tensor_index(x, counts, axis, *options)


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_COPY_METHODS, static_ops.assign),
    **dict.fromkeys(("linear", "linear_v2"), _lower_linear),
    "Tensor.__getitem__": lambda value, index: value[index],
    "Tensor.__setitem__": _lower_set_item,
    "unique": lambda *args: static_ops.unique(*args, True),  # sorted, as in eager
    "expand_as": _lower_expand_as,
    "pow": _lower_pow,
    "repeat_interleave": _lower_repeat_interleave,
    "topk": _lower_topk,
    "view_shape": static_ops.reshape,
}


def _convert_size_list(argument: Any) -> Any:
    """Return `argument` with a value for each integer, if it is a list that mixes the two."""
    if type(argument) not in (list, tuple):
        return argument
    types = set(map(type, argument))
    if types != {int, StaticValue}:
        return argument
    return [convert_to_value(size, "int64") if type(size) is int else size for size in argument]


def preserves_scalar_precision(statement: Statement) -> bool:
    """Return whether a program keeps the precision of the numbers in `statement`. It stores many
    as float32, and divides by multiplying."""
    data = tree_leaves((statement.args, statement.kwargs))
    if any(isinstance(leaf, (complex, np.generic, np.ndarray)) for leaf in data):
        return False
    if any(type(leaf) is float and repr(leaf) == "-0.0" for leaf in data):
        return False  # a program merges the two zeros
    dtypes = {variable.meta.dtype for variable in statement.metas}
    if get_op(statement.name).is_view or dtypes.isdisjoint(FINER_THAN_FLOAT32):
        return True
    numbers = [leaf for leaf in data if type(leaf) in (int, float)]
    results = {variable.meta.dtype for variable in find_variables(statement.result)}
    with np.errstate(over="ignore"):
        is_rounded = any(float(np.float32(number)) != number for number in numbers)
    divides = (
        get_op(statement.name).is_quotient
        and numbers
        and results & {DType.FLOAT64, DType.COMPLEX128}
    )
    return not (is_rounded or divides)


def _check_result(value: Any, variable: Variable, statement: Statement) -> None:
    """Check `value` against eager's metadata of `variable`, and set its `stop_gradient`."""
    if variable.meta is UNKNOWN_META:  # a workspace
        return
    meta = statement.metas[variable]
    if not isinstance(value, StaticValue) or not value.is_dense_tensor_type():
        raise PirLoweringError(f"{statement.name} gives no dense tensor in a program")
    has_same_shape = meta is UNKNOWN_META or (
        len(value.shape) == len(meta.shape)
        and all(size in (-1, known) for size, known in zip(value.shape, meta.shape, strict=True))
    )
    if not has_same_shape or value.dtype != internals.get_paddle_dtype(variable.meta.dtype):
        raise PirLoweringError(
            f"{statement.name} gives {value.dtype} {list(value.shape)} in a program, "
            f"and {variable.meta.dtype} {list(variable.meta.shape)} in eager"
        )
    value.stop_gradient = (variable.meta if meta is UNKNOWN_META else meta).stop_gradient
