"""For each operator that has a decomposition: the calls that reach it, and their arguments.

A generator takes a `Sampler`, and returns an argument for each parameter of Paddle's signature.
"""

import math
from collections import defaultdict

import numpy as np

CALLS = defaultdict(list)  # by operator: pairs of a function's name or a template, and a generator


def register(functions="", **templates):
    """`functions` holds words such as "F.relu", or "operator=function" if the names differ."""

    def add_generator(generator):
        for word in functions.split():
            operator, _, function = word.rpartition("=")
            function = function if "." in function else f"paddle.{function}"
            CALLS[operator or function.rpartition(".")[2]].append((function, generator))
        for method, template in templates.items():
            CALLS[f"Tensor.{method}"].append((template, generator))
        return generator

    return add_generator


# Element-wise operators.


@register(
    """expm1 log log1p tanh erf sin cos tan asin acos atan sinh cosh asinh acosh atanh floor ceil
    abs exp sqrt rsqrt reciprocal square log2 log10 logical_not isnan isinf isfinite sign sigmoid
    F.relu F.relu6 F.swish F.hardswish logsigmoid=F.log_sigmoid F.softsign F.mish numel
    tanh_shrink=F.tanhshrink""",
    clone="{x}.clone()",
    contiguous="{x}.clone().T.contiguous()",
    detach="{x}.detach() * 2",
    data="{x}.data * 2",
    stop_gradient="stop_gradient({x} * 2)",
)
def draw_unary(s):
    s.is_elementwise = True
    return {"x": s.draw_tensor()}


def register_unary(function, **attributes):
    @register(function)
    def draw_arguments(s):
        return draw_unary(s) | {
            name: s.choose(*options) if options else s.draw_float()
            for name, options in attributes.items()
        }


register("assign")(lambda s: draw_unary(s) | {"output": None})
register("trunc")(lambda s: {"input": draw_unary(s)["x"]})
register("shape64=shape")(lambda s: {"input": s.draw_tensor()})
register("shape=C.shape({x})")(draw_unary)
register_unary("round", decimals=(0, 0, 0, 1, -1))
register_unary("stanh", scale_a=(), scale_b=())
register_unary("logit", eps=(None, 0.0, 1e-6, 0.1, 0.5, 0.7, -0.3))
register_unary("F.silu", inplace=(False, False, True))
register_unary("F.gelu", approximate=(False, True, "tanh", "none"))
register_unary("F.hardsigmoid", slope=(), offset=())
register_unary("F.hardtanh", min=(), max=())
register_unary("F.leaky_relu", negative_slope=())
register_unary("F.elu F.celu", alpha=())
register_unary("F.selu", scale=(1.05, 2.0), alpha=(0.0, 0.3, 1.67))
register_unary("F.softplus", beta=(), threshold=(20, 0.1, 0, -1.0, 2))
register_unary("F.hardshrink F.softshrink", threshold=())
register_unary("F.thresholded_relu", threshold=(), value=())
register_unary(
    "F.dropout",
    p=(0.3, 0.5, 1.0),
    axis=(None,),
    training=(False, False, True),
    inplace=(False,),
    mode=("upscale_in_train", "downscale_in_infer"),
)


@register(
    """multiply floor_divide remainder elementwise_pow=pow fmax fmin maximum minimum atan2 equal
    not_equal less_than less_equal greater_than greater_equal logical_and logical_or logical_xor"""
)
def draw_binary(s):
    s.is_elementwise = True
    if s.flip(0.2):
        s.dtype = s.choose("int32", "int64")
    shape = s.draw_shape()
    x = s.draw_tensor(s.draw_broadcastable_shape(shape))
    y = s.draw_tensor(s.draw_broadcastable_shape(shape), s.draw_dtype() if s.flip(0.15) else None)
    return {"x": x, "y": y}


@register("bitwise_and bitwise_or bitwise_xor")
def draw_bitwise(s):
    s.dtype = s.choose("bool", "uint8", "int8", "int16", "int32", "int64")
    return draw_binary(s)


register("bitwise_not")(lambda s: {"x": draw_bitwise(s)["x"]})
register("add subtract")(lambda s: draw_binary(s) | {"alpha": s.choose(1, 1, 2, -0.5)})
register("divide")(
    lambda s: draw_binary(s) | {"rounding_mode": s.choose(None, None, "trunc", "floor")}
)
ARITHMETIC = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
}  # fmt: skip
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


@register(
    "pow", **{f"__r{name}__": f"({{y}}) {symbol} {{x}}" for name, symbol in ARITHMETIC.items()}
)
def draw_tensor_and_number(s):
    if s.flip(0.2):
        s.dtype = s.choose("int32", "int64")
    return draw_unary(s) | {"y": s.draw_number()}


register(
    **{
        f"__{name}__": f"{{x}} {symbol} {{y}}"
        for name, symbol in (ARITHMETIC | COMPARISONS).items()
    }
)(lambda s: draw_binary(s) if s.flip(0.4) else draw_tensor_and_number(s))


@register("floor_divide", __floordiv__="{x} // {y}", __rfloordiv__="7 // {y}")
def draw_integer_division(s):
    s.dtype, s.distribution = s.choose("int32", "int64"), "normal"
    return draw_binary(s)


