"""Each native gradient against eager's, at ordinary values, kinks, ties, NaN and infinity."""

import math

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from expression_cases import build_function, split_cases

BREAKPOINTS = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 3.0, -3.0, 6.0, 30.0, -30.0]
SPECIAL = [math.nan, math.inf, -math.inf]
TOLERANCE = {"float32": 2e-5, "float64": 1e-9}


def make_normal(*shape, dtype="float64"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def make_variant(x, values):
    if values == "special":
        x.flat[np.random.default_rng(0).choice(x.size, 3)] = SPECIAL
    return x.round() if values == "ties" else x.astype("float32") if values == "float32" else x


ELEMENTWISE = split_cases("""
    x + y; x - y; x * y; x / y; x * x; paddle.divide(x, y); x.maximum(y); x.minimum(y); -x
    0.1 - x; 3 * x; x / 0.3; 0.3 / x; x ** 2; x ** 3; x ** 0.5; x ** -1; x ** 0; x ** 1; x.pow(1.5)
    x.scale(0.5, 0.25, False); paddle.add_n([x, y, x]); x.abs(); x.floor(); x.ceil(); x.trunc()
    x.round(); x.exp(); x.expm1(); x.log(); x.log1p(); x.log2(); x.log10(); x.sqrt(); x.rsqrt()
    x.square(); x.reciprocal(); x.tanh(); x.erf(); x.sin(); x.cos(); x.tan(); x.asin(); x.acos()
    x.atan(); x.sinh(); x.cosh(); x.atanh(); x.clip(-0.5, 1); x.clip(min=0)
    paddle.where(x > y, x, y); x.masked_fill(y > 0, 0.1); x.tril(); x.triu(2); x.clone()
    x * y.detach(); F.relu(x); F.relu6(x); F.sigmoid(x); F.silu(x); F.swish(x); F.hardswish(x)
    F.hardsigmoid(x); F.gelu(x); F.gelu(x, True); F.softsign(x); F.tanhshrink(x)
    F.hardtanh(x, -0.5, 1); F.leaky_relu(x, 0.1); F.leaky_relu(x, 3.0); F.elu(x, 0.3)
    F.log_sigmoid(x); F.selu(x); F.mish(x); F.softshrink(x); F.hardshrink(x); x.sign(); x.asinh()
    F.thresholded_relu(x, 1.0, 0.3); x.fmax(y); x.fmin(y); x % y; x % 0.5; 3 % x; x ** y; 2 ** x
    paddle.lerp(x, y, 0.3); x.acosh(); x.stanh(0.5, 2); x.logit(); x.logit(0.5); paddle.atan2(x, y)
    F.softplus(x); F.softplus(x, 0.5, 0.25); C.swiglu(x, y); F.dropout(x, 0.3); F.dropout(x, 0.3, 1)
    F.dropout(x, 0.3, mode="downscale_in_infer"); F.dropout(x, 0.3, training=False)
    F.dropout(x, 0.3, training=False, mode="downscale_in_infer")
""")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("expression", ELEMENTWISE)
def test_elementwise_gradient_matches_eager(training, expression, dtype):
    points = np.array([*BREAKPOINTS, *SPECIAL, *make_normal(2)], dtype)
    x, y, weights = (grid.reshape(-1, 16) for grid in np.meshgrid(points, points, [1.5, math.inf]))
    weights[~(abs(x) < 10)] = 1.5  # an infinity would show where exactly a slope underflows
    training.check_gradients(
        build_function(expression, "x, y"),
        x,
        y,
        weigh=lambda result: paddle.to_tensor(weights, result.dtype),
        tolerance=TOLERANCE[dtype],
    )
    assert training.opaque == []


TENSOR_LEVEL = split_cases("""
    x + x[0, 0]; x * x[:, :1]; x[0, 0, 0] / x; x.maximum(x[0]); x.astype("float32") * 2
    x.sum(); x.sum([0, 2], keepdim=True); x.mean(); x.mean(-2); x.prod(0); x.max(); x.max(1)
    x.min([0, 1]); x.amax(-1); x.amin(0); x.logsumexp(-1); x.cumsum(1); x.var(1); F.softmax(x)
    F.softmax(x * 50, 1); F.log_softmax(x * 50); F.log_softmax(x, 0); F.prelu(x, x[0, :, 0])
    F.prelu(x, x[0, 0, :1]); F.layer_norm(x, 8, x[0, 0], x[0, 1]); F.layer_norm(x, [6, 8])
    x.norm(1, 1); x.norm("fro", [1, 2]); C.swiglu(x, None)
    F.normalize(x); F.normalize(x * 0, axis=-1); x.flatten().norm(2, 0)
    F.instance_norm(x, weight=x[0, :, 0], bias=x[1, :, 0])
    F.batch_norm(x, x[0, :, 0].detach(), x[1, :, 0].abs().detach() + 1, x[2, :, 0], x[2, :, 1])
    x.reshape([6, -1]) + 1; x.T + 1; x.transpose([1, 2, 0]).reshape([-1]); x.flatten(1) * 2
    x.unsqueeze([0, 2]).squeeze(0) + 1; x[:1].expand([4, -1, -1]); x[0].expand_as(x.detach())
    x.tile([2, 1, 1, 3]); x.repeat_interleave(3, 1); x.flip([0, 2]); x.roll([1, -2], [0, 1])
    paddle.concat([x, x * 2], 1); paddle.stack([x, -x], -1); x.split([3, -1, 2], 2)
    x.chunk(3, 1)[1]
    [t * t for t in x.unbind(1)]; paddle.unstack(x); paddle.meshgrid(x[0, 0], x[0, :, 0])
    paddle.broadcast_tensors([x[:1], x[:, :1]]); F.pad(x, [0, 1, 2, 0, 1, 3], value=0.1)
    F.pad(x, [2, 3], "reflect", data_format="NCL"); F.pad(x[None], [2, 3, 1, 0], "replicate")
    F.pad(x[None], [1, 2, 2, 1], "circular"); F.channel_shuffle(x[..., None], 2)
    F.pixel_shuffle(x.reshape([1, 12, 3, 4]), 2); F.pixel_unshuffle(x[None], 2); x[1] + 1
    x[-1, 2:, ::3] + 1; x[:, ::-2, -3:2:-1] + 1; x[..., :4] * x[..., 4:] + x[..., 2:6]; x[[2, 0, 2]]
    x[:, [1, -1], [0, 7]]; paddle.slice(x, [0, 2], [1, -5], [9, -2]) + 1; x[i]; x.gather(i[0], 1)
    paddle.strided_slice(x, [2], [1], [50], [4]) + 1; x.index_select(i[1], 2); x.gather_nd(i)
    x[:2, 0].take_along_axis(i, 1); x[:2, 0].index_sample(i); x @ x[0].T; x @ x[0, 0]
    paddle.matmul(x, x, transpose_y=True); paddle.matmul(x, x, True); x[0, :, 0] @ x
    x[0, 0] @ x[1, 0]; x[0].T @ x; x.bmm(x.transpose([0, 2, 1])); x[0].mv(x[1, 0]); x[0].dot(x[1])
    F.linear(x, x[0].T, x[1, :, 0]); paddle.addmm(x[0, :, :6], x[1], x[2].T, 0.25, 0.5)
    paddle.einsum("bik,bjk->bji", x, x); paddle.einsum("ijk->ki", x)
    x[:, None] @ x[None, :2].mT
    F.cross_entropy(x[:2, :3], i, reduction="none"); F.cross_entropy(x[:2, :3], i, ignore_index=1)
    F.binary_cross_entropy(paddle.where(x > 0, x, 0.0).clip(0, 1), x.detach().flip(0))
    F.binary_cross_entropy_with_logits(x, x.detach().flip(0)); F.smooth_l1_loss(x, x.flip(0))
    F.kl_div(x, x.detach().flip(0)); F.kl_div(x, x.detach().flip(0), log_target=True)
    F.cross_entropy(x, x.detach().flip(0), soft_label=True, reduction="none"); F.label_smooth(x)
    F.cross_entropy(x[0, :2], i[:, 0], label_smoothing=0.1); F.nll_loss(x[0, :3], i[0])
    F.nll_loss(x[0, :2], i[:, 0], ignore_index=2); F.nll_loss(x[:2, :, :3], i, None, 2, "none")
    F.nll_loss(x[0, :3], i[0], reduction="sum"); F.nll_loss(x[:1, :, :1], i[1:, :1], ignore_index=1)
    F.cross_entropy(x[0, :2] * 90, i[:, 0]); F.mse_loss(x, x[0])
    F.embedding(i, x[0]); F.embedding(i, x[0], 2); F.embedding(i, x[0], -5)
    F.embedding(i * 0, x[0, :1]); F.embedding(i, w := x[0]) @ w.T; [F.embedding(j, x[0]) for j in i]
    x[i - 3]; x.gather(i[0] - 2, 2); F.group_norm(x, 2, 1e-5, x[0, :, 0], x[1, :, 0], "NCL")
    F.group_norm(x[None], 3); F.group_norm(x[None], 4, 0.1, x[0, 0], x[1, 0], "NHWC")
    F.group_norm(x[None], 1, 1e-5, x[1, 0, :3]); F.group_norm(x[None], 3, 1e-5, None, x[1, 0, :3])
    x.index_add(i[0], 0, x * x); x.index_add(i[1], -1, x[..., :3])
    x.detach().index_add(i[0], 1, x[:, 3:]); x.index_add(i[0], 0, x.detach())
    x.scatter(i[0], x * x); x.scatter(i[1] - 3, x * x, False); x.scatter_nd_add(i, x[0, 0, :2])
    x.scatter_nd_add(i.T, x[:, 0]); x.scatter_nd_add(i[..., None], x.tile([2, 1, 1, 1]))
    x[0, :2].put_along_axis(i, x[1, :2, :3], 1)
    x[0, :, :3].put_along_axis(i, x[1, :2, :3], 0, "add")
    x[0, :2].put_along_axis(i, x[1, :2, :1], 1); x[0, :2].put_along_axis(i, x[1, :2, :3], 1, "add")
""")
INDICES = np.array([[2, 0, 2], [1, 1, 2]])


@pytest.mark.parametrize("values", ["float32", "ties", "special"])
@pytest.mark.parametrize("expression", TENSOR_LEVEL)
def test_tensor_level_gradient_matches_eager(training, expression, values):
    x = make_variant(make_normal(3, 6, 8), values)
    tolerance = TOLERANCE["float32" if "float32" in expression else x.dtype.name]
    training.check_gradients(build_function(expression, "x, i"), x, INDICES, tolerance=tolerance)
    assert training.opaque == []


@pytest.mark.parametrize(
    "expression",
    split_cases("""
        F.binary_cross_entropy(F.sigmoid(x), y * 2); F.binary_cross_entropy_with_logits(x * 2, y)
        F.kl_div(x * 2, y); F.cross_entropy(x * 2, y, soft_label=True)
    """),
)
def test_a_label_gets_a_gradient_only_where_eager_gives_one(training, expression):
    training.check_gradients(
        build_function(expression, "x, y"), make_normal(3, 4), make_normal(4, 3).T.copy()
    )


@pytest.mark.parametrize("mode", ["frozen", "unrequested", "inner"])
@pytest.mark.parametrize(
    "expression",
    split_cases("""
        F.layer_norm(x, 6, w[0], b); F.layer_norm(x, 6, w[0]) + b; F.layer_norm(x, 6, None, b) @ w
        F.group_norm(x, 2, 0.1, w[0], b, "NCL"); F.linear(x, w, b); x[0].index_add(i, 0, w * b)
    """),
)
def test_gradients_match_eager_for_a_subset_of_operands(training, expression, mode):
    function, indices = (
        build_function(expression, "x, w, b, i"),
        paddle.to_tensor([2, 0, 2, 1, 5, 5]),
    )

    def compute_loss(tensors):
        return function(*tensors, indices).sin().sum()

    def run_scenario(jit):
        for indices_with_gradient in ([0], [1], [2], [0, 1], [0, 2]):
            tensors = [paddle.to_tensor(make_normal(*shape)) for shape in ([2, 6, 6], [6, 6], [6])]
            for index, tensor in enumerate(tensors):
                tensor.stop_gradient = mode == "frozen" and index not in indices_with_gradient
            sources = [tensors[index] for index in indices_with_gradient]
            if mode == "inner":
                yield jit(lambda tensors, sources: paddle.grad(compute_loss(tensors), sources))(
                    tensors, sources
                )
            else:
                yield paddle.grad(jit(compute_loss)(tensors), sources)

    training.check(run_scenario, is_native=mode != "inner")


@pytest.mark.parametrize("frozen", ["weight", "bias"])
@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("kind", ["BatchNorm1D", "InstanceNorm1D"])
def test_norm_with_one_frozen_parameter_matches_eager(training, kind, mode, frozen):
    def run_scenario(jit):
        layer = getattr(paddle.nn, kind)(6)
        getattr(layer, mode)()
        scale, bias = layer.parameters()[:2]
        (scale if frozen == "weight" else bias).stop_gradient = True
        x = paddle.to_tensor(make_normal(2, 6, 5, dtype="float32"), stop_gradient=False)
        jit(lambda: layer(x).sin().sum())().backward()
        yield x.grad, scale.grad, bias.grad

    training.check(run_scenario, tolerance=TOLERANCE["float32"])


@pytest.mark.parametrize("mode, rank", [("linear", 1), ("bilinear", 2), ("trilinear", 3)])
@pytest.mark.parametrize("options", [{}, {"align_mode": 1}, {"align_corners": True}])
def test_interpolation_rounds_its_coordinates_as_eager_does(training, mode, rank, options):
    def resize(x):
        data_format = "NC" + "DHW"[-rank:]
        return F.interpolate(
            x, [3, 131, 513][-rank:], mode=mode, data_format=data_format, **options
        )

    training.check_gradients(resize, make_normal(1, 2, *[2, 29, 97][-rank:]), tolerance=2e-7)


@pytest.mark.parametrize(
    "expression",
    split_cases("""
        F.embedding(i, x); F.embedding(i, x, 7); x[i]; x.T.gather(i[0], 1); x.take_along_axis(i, 0)
        x.index_add(i[0], 0, x[:67].sin()); F.interpolate(x[None, None], [450, 99], mode="bilinear")
    """),
)
def test_gradient_accumulates_over_repeated_indices(training, expression):
    indices = np.random.default_rng(0).integers(0, 40, (50, 67)) * 7
    training.check_gradients(build_function(expression, "x, i"), make_normal(300, 67), indices)
    assert training.opaque == []


def test_a_sparse_embedding_keeps_its_sparse_gradient(training):
    def run_scenario(jit):
        table = paddle.nn.Embedding(9, 4, sparse=True)
        jit(lambda i: table(i).sin().sum())(paddle.to_tensor(INDICES)).backward()
        yield table.weight.grad.is_selected_rows(), table.weight.grad.rows()

    training.check(run_scenario)


@pytest.mark.parametrize(
    ("expression", "index"),
    [("F.embedding(i, x)", -1), ("F.embedding(i, x)", 3), ("x.index_add(i, 0, x)", 3)],
)
def test_out_of_range_index_matches_eager(training, expression, index):
    def run_scenario(jit):
        x = paddle.to_tensor(make_normal(3, 4), stop_gradient=False)
        function = jit(build_function(f"{expression}.sin().sum()", "x, i"))
        for last in (1, index, 2):
            try:
                function(x, paddle.to_tensor([0, 0, last])).backward()
            except (ValueError, IndexError) as error:
                yield str(error)
            yield x.grad

    training.check(run_scenario)


SPATIAL = split_cases("""
    F.conv2d(x, w, w[:, 0, 0, 0], 2, 1); F.conv2d(x, w, padding="SAME", stride=2)
    F.conv2d(x, w, padding=[1, 0, 2, 1], dilation=2); F.conv2d(x, w[:, :3], groups=2)
    F.conv2d(x, w[:, :1], groups=6, padding=1); F.conv2d(x, w[:, :1], None, 2, 1, groups=6)
    F.conv2d(x, w[..., :1, :1]); F.conv2d(x, w[..., :1, :1], stride=2); F.conv2d(x, w, stride=4)
    F.conv2d(x.transpose([0, 2, 3, 1]), w, data_format="NHWC"); F.conv1d(x[:, :, 0], w[:, :, 0])
    F.conv3d(x[:, :, None], w[:, :, None], padding=1); F.conv2d_transpose(x, w, stride=2, padding=1)
    F.conv2d_transpose(x, w[:, :1], stride=2, output_padding=1, groups=6); F.conv2d(x, w, padding=4)
    F.max_pool2d(x, 2); F.max_pool2d(x, 3, 2, 1); F.max_pool2d(x, 3, 2, ceil_mode=True)
    F.max_pool2d(x, 5, 1, 2); F.max_pool2d(x, 3, 1, 1, data_format="NHWC"); F.max_pool3d(x[None], 2)
    F.avg_pool2d(x, 2); F.avg_pool2d(x, 3, 2, 1); F.avg_pool2d(x, 3, 2, 1, exclusive=False)
    F.avg_pool2d(x, 3, 2, ceil_mode=True); F.avg_pool2d(x, 3, 2, 1, True, False)
    F.avg_pool1d(x[0], 3); F.adaptive_max_pool2d(x, 2)
    F.adaptive_avg_pool2d(x, 1); F.adaptive_avg_pool2d(x, [3, 7]); F.interpolate(x, scale_factor=2)
    F.unfold(x, [3, 2], [2, 1], [1, 0, 2, 1], [1, 2]); F.interpolate(x, [11, 13], mode="bilinear")
    F.interpolate(x, [5, 21], mode="bilinear", align_corners=True); F.interpolate(x, [16, 5])
""")


@pytest.mark.parametrize("values", ["float32", "ties", "special"])
@pytest.mark.parametrize("expression", SPATIAL)
def test_spatial_gradient_matches_eager(training, expression, values):
    x = make_variant(make_normal(2, 6, 8, 10), values)
    w = make_normal(6, 6, 3, 3, dtype=x.dtype)
    # Eager divides the gradient of an average in single precision.
    tolerance = max(TOLERANCE[x.dtype.name], 1e-7 * ("avg" in expression))
    training.check_gradients(build_function(expression, "x, w"), x, w, tolerance=tolerance)
    assert training.opaque == []
