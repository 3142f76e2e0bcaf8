"""Builds the source of a function that makes one random call of an operator."""

import inspect
import math
import random
from typing import NamedTuple

import numpy as np
import paddle

from operator_walk.calls import CALLS
from operator_walk.sampler import Sampler, TensorSpec

KEYWORD_ALIASES = {"x": "input", "y": "other", "axis": "dim", "keepdim": "keepdims"}
SPECIFIC_ALIASES = {"paddle.bmm": {"y": "mat2"}, "paddle.dot": {"y": "tensor"}}
SPECIFIC_ALIASES["paddle.roll"] = {"axis": "dims"}


def set_item(x, index, value):
    x[index] = value
    return x


def stop_gradient(x):
    x.stop_gradient = True
    return x


def scale_floats(tensors):
    """Consume a result inside the graph, so that a view or an `out` is read by generated code."""
    tensors = tensors if isinstance(tensors, (list, tuple)) else [tensors]
    return [x * 2 for x in tensors if isinstance(x, paddle.Tensor) and x.is_floating_point()]


def differentiate_inside(outputs, inputs):
    outputs = [(y * y).sum() for y in outputs if not y.stop_gradient]
    return outputs and paddle.grad(outputs, inputs, create_graph=True, allow_unused=True)


SCOPE = {
    "paddle": paddle,
    "F": paddle.nn.functional,
    "C": paddle._C_ops,
    "inf": math.inf,
    "nan": math.nan,
    **{f.__name__: f for f in (set_item, stop_gradient, scale_floats, differentiate_inside)},
}


class Program(NamedTuple):
    lines: list[str]
    tensors: list[TensorSpec]
    derivative_order: int

    @property
    def source(self):
        header = f"def program({', '.join(map(repr, self.tensors))}):"
        return "\n    ".join([header, *self.lines])

    @property
    def differentiates_inside(self):
        return differentiate_inside.__name__ in self.lines[-1]

    def build_function(self):
        scope = dict(SCOPE)
        exec(self.source, scope)
        return scope["program"]

    def build_inputs(self):
        return [build_tensor(spec) for spec in self.tensors]

    def describe(self):
        lines = [f"{self.source}  # order {self.derivative_order}"]
        for spec in self.tensors:
            values = np.array2string(spec.values.ravel(), 200, 3, threshold=12, edgeitems=4)
            flags = f"{spec.layout}{', requires_grad' * spec.requires_grad}"
            lines.append(f"{spec}: {spec.values.dtype}{spec.shape}, {flags}: {values}")
        return "\n".join(lines)


def build_tensor(spec):
    if spec.layout == "transposed":
        tensor = paddle.to_tensor(spec.values.T.copy()).T
    elif spec.layout == "stepped":
        tensor = paddle.to_tensor(np.stack([np.ones_like(spec.values), spec.values], -1))[..., 1]
    elif spec.layout == "reversed":
        tensor = paddle.to_tensor(spec.values[::-1].copy())[::-1]
    else:
        tensor = paddle.to_tensor(spec.values)
    tensor.stop_gradient = not spec.requires_grad
    return tensor


def is_template(function):
    return "{" in function


def get_parameters(function):
    return inspect.signature(eval(function, SCOPE)).parameters


def format_call(sampler, function, arguments):
    """Pass a prefix of `arguments` by position, and the others by keyword or by its alias."""
    parameters = get_parameters(function)
    if "name" in parameters:
        arguments = arguments | {"name": sampler.choose(None, "label")}
    positional_count = sampler.choose(len(parameters), sampler.draw_integer(0, len(parameters)))
    aliases = KEYWORD_ALIASES | SPECIFIC_ALIASES.get(function, {}) if sampler.flip(0.15) else {}
    aliases = {name: alias for name, alias in aliases.items() if alias not in parameters}
    positional, keywords = [], []
    for index, (name, parameter) in enumerate(parameters.items()):
        value = arguments.get(name, parameter.default)
        if index < positional_count and parameter.kind is not parameter.KEYWORD_ONLY:
            positional.append(repr(value))
        elif repr(value) != repr(parameter.default) or (name in arguments and sampler.flip()):
            keywords.append(f"{aliases.get(name, name) if sampler.flip() else name}={value!r}")
    sampler.random.shuffle(keywords)
    return f"{function}({', '.join(positional + keywords)})"


def draw_out(sampler, call, lines):
    """Return a tensor for `out`: an input, an operand or a local, which `lines` then creates."""
    try:
        result = eval(call, SCOPE | {spec.name: build_tensor(spec) for spec in sampler.tensors})
        shape, dtype = list(result.shape), result.numpy().dtype.name
    except Exception:
        return None
    if sampler.flip(0.15):
        shape = sampler.draw_shape()
    if sampler.flip():
        creator = sampler.choose(
            "zeros({})", "zeros({})", "zeros_like(paddle.ones({}))", "ones({}).clone()"
        )
        lines.append(f"out = paddle.{creator.format(f'{shape}, {dtype!r}')}")
        return TensorSpec("out", np.zeros(shape, dtype))
    out = sampler.draw_tensor(shape, dtype)
    out.requires_grad &= sampler.flip(0.3)
    return out


def draw_program(operator, seed, min_order=0, max_order=2):
    sampler = Sampler(random.Random(f"{operator} {seed}"))
    sampler.derivative_order = min(max(sampler.derivative_order, min_order), max_order)
    if min_order:
        sampler.dtype = sampler.float_dtype
    function, generator = sampler.choose(*CALLS[operator])
    arguments, lines, out = generator(sampler), [], None
    if is_template(function):
        call = function.format(**{name: repr(value) for name, value in arguments.items()})
    else:
        module, _, name = function.rpartition(".")
        if hasattr(eval(module, SCOPE), f"{name}_") and sampler.flip(0.2):
            if set(arguments) <= set(get_parameters(f"{function}_")):
                function += "_"
        call = format_call(sampler, function, arguments)
        if "out" in get_parameters(function) and sampler.flip(0.3):
            out = draw_out(sampler, call, lines)
            call = format_call(sampler, function, arguments | {"out": out})
    differentiable = [spec for spec in sampler.tensors if spec.requires_grad]
    differentiates_inside = sampler.derivative_order == 2 and differentiable and sampler.flip()
    if differentiates_inside:
        lines.append(f"leaves = {differentiable}")
    # Generated code writes only to tensors that the graph created.
    clones = [spec for spec in sampler.tensors if sampler.flip(0.8 if "_(" in call else 0.15)]
    lines += [f"{spec} = {spec}.clone()" for spec in clones]
    lines += [f"result = {call}", f"scaled = scale_floats({out or 'result'})"]
    returned = ["result", "scaled", *map(repr, clones), *([repr(out)] if out else [])]
    if sampler.flip(0.05):
        returned = returned[2:] or ["None"]  # an unused call must still raise
    if differentiates_inside:
        returned.append("differentiate_inside(scaled, leaves)")
    lines.append(f"return {', '.join(returned)}")
    order = 1 if differentiates_inside else sampler.derivative_order
    return Program(lines, sampler.tensors, order)