register("elementwise_pow=C.elementwise_pow({x},{y})")(draw_binary)


def draw_number_or_tensor(s):
    return s.draw_scalar_tensor(s.draw_float()) if s.flip(0.15) else s.draw_number()


@register("scale")
def draw_scale(s):
    options = {"bias": s.draw_number(), "bias_after_scale": s.flip(), "act": None}
    return draw_unary(s) | {"scale": draw_number_or_tensor(s), **options}


@register("clip")
def draw_clip(s):
    low, high = sorted([s.draw_number(), s.draw_number()])
    return draw_unary(s) | {"min": s.choose(None, low, low), "max": s.choose(None, high, high)}


register("cast")(lambda s: draw_unary(s) | {"dtype": s.draw_dtype()})


@register("where")
def draw_where(s):
    operands = draw_binary(s)
    shape = s.draw_broadcastable_shape(operands["x"].shape)
    if s.flip(0.3):
        operands[s.choose("x", "y")] = s.draw_number()
    return {"condition": s.draw_tensor(shape, "bool"), **operands}


@register("masked_fill")
def draw_masked_fill(s):
    x = draw_unary(s)["x"]
    mask = s.draw_tensor(s.draw_broadcastable_shape(x.shape), "bool")
    value = s.draw_tensor(s.choose([], [1], x.shape)) if s.flip() else s.draw_number()
    return {"x": x, "mask": mask, "value": value}


@register("lerp")
def draw_lerp(s):
    shape = s.draw_shape()
    x, y, weight = (s.draw_floats(s.draw_broadcastable_shape(shape)) for _ in range(3))
    return {"x": x, "y": y, "weight": weight if s.flip() else s.draw_float()}


@register("add_n")
def draw_add_n(s):
    shape = s.draw_shape()
    return {"inputs": [s.draw_tensor(shape) for _ in range(s.draw_integer(1, 4))]}


@register("F.prelu")
def draw_prelu(s):
    x, data_format = s.draw_floats(s.draw_shape(2, 4)), s.choose("NCHW", "NHWC", "NC", "NLC")
    channel_count = x.shape[1 if data_format[1] == "C" else -1]
    weight = s.draw_floats([s.choose(1, channel_count)])
    return {"x": x, "weight": weight, "data_format": data_format}


@register("F.swiglu")
def draw_swiglu(s):
    shape = [*s.draw_shape(0, 2), 2 * s.draw_size()]
    return {"x": s.draw_floats(shape), "y": s.draw_optional_floats(shape)}


# Creation.


def draw_creation_options(s):
    return {"dtype": s.choose(None, s.draw_dtype()), "requires_grad": s.flip(0.1)}


@register("full")
def draw_full(s):
    shape = [*s.draw_shape(0, 2), s.choose(1, 70)]
    return {"shape": shape, "fill_value": draw_number_or_tensor(s)} | draw_creation_options(s)


@register("full_like")
def draw_full_like(s):
    x = s.draw_tensor([*s.draw_shape(0, 2), s.choose(1, 70)])
    return {"x": x, "fill_value": draw_number_or_tensor(s)} | draw_creation_options(s)


register("fill={x}.clone().fill_({y})")(draw_tensor_and_number)


@register("arange")
def draw_arange(s):
    start, step = s.choose(0, -3, 5, 0.5, 2.0, 2**24), s.choose(1, 2, -1, -3, 0.5, 2.0)
    bounds = {"start": start, "end": start + step * s.choose(0, 1, 70, 70.5), "step": step}
    return bounds | draw_creation_options(s)


@register("eye")
def draw_eye(s):
    sizes = {"num_rows": s.choose(0, 1, 9, 70), "num_columns": s.choose(None, 0, 1, 11)}
    return sizes | draw_creation_options(s)


@register("tril triu")
def draw_triangle(s):
    return {"x": s.draw_tensor(s.draw_shape(2, 4)), "diagonal": s.choose(0, 1, -1, 3, -20, 20)}


@register("F.one_hot")
def draw_one_hot(s):
    count = s.draw_size()
    return {"x": s.draw_indices(s.draw_shape(), count), "num_classes": s.choose(count, count, -1)}


# Indexing.


def draw_tensor_and_axis(s, min_rank=1):
    x = s.draw_tensor(s.draw_shape(min_rank))
    return x, s.draw_axis(x.ndim)


def resize_axis(shape, axis, size):
    shape = list(shape)
    shape[axis] = size
    return shape


def draw_subscript(s, shape):
    parts, kinds = [], ("integer", "slice", "slice", "slice", *s.choose((), ("tensor", "list")))
    margin = -1 if "list" in kinds else 1  # beside an array, Paddle reads past a slice's bounds
    for size in shape[: s.draw_integer(1, len(shape))]:
        kind = s.choose(*kinds)
        if kind == "integer":
            parts.append(s.draw_axis(size))
        elif kind == "slice":
            limit = max(size + margin, 0)
            bounds = (s.choose(None, s.draw_integer(-limit, limit)) for _ in range(2))
            parts.append(slice(*bounds, s.choose(None, None, 1, 2, 3, -1, -2)))
        elif kind == "tensor":
            parts.append(s.draw_indices(s.choose([], [1], [3], [2, 1]), size))
        else:
            parts.append([s.draw_axis(size) for _ in range(s.choose(1, 3))])
    if s.flip(0.25) and "list" not in kinds:  # None before an array also reads out of bounds
        parts.insert(s.draw_integer(0, len(parts)), None)
    return (*parts, ...) if s.flip(0.2) else tuple(parts)


@register(__getitem__="{x}[{index}]")
def draw_getitem(s):
    x = s.draw_tensor(s.draw_shape(1))
    return {"x": x, "index": draw_subscript(s, x.shape)}


@register(__setitem__="set_item({x}.clone(), {index}, {value})")
def draw_setitem(s):
    x = s.draw_tensor(s.draw_shape(1))
    if s.flip(0.25):
        mask = s.draw_tensor(x.shape[: s.draw_integer(1, x.ndim)], "bool")
        return {"x": x, "index": mask, "value": draw_number_or_tensor(s)}
    index = draw_subscript(s, x.shape)
    try:
        shape = x.values[tuple(getattr(part, "values", part) for part in index)].shape
    except IndexError:
        shape = ()
    dtype = s.draw_dtype() if s.flip(0.2) else None
    value = s.draw_tensor(s.draw_broadcastable_shape(shape), dtype) if s.flip() else s.draw_number()
    return {"x": x, "index": index, "value": value}


def draw_bounds(s, x):
    axes = s.draw_axis_list(x.ndim) or [0]
    starts, ends = s.draw_integers(len(axes), -6, 2), s.draw_integers(len(axes), -2, 11)
    return {"axes": axes, "starts": starts, "ends": ends}


@register("slice")
def draw_slice(s):
    x = s.draw_tensor(s.draw_shape(1))
    return {"input": x} | draw_bounds(s, x)


@register("strided_slice")
def draw_strided_slice(s):
    x = s.draw_tensor(s.draw_shape(1))
    bounds = draw_bounds(s, x)
    return {"x": x, **bounds, "strides": [s.choose(1, 1, 2, 3, -1) for _ in bounds["axes"]]}


@register("F.embedding")
def draw_embedding(s):
    weight = s.draw_floats(s.draw_shape(2, 2))
    x = s.draw_indices(s.draw_shape(), weight.shape[0])
    x.values[x.values == -1] = 0  # Paddle takes -1 for "no padding", and reads out of bounds
    is_in_range = np.all(x.values >= 0)  # with `padding_idx`, Paddle reads out of bounds
    return {
        "x": x,
        "weight": weight,
        "padding_idx": s.choose(None, s.draw_axis(weight.shape[0])) if is_in_range else None,
        "max_norm": 1.0 if s.flip(0.1) else None,
        "norm_type": s.choose(1.0, 2.0),
        "sparse": s.flip(0.1),
        "scale_grad_by_freq": s.flip(0.1),
    }


@register("gather")
def draw_gather(s):
    x, axis = draw_tensor_and_axis(s)
    shape = s.choose([], [s.draw_size(), 1]) if s.flip(0.25) else [s.draw_size()]
    return {"x": x, "index": s.draw_indices(shape, x.shape[axis]), "axis": axis}


@register("index_select")
def draw_index_select(s):
    arguments = draw_gather(s)
    if s.derivative_order:  # eager's gradient writes out of bounds for a negative index
        arguments["index"].values %= max(arguments["x"].shape[arguments["axis"]], 1)
    return arguments


@register("gather_nd")
def draw_gather_nd(s):
    x = s.draw_tensor(s.draw_shape(1))
    depth = s.draw_integer(1, x.ndim)
    return {"x": x, "index": s.draw_indices([*s.draw_shape(0, 2), depth], min(x.shape[:depth]))}


@register("scatter_nd_add")
def draw_scatter_nd_add(s):
    arguments = draw_gather_nd(s)
    *shape, depth = arguments["index"].shape
    return arguments | {"updates": s.draw_tensor(shape + arguments["x"].shape[depth:])}


@register("take_along_axis")
def draw_take_along_axis(s):
    x, axis = draw_tensor_and_axis(s)
    shape = [size if s.flip(0.8) else 1 for size in x.shape]
    indices = s.draw_indices(resize_axis(shape, axis, s.draw_size()), x.shape[axis])
    return {"arr": x, "indices": indices, "axis": axis, "broadcast": s.flip()}


@register("put_along_axis")
def draw_put_along_axis(s):
    arguments = draw_take_along_axis(s)
    return arguments | {
        "values": s.draw_tensor(arguments["indices"].shape) if s.flip(0.8) else s.draw_float(),
        "reduce": s.choose("assign", "assign", "add", "add", "mul", "amax"),
        "include_self": s.flip(0.85),
    }


@register("index_sample")
def draw_index_sample(s):
    x = s.draw_tensor(s.draw_shape(2, 2))
    return {"x": x, "index": s.draw_indices([x.shape[0], s.draw_size()], x.shape[1])}


@register("index_add")
def draw_index_add(s):
    x, axis = draw_tensor_and_axis(s)
    count = s.choose(x.shape[axis], s.draw_size())
    index, value = s.draw_indices([count], x.shape[axis]), resize_axis(x.shape, axis, count)
    options = {"axis": axis, "alpha": s.choose(1, 1, 2)}
    return {"x": x, "index": index, "value": s.draw_tensor(value), **options}


@register("scatter")
def draw_scatter(s):
    x = s.draw_tensor(s.draw_shape(1))
    count = s.choose(x.shape[0], s.draw_size())
    index = s.draw_indices(s.choose([count], [count, 1]), x.shape[0])
    updates = s.draw_tensor([count, *x.shape[1:]])
    return {"x": x, "index": index, "updates": updates, "overwrite": s.flip()}


# Contractions.


@register("matmul")
def draw_matmul(s):
    batch, (m, n, k) = s.draw_shape(0, 2), s.draw_shape(3, 3)
    if s.flip(0.3):
        m = n = k
    transposes = {"transpose_x": s.flip(), "transpose_y": s.flip()}
    x, y = (
        s.draw_tensor([k] if s.flip(0.15) else s.draw_broadcastable_shape(batch) + shape[::step])
        for shape, step in zip(([m, k], [k, n]), (1 - 2 * t for t in transposes.values()))
    )
    return {"x": x, "y": y, **transposes}


def draw_factors(s, batch_rank):
    batch, (m, n, k) = s.draw_shape(batch_rank, batch_rank), s.draw_shape(3, 3)
    m = s.choose(m, k)
    return {"x": s.draw_floats([*batch, m, k]), "y": s.draw_floats([*batch, k, n])}


register("bmm")(lambda s: draw_factors(s, 1))
register(__matmul__="{x} @ {y}")(lambda s: draw_factors(s, s.draw_integer(0, 2)))


@register("mv")
def draw_mv(s):
    x = s.draw_floats(s.draw_shape(2, 2))
    return {"x": x, "vec": s.draw_floats(x.shape[1:])}


@register("F.linear linear_v2=C.linear_v2({x},{weight},{bias},False)")
def draw_linear(s):
    x, n = s.draw_floats(s.draw_shape(1)), s.draw_size()
    weight = s.draw_floats([x.shape[-1], n])
    return {"x": x, "weight": weight, "bias": s.draw_floats(s.choose([n], [n], [1]))}


def draw_addmm(s, batch_rank):
    factors = draw_factors(s, batch_rank)
    shape = s.draw_broadcastable_shape(factors["x"].shape[:-1] + factors["y"].shape[-1:])
    scales = {"beta": s.draw_float(), "alpha": s.draw_float()}
    return {"input": s.draw_floats(shape), **factors, **scales}


register("addmm")(lambda s: draw_addmm(s, 0))
register("baddbmm")(lambda s: draw_addmm(s, 1))


@register("dot")
def draw_dot(s):
    shape = s.draw_shape(1, 2)
    return {"x": s.draw_tensor(shape), "y": s.draw_tensor(shape)}


@register("einsum=paddle.einsum({equation},*{operands})")
def draw_einsum(s):
    sizes = {label: s.draw_size() for label in "ijkl"}
    terms = [s.random.sample("ijkl", s.draw_integer(1, 3)) for _ in range(s.choose(1, 2, 2))]
    labels = sorted({label for term in terms for label in term})
    result = "".join(s.random.sample(labels, s.draw_integer(0, len(labels))))
    equation = ",".join(map("".join, terms)) + (f"->{result}" if s.flip(0.8) else "")
    return {"equation": equation, "operands": [s.draw_floats(map(sizes.get, t)) for t in terms]}


# Reductions.


@register("all any logsumexp")
def draw_reduction(s):
    x = s.draw_tensor()
    return {"x": x, "axis": s.draw_axes(x.ndim), "keepdim": s.flip()}


@register("max min amax amin")
def draw_extremum(s):
    s.allows_empty = False  # Paddle leaves the result uninitialized
    return draw_reduction(s)


@register("sum prod mean")
def draw_typed_reduction(s):
    return draw_reduction(s) | {"dtype": s.choose(None, None, s.dtype, s.draw_dtype())}


register("sum=paddle.sum({x},{axis},{keepdim},{dtype})")(draw_typed_reduction)
register("mean_all=C.mean_all({x})")(lambda s: {"x": s.draw_floats()})


@register("p_norm=paddle.linalg.vector_norm")
def draw_vector_norm(s):
    s.dtype = s.float_dtype
    options = {"p": s.choose(1, 2, 2.0, 1.0, 3, math.inf), "dtype": s.choose(None, "float64")}
    return draw_reduction(s) | options


@register("frobenius_norm=paddle.linalg.matrix_norm")
def draw_matrix_norm(s):
    x = s.draw_floats(s.draw_shape(2, 4))
    return {"x": x, "p": "fro", "axis": s.random.sample(range(x.ndim), 2), "keepdim": s.flip()}


@register("argmax argmin")
def draw_argmax(s):
    s.allows_empty = False  # Paddle leaves the result uninitialized
    x, axis = draw_tensor_and_axis(s, 0)
    options = {"keepdim": s.flip(), "dtype": s.choose("int32", "int64")}
    return {"x": x, "axis": s.choose(None, axis, axis), **options}


@register("F.softmax F.log_softmax")
def draw_softmax(s):
    x = s.draw_floats()
    return {"x": x, "axis": s.draw_axis(x.ndim), "dtype": s.choose(None, None, "float64")}


@register("cumsum")
def draw_cumsum(s):
    x, axis = draw_tensor_and_axis(s, 0)
    return {"x": x, "axis": s.choose(None, axis), "dtype": s.choose(None, None, s.draw_dtype())}


# Losses.


def draw_reduction_name(s):
    return s.choose("none", "mean", "sum")


@register("bce_loss=F.binary_cross_entropy")
def draw_bce(s):
    shape = s.draw_shape()
    operands = {"input": s.draw_probabilities(shape), "label": s.draw_probabilities(shape)}
    return operands | {"weight": s.draw_optional_floats(shape), "reduction": draw_reduction_name(s)}


@register("sigmoid_cross_entropy_with_logits=F.binary_cross_entropy_with_logits")
def draw_bce_with_logits(s):
    shape = s.draw_shape()
    return {
        "logit": s.draw_floats(shape),
        "label": s.draw_probabilities(shape),
        "weight": s.draw_optional_floats(shape),
        "reduction": draw_reduction_name(s),
        "pos_weight": s.draw_floats(shape) if s.flip(0.2) else None,
    }


def draw_loss_operands(s):
    shape = s.draw_shape()
    operands = {"input": s.draw_floats(shape), "label": s.draw_floats(shape)}
    return operands | {"reduction": draw_reduction_name(s)}


register("huber_loss=F.smooth_l1_loss")(
    lambda s: draw_loss_operands(s) | {"delta": s.draw_float(), "is_huber": s.flip()}
)
register("kldiv_loss=F.kl_div")(lambda s: draw_loss_operands(s) | {"log_target": s.flip()})


@register("F.label_smooth")
def draw_label_smooth(s):
    label = s.draw_floats(s.draw_shape(1))
    prior = s.draw_floats([1, label.shape[-1]]) if s.flip(0.2) else None
    return {"label": label, "prior_dist": prior, "epsilon": s.choose(0.0, 0.1, 0.3, 1.0)}


@register("F.nll_loss")
def draw_nll_loss(s):
    x, reduction = s.draw_floats(s.draw_shape(2, 4)), draw_reduction_name(s)
    return {
        "input": x,
        "label": s.draw_indices(x.shape[:1] + x.shape[2:], x.shape[1], "int64"),
        "weight": s.draw_floats(x.shape[1:2]) if s.flip(0.2) else None,
        # Paddle's kernel writes past the end of a reduced result for each label that it ignores.
        "ignore_index": s.choose(-100, 0, 1) if reduction == "none" else -100,
        "reduction": reduction,
    }


@register("cross_entropy_with_softmax=F.cross_entropy")
def draw_cross_entropy(s):
    x, is_soft = s.draw_floats(s.draw_shape(1)), s.flip(0.4)
    axis = s.choose(-1, s.draw_axis(x.ndim))
    if is_soft:
        label = s.draw_probabilities(x.shape)
    else:
        label = s.draw_indices(resize_axis(x.shape, axis, 1), x.shape[axis])
    return {
        "input": x,
        "label": label,
        "weight": s.draw_probabilities([x.shape[axis]]) if s.flip(0.2) else None,
        "ignore_index": -100 if is_soft else s.choose(-100, 0, 1, -1),
        "reduction": draw_reduction_name(s),
        "soft_label": is_soft,
        "axis": axis,
        "use_softmax": s.flip(0.9),
        "label_smoothing": s.choose(0.0, 0.0, 0.1),
    }


# Data movement.


def draw_new_shape(s, x):
    shape = s.random.sample(x.shape, x.ndim) + [1] * s.flip()
    return resize_axis(shape, 0, s.choose(-1, -1, 0, shape[0])) if shape else shape


@register("reshape view_shape={x}.view({shape})")
def draw_reshape(s):
    x = s.draw_tensor()
    return {"x": x, "shape": draw_new_shape(s, x)}


@register("flatten")
def draw_flatten(s):
    x, axis = draw_tensor_and_axis(s, 0)
    return {"x": x, "start_axis": axis, "stop_axis": s.choose(-1, s.draw_axis(x.ndim))}


@register("squeeze flip")
def draw_tensor_and_axes(s):
    x = s.draw_tensor()
    axes = [s.draw_axis(x.ndim), s.draw_axis(x.ndim)]  # may repeat an axis
    return {"x": x, "axis": axes if s.flip(0.25) else s.draw_axes(x.ndim)}


@register("unsqueeze")
def draw_unsqueeze(s):
    x = s.draw_tensor()
    axes = [s.draw_axis(x.ndim + 1), s.draw_axis(x.ndim + 1)]
    return {"x": x, "axis": s.choose(axes, axes[0])}


@register("transpose")
def draw_transpose(s):
    x = s.draw_tensor(s.draw_shape(0, 4))
    axes = s.random.sample(range(x.ndim), x.ndim)
    return {"x": x, "perm": [axis - x.ndim * s.flip(0.2) for axis in axes]}


@register("expand")
def draw_expand(s):
    shape = s.draw_shape()
    x = s.draw_tensor(s.draw_broadcastable_shape(shape))
    return {"x": x, "shape": [-1 if s.flip(0.15) else size for size in shape]}


@register("expand_as")
def draw_expand_as(s):
    y = s.draw_tensor()
    return {"x": s.draw_tensor(s.draw_broadcastable_shape(y.shape)), "y": y}


@register("broadcast_tensors")
def draw_broadcast_tensors(s):
    shape = s.draw_shape()
    return {"input": [s.draw_tensor(s.draw_broadcastable_shape(shape)) for _ in range(3)]}


register("meshgrid=paddle.meshgrid(*{operands})")(
    lambda s: {"operands": [s.draw_tensor(s.draw_shape(0, 1)) for _ in range(s.choose(1, 2, 3))]}
)
register("tile")(
    lambda s: {"x": s.draw_tensor(), "repeat_times": s.draw_integers(s.choose(0, 1, 2, 4), 1, 3)}
)


@register("repeat_interleave")
def draw_repeat_interleave(s):
    (x, axis), repeats = draw_tensor_and_axis(s), s.draw_integer(1, 3)
    # Paddle trusts `output_size`, and writes past the end of a result that is too small.
    axis, size = s.choose((None, None), (axis, None), (axis, x.shape[axis] * repeats))
    return {"x": x, "repeats": repeats, "axis": axis, "output_size": size}


@register("concat")
def draw_concat(s):
    x, axis = draw_tensor_and_axis(s)
    shapes = (resize_axis(x.shape, axis, s.draw_size()) for _ in range(s.draw_integer(0, 2)))
    return {"x": [x, *map(s.draw_tensor, shapes)], "axis": axis}


@register("stack")
def draw_stack(s):
    x = s.draw_tensor()
    others = [s.draw_tensor(x.shape) for _ in range(s.draw_integer(0, 2))]
    return {"x": [x, *others], "axis": s.draw_axis(x.ndim + 1)}


@register("split")
def draw_split(s):
    x, axis = draw_tensor_and_axis(s)
    first = s.draw_integer(0, x.shape[axis])
    sections = [first, s.choose(-1, x.shape[axis] - first)]
    return {"x": x, "num_or_sections": s.random.sample(sections, 2), "axis": axis}


@register("split_with_num=chunk")
def draw_chunk(s):
    x, axis = draw_tensor_and_axis(s)
    return {"x": x, "chunks": s.choose(1, 2, 3, max(x.shape[axis], 1)), "axis": axis}


register("unbind")(lambda s: dict(zip(("input", "axis"), draw_tensor_and_axis(s), strict=True)))


@register("unstack")
def draw_unstack(s):
    x, axis = draw_tensor_and_axis(s)
    return {"x": x, "axis": axis, "num": s.choose(None, x.shape[axis])}


@register("roll")
def draw_roll(s):
    x = s.draw_tensor(s.draw_shape(1))
    if s.flip():
        axes = [s.draw_axis(x.ndim), s.draw_axis(x.ndim)]
        return {"x": x, "shifts": s.draw_integers(2, -11, 11), "axis": axes}
    return {"x": x, "shifts": s.draw_integer(-11, 11), "axis": s.choose(None, s.draw_axis(x.ndim))}


def draw_data_format(s, spatial_rank):
    axes = {1: "L", 2: "HW", 3: "DHW"}[spatial_rank]
    return s.choose(f"NC{axes}", f"N{axes}C")


def draw_image(s, data_format, channel_count, sizes):
    shape = [*sizes, channel_count] if data_format.endswith("C") else [channel_count, *sizes]
    return s.draw_floats([min(s.draw_size(), 2), *shape])


@register("F.pad")
def draw_pad(s):
    x = s.draw_tensor(s.draw_shape(1))
    options = {"mode": "constant", "data_format": None, "pad_from_left_axis": s.flip()}
    return {"x": x, "pad": s.draw_integers(2 * x.ndim, 0, 2), "value": s.draw_number(), **options}


@register("pad3d=F.pad")
def draw_pad3d(s):
    rank = s.draw_integer(1, 3)
    return {
        "x": s.draw_tensor(s.draw_shape(rank + 2, rank + 2)),
        "pad": s.draw_integers(2 * rank, 0, s.choose(1, 2)),
        "mode": s.choose("constant", "reflect", "replicate", "circular"),
        "value": s.draw_number(),
        "data_format": draw_data_format(s, rank),
        "pad_from_left_axis": s.flip(),
    }


def register_shuffle(function, parameter, channel_power, size_power):
    @register(function)
    def draw_shuffle(s):
        factor, data_format = s.draw_integer(1, 3), draw_data_format(s, 2)
        sizes = [size * factor**size_power for size in s.draw_integers(2, 1, 3)]
        x = draw_image(s, data_format, s.draw_size() * factor**channel_power, sizes)
        return {"x": x, parameter: factor, "data_format": data_format}


register_shuffle("F.pixel_shuffle", "upscale_factor", 2, 0)
register_shuffle("F.pixel_unshuffle", "downscale_factor", 0, 1)
register_shuffle("F.channel_shuffle", "groups", 1, 0)


# Normalisation and recurrent layers.


def draw_affine(s, shape):
    return {"weight": s.draw_optional_floats(shape), "bias": s.draw_optional_floats(shape)}


def draw_epsilon(s):
    return s.choose(1e-3, 1e-4)  # Paddle accepts at most 1e-3


@register("F.layer_norm")
def draw_layer_norm(s):
    x = s.draw_floats(s.draw_shape(2))
    shape = x.shape[s.draw_integer(1, x.ndim - 1) :]
    options = {"normalized_shape": shape, "epsilon": draw_epsilon(s)}
    return {"x": x, **options, **draw_affine(s, [math.prod(shape)])}


@register("F.rms_norm")
def draw_rms_norm(s):
    x = s.draw_floats(s.draw_shape(2))
    options = {"normalized_shape": x.shape[-1:], "eps": draw_epsilon(s)}
    return {"input": x, "weight": s.draw_optional_floats(x.shape[-1:]), **options}


def draw_channel_operands(s, channel_count):
    rank = s.draw_integer(1, 2)
    data_format = draw_data_format(s, rank)
    x = draw_image(s, data_format, channel_count, s.draw_shape(rank, rank))
    return {"x": x, "data_format": data_format, **draw_affine(s, [channel_count])}


def draw_statistics(s, channel_count):
    mean, variance = (
        s.add_tensor(s.rng.random(channel_count).astype(s.float_dtype)) for _ in range(2)
    )
    mean.requires_grad = variance.requires_grad = False
    return {"running_mean": mean, "running_var": variance, "momentum": s.choose(0.9, 0.0, 0.3)}


@register("F.batch_norm")
def draw_batch_norm(s):
    count = s.draw_size()
    options = {"training": s.flip(), "use_global_stats": s.choose(None, True, False)}
    options["epsilon"] = draw_epsilon(s)
    return draw_channel_operands(s, count) | draw_statistics(s, count) | options


@register("F.instance_norm")
def draw_instance_norm(s):
    count, options = s.draw_size(), {"use_input_stats": s.flip(), "eps": draw_epsilon(s)}
    return draw_channel_operands(s, count) | draw_statistics(s, count) | options


@register("F.group_norm")
def draw_group_norm(s):
    options = {"num_groups": s.draw_integer(1, 3), "epsilon": draw_epsilon(s)}
    return draw_channel_operands(s, options["num_groups"] * s.draw_integer(1, 3)) | options


@register(
    "rnn=C.rnn({x},{states},{weights},{lengths},paddle.zeros([1],'uint8'),0.0,*{options})[::2]"
)
def draw_rnn(s):
    s.distribution = s.choose("normal", "zeros")  # a saturated gate is NaN in eager
    mode, gate_count = s.choose(("LSTM", 4), ("GRU", 3), ("RNN_TANH", 1), ("RNN_RELU", 1))
    steps, batch, input_size, hidden_size = s.draw_integers(4, 1, 3)
    layers, directions = s.draw_integers(2, 1, 2)
    weights, biases = [], []
    for index in range(layers * directions):
        for width in (input_size if index < directions else directions * hidden_size, hidden_size):
            weights.append(s.draw_floats([gate_count * hidden_size, width]))
            biases.append(s.draw_floats([gate_count * hidden_size]))
    for parameter in weights + biases:  # Paddle's backward raises if only some are frozen
        parameter.requires_grad = s.derivative_order > 0
    state_shape = [layers * directions, batch, hidden_size]
    lengths = s.rng.integers(1, steps + 1, batch).astype("int32")
    is_test = not s.derivative_order
    return {
        "x": s.draw_floats([steps, batch, input_size]),
        "states": [s.draw_floats(state_shape) for _ in range(1 + (mode == "LSTM"))],
        "weights": weights + biases,
        "lengths": s.add_tensor(lengths) if s.flip(0.3) else None,
        "options": (directions == 2, input_size, hidden_size, layers, mode, 0, is_test),
    }


# Convolution, pooling and sampling.


def draw_per_axis(s, rank, low, high):
    return s.choose(s.draw_integer(low, high), s.draw_integers(rank, low, high))


def draw_padding(s, rank):
    explicit = draw_per_axis(s, rank, 0, 2)
    return s.choose(0, explicit, explicit, s.draw_integers(2 * rank, 0, 2), "SAME", "VALID")


def register_convolution(function, rank, is_transposed=False, is_depthwise=False):
    @register(function)
    def draw_convolution(s):
        groups = s.draw_integer(2, 4) if is_depthwise else s.choose(1, 1, 2)
        inputs, outputs = (1, s.choose(1, 1, 2)) if is_depthwise else s.draw_integers(2, 1, 3)
        channels = [groups * inputs, outputs] if is_transposed else [groups * outputs, inputs]
        data_format = draw_data_format(s, rank)
        arguments = {
            "x": draw_image(s, data_format, groups * inputs, s.draw_integers(rank, 1, 7)),
            "weight": s.draw_floats(channels + s.draw_integers(rank, 1, 3)),
            "bias": s.draw_optional_floats([groups * outputs]),
            "stride": draw_per_axis(s, rank, 1, 3),
            "padding": draw_padding(s, rank),
            "dilation": draw_per_axis(s, rank, 1, s.choose(1, 2)),
            "groups": groups,
            "data_format": data_format,
        }
        if is_transposed:
            size = s.draw_integers(rank, 3, 9) if s.flip(0.1) else None
            arguments |= {"output_padding": s.choose(0, 0, 1), "output_size": size}
        return arguments


register_convolution("conv2d=F.conv1d", 1)
register_convolution("F.conv2d", 2)
register_convolution("F.conv3d", 3)
register_convolution("depthwise_conv2d=F.conv2d", 2, is_depthwise=True)
register_convolution("F.conv2d_transpose", 2, True)
register_convolution("F.conv3d_transpose", 3, True)
register_convolution("depthwise_conv2d_transpose=F.conv2d_transpose", 2, True, True)


@register("F.unfold")
def draw_unfold(s):
    return {
        "x": draw_image(s, "NCHW", s.draw_size(), s.draw_integers(2, 1, 7)),
        "kernel_sizes": draw_per_axis(s, 2, 1, 3),
        "strides": draw_per_axis(s, 2, 1, 3),
        "paddings": s.choose(draw_per_axis(s, 2, 0, 2), s.draw_integers(4, 0, 2)),
        "dilations": draw_per_axis(s, 2, 1, 2),
    }


def draw_pooled_image(s, rank, has_data_format=True):
    data_format = draw_data_format(s, rank) if has_data_format else "NC"
    x = draw_image(s, data_format, min(s.draw_size(), 3), s.draw_integers(rank, 1, 7))
    return {"x": x, "data_format": data_format} if has_data_format else {"x": x}


def register_pools(rank):
    def draw_window(s):
        return draw_pooled_image(s, rank) | {
            "kernel_size": draw_per_axis(s, rank, 1, 4),
            "stride": s.choose(None, draw_per_axis(s, rank, 1, 3)),
            "padding": draw_padding(s, rank),
            "ceil_mode": s.flip(),
        }

    def draw_average(s):
        divisor = s.choose(None, None, 3)
        return draw_window(s) | {"exclusive": s.flip(), "divisor_override": divisor}

    def draw_adaptive(s, has_data_format=True):
        size = draw_per_axis(s, rank, 1, 4)
        return draw_pooled_image(s, rank, has_data_format) | {"output_size": size}

    pool = f"pool{rank}d"
    register(f"{pool}=F.max_{pool}")(lambda s: draw_window(s) | {"return_mask": s.flip(0.1)})
    register(f"{pool}=F.avg_{pool}")(draw_average)
    register(f"{pool}=F.adaptive_avg_{pool}")(draw_adaptive)
    register(f"max_{pool}_with_index=F.adaptive_max_{pool}")(
        lambda s: draw_adaptive(s, False) | {"return_mask": s.flip(0.2)}
    )


register_pools(2)
register_pools(3)


def register_interpolation(mode, rank):
    @register(f"{mode}_interp=F.interpolate")
    def draw_interpolation(s):
        if mode == "trilinear" and s.distribution == "special":
            s.distribution = "normal"  # rounding decides which neighbour gets a weight of 0
        arguments, has_size = draw_pooled_image(s, rank), s.flip(0.65)
        scale = s.choose(2, 3, 0.5, 1.5, 1, [s.choose(1.0, 2.0, 0.5) for _ in range(rank)])
        return arguments | {
            "data_format": arguments["data_format"].replace("L", "W"),
            "size": [s.choose(1, 1, 2, 3, 5, 8) for _ in range(rank)] if has_size else None,
            "scale_factor": None if has_size else scale,
            "mode": mode,
            "align_corners": mode != "nearest" and s.flip(),
            "align_mode": s.choose(0, 1),
            "recompute_scale_factor": None if has_size else s.choose(None, True, False),
            "antialias": s.flip(0.05),
        }


register_interpolation("nearest", 2)
register_interpolation("nearest", 3)
register_interpolation("linear", 1)
register_interpolation("bilinear", 2)
register_interpolation("trilinear", 3)


@register("F.grid_sample")
def draw_grid_sample(s):
    x = draw_pooled_image(s, 2, False)["x"]
    grid = s.rng.uniform(-1.5, 1.5, [x.shape[0], *s.draw_shape(2, 2), 2])
    return {
        "x": x,
        "grid": s.add_tensor(grid.round(s.choose(0, 5)).astype(s.float_dtype)),
        "mode": s.choose("bilinear", "bilinear", "bilinear", "nearest"),
        "padding_mode": s.choose("zeros", "border", "zeros", "border", "reflection"),
        "align_corners": s.flip(),
    }


@register("deformable_conv=paddle.vision.ops.deform_conv2d")
def draw_deformable_convolution(s):
    (inputs, outputs), window = s.draw_integers(2, 1, 3), s.draw_integers(2, 1, 2)
    stride, dilation, padding = *s.draw_integers(2, 1, 2), s.draw_integer(0, 1)
    x = draw_image(s, "NCHW", inputs, s.draw_integers(2, 3, 6))
    extents = np.array(x.shape[2:]) + 2 * padding - (np.array(window) - 1) * dilation
    sizes, tap_count = ((extents - 1) // stride + 1).tolist(), math.prod(window)
    offsets = s.rng.normal(0, 1, [x.shape[0], 2 * tap_count, *sizes]).round(s.choose(0, 5))
    return {
        "x": x,
        "offset": s.add_tensor(offsets.astype(s.float_dtype)),
        "weight": s.draw_floats([outputs, inputs, *window]),
        "bias": s.draw_optional_floats([outputs]),
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "deformable_groups": 1,
        "groups": 1,
        "mask": s.draw_optional_floats([x.shape[0], tap_count, *sizes]),
    }
