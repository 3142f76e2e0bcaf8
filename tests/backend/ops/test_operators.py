"""Each decomposition against eager, on ordinary and on special values."""

import math

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from expression_cases import build_function, split_cases

SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 1e-20, -3e30, 3e30, 100, -100]


def make_normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def insert_non_finite(array, seed=0):
    """Return a copy of `array` with NaN or an infinity at a few indices."""
    rng, array = np.random.default_rng(seed), array.copy()
    array.flat[rng.choice(array.size, 4)] = [math.nan, math.inf, -math.inf, math.nan]
    return array


ELEMENTWISE = split_cases("""
    x + y; x - y; x * y; x / y; x % y; x ** y; paddle.add(x, y); paddle.subtract(x, y)
    paddle.multiply(x, y); paddle.divide(x, y); paddle.maximum(x, y); paddle.minimum(x, y)
    x + 0.1; 0.1 + x; x - 0.1; 0.1 - x; x * 0.1; 3 * x; x / 0.3; 0.3 / x; x % 0.3; 2 ** x; x * 0
    1 / -x; 1 / (x * 2); 1 / (x + 0); 1 / (x - 0); 1 / (0 - x); 1 / (x / -2); x * y - y * x
    x ** 2; x ** 3; x ** 4; x ** 0.5; x ** -0.5; x ** -1; x ** 0; x ** 1; x ** 1.7; x.pow(2)
    x.scale(0.1, 0.3); x.scale(0.1, 0.3, False); paddle.atan2(x, y); paddle.add_n([x, y, x])
    x == y; x != y; x < y; x <= y; x > y; x >= y; x == 0; x != 1; x > 0.1; x.equal(y)
    x.logical_and(y); x.logical_or(y); x.logical_xor(y); x.logical_not()
    x.isnan(); x.isinf(); x.isfinite(); x.sign(); x.round(); x.abs(); x.floor(); x.ceil(); x.trunc()
    x.exp(); x.expm1(); x.log(); x.log1p(); x.log2(); x.log10(); x.sqrt(); x.rsqrt(); x.square()
    x.reciprocal(); x.tanh(); x.erf(); x.sin(); x.cos(); x.tan(); x.asin(); x.acos(); x.atan()
    x.sinh(); x.cosh(); x.asinh(); x.acosh(); x.atanh(); paddle.lerp(x, y, 0.3)
    x.clip(-0.1, 0.7); x.clip(min=0); x.clip(max=0.1); paddle.where(x > y, x, y)
    paddle.where(x > 0, 1.5, y); x.masked_fill(y > 0, 0.1); x.masked_fill(y > 0, -float("inf"))
    x.astype("int32"); x.astype("int64"); x.astype("bool"); x.clip(-9, 9).astype("int8")
    x.astype("float64") + y.astype("float32"); x.astype("float32") * y.astype("float64")[0, 7]
    F.relu(x); F.relu6(x); F.sigmoid(x); F.silu(x); F.swish(x); F.hardswish(x); F.hardsigmoid(x)
    F.gelu(x); F.gelu(x, True); F.gelu(x, approximate="tanh"); F.log_sigmoid(x); F.softsign(x)
    F.tanhshrink(x); F.hardtanh(x, -0.1, 0.3); F.leaky_relu(x, 0.1); F.leaky_relu(x, 3.0)
    F.leaky_relu(x, 0.0); F.elu(x, 0.3); F.celu(x, 0.3); F.selu(x); F.softplus(x)
    F.softplus(x, 0.3, 0.1); F.mish(x); F.prelu(x, y[0]); F.prelu(x, y[0, 7:8])
    C.swiglu(x, y); F.hardshrink(x); F.softshrink(x); F.thresholded_relu(x, 0.1, 0.3)
    x.stanh(0.3, 1.7); x.logit(); x.logit(0.1)
    x.fmax(y); x.fmin(y); x ** 5; x[0, :3].sqrt(); x[2, :3] ** 3; (x * 1e-20).rsqrt()
    F.binary_cross_entropy(paddle.where(x > 0, x, 0.0).clip(0, 1), y, reduction="none")
    F.binary_cross_entropy_with_logits(x, y, reduction="none"); F.smooth_l1_loss(x, y, "none", 0.3)
    F.kl_div(x, y, "none"); F.kl_div(x, y, "none", True); F.label_smooth(x, epsilon=0.3)
    F.cross_entropy(y[:, 3:] * x[:, 3:], x[:, 3:], soft_label=True, reduction="none")
    F.nll_loss(y, x.isfinite().sum(1) % 7, reduction="none"); F.nll_loss(y, (x > 0).sum(1) % 4 + 3)
    F.nll_loss(y.tile([50, 1]), (x > 0).sum(1).tile([50]) % 5 + 1, ignore_index=0); x ** -1.5
    F.nll_loss(y[None], (x[:1] > 0).astype("int64"), None, 0, "none"); x.abs() ** y
    F.dropout(x, 0.3, training=False)
    F.dropout(x, 0.3, training=False, mode="downscale_in_infer")
    paddle.full_like(x, 0.1) + x; paddle.full(x.shape, 0.1, x.dtype); x.tril(); x.triu(2)
""")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("expression", ELEMENTWISE)
def test_elementwise_operator_matches_eager(native, expression, dtype):
    x, y = np.meshgrid(*[np.array([*SPECIAL, *make_normal(6) * 3], dtype)] * 2, indexing="ij")
    native.check(build_function(expression, "x, y"), x, y)
    assert native.opaque == []


INTEGER = split_cases("""
    a + b; a - b; a * b; a // b; a % b; a // 3; a % -3; 7 // b; 7 % b; a * 3 + 1; 5 - a; -a
    a & b; a | b; a ^ b; ~a; a / b; a / 2; a * 1.5; a + 0.5; a + True; a.abs(); a.sign()
    a == b; a != 7; a < b; a >= 2; a > 6.5; a.maximum(b); a.minimum(b); a.clip(-3, 9)
    a.sum(); a.prod(); a.max(); a.min(); a.argmax(); a.argmin(); a.any()
    a.astype("uint8"); a.astype("float32"); a.astype("int16").astype("float64"); a.astype("bool")
    (a > 0) + 1; (a > 0) * 2.5; (a > 0).sum(); (a > 0) & (b > 0); ~(a > 0) ^ (b > 0); (a > 0).all()
    (a > 0) + (b > 0); (a > 0) * (b > 0); (a > 0) == (b > 0); b.exp(); a.scale(1.5, 0.5)
    paddle.arange(3, 30, 3, dtype=a.dtype) + a; paddle.eye(9, dtype=a.dtype) * a
    paddle.to_tensor([1, 2, 3, 4, 5, 6, 7, 8, 9], a.dtype) * a; a + paddle.to_tensor(3)
""")


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("expression", INTEGER)
def test_integer_operator_matches_eager(native, expression, dtype):
    maximum = np.iinfo(dtype).max
    a = np.array([7, -7, 0, 300, maximum, -maximum, maximum // 3, 2**24 + 1, -1], dtype)
    b = np.array([2, 2, -5, -7, 3, -1, 11, 1, 4], dtype)
    native.check(build_function(expression, "a, b"), a, b)
    assert native.opaque == []


TENSOR_LEVEL = split_cases("""
    x.sum(); x.sum(1); x.sum([0, 2], keepdim=True); x.sum(dim=-1); x.mean(); x.mean(-2); x.prod(0)
    x.max(); x.max(1); x.min([0, 1]); x.amax(-1); x.amin(0); (x > 0).any(1); (x > -2).all([1, 2])
    x.argmax(); x.argmax(1); x.argmin(-1, keepdim=True); x.argmax(0, dtype="int32")
    x.round().argmax(-1); x.logsumexp(-1); x.logsumexp(); x.norm(2, -1); x.norm(1, 1); x.norm()
    F.normalize(x, axis=-1); F.softmax(x); F.softmax(x, 1); F.softmax(x * 50); F.log_softmax(x * 50)
    F.log_softmax(x, 0); F.layer_norm(x, 20, x[0, 0], x[0, 1]); F.layer_norm(x, [6, 20])
    F.group_norm(x, 2, weight=x[0, :, 0], bias=x[1, :, 0]); F.instance_norm(x, weight=x[0, :, 0])
    F.batch_norm(x, x[0, :, 0], x[1, :, 0].abs(), x[2, :, 0], x[2, :, 1])
    x.reshape([6, -1]) + 1; x.T + 1; x.transpose([1, 2, 0]).reshape([-1]); x.flatten(1) * 2
    x.unsqueeze([0, 2]).squeeze(0) + 1; x[:1].expand([4, -1, -1]); x[0].expand_as(x); x.clone()
    x.tile([2, 1, 1, 3]); x.repeat_interleave(3, 1); x.flip([0, 2]); x.roll(3, 2); x.roll(-7)
    x.roll([1, -2], [0, 1]); paddle.concat([x, x * 2, x[:, :0]], 1); paddle.stack([x, -x], -1)
    x.split([3, -1, 5], 2); x.chunk(3, 1); [t + 1 for t in x.unbind(1)]; paddle.unstack(x)
    paddle.meshgrid(x[0, 0], x[0, :, 0]); paddle.broadcast_tensors([x[:1], x[:, :1]])
    F.pad(x, [0, 1, 2, 0, 1, 3], value=0.1); F.pad(x, [2, 3], "reflect", data_format="NCL")
    F.pad(x[None], [2, 3, 1, 0], "replicate"); F.pad(x[None], [1, 2, 2, 1], "circular")
    F.pad(x[None], [1, 2, 0, 1], value=0.1, data_format="NHWC"); F.channel_shuffle(x[..., None], 2)
    F.pixel_shuffle(x.reshape([1, 12, 3, 10]), 2); F.pixel_unshuffle(x[None], 2)
    x[1] + 1; x[-1, 2:, ::3] + 1; x[..., None, 5:100] + 1; x[:, ::-2, -3:2:-1] + 1, x[:, 4:2] + 1
    x[[2, 0]]; x[:, [1, -1], [0, 19]]; x[..., [[0, 1], [2, 3]]]; x[1, :, 2] * 2; x[1, [3, 1]]
    paddle.slice(x, [0, 2], [1, -9], [9, -2]) + 1; paddle.strided_slice(x, [2], [1], [50], [4]) + 1
    x[i]; x[:, i, 2:]; x[i, i]; x.gather(i[0], 1); x.index_select(i[1], 2); x.gather_nd(i)
    F.embedding(i.abs(), x[0]); F.embedding(i.abs(), x[0], padding_idx=1); F.one_hot(i.abs(), 5)
    x[:2, 0].take_along_axis(i, 1); x[:2, 0].index_sample(i.abs())
    x @ x[0].T; paddle.matmul(x, x, transpose_y=True); paddle.matmul(x, x, True); x @ x[0, 0]
    x[0, :, 0] @ x; x[0, 0] @ x[1, 0]; x.bmm(x.transpose([0, 2, 1])); x[0].mv(x[1, 0])
    F.linear(x, x[0].T, x[1, :, 0]); paddle.addmm(x[0, :, :6], x[1], x[2].T, 0.3, 0.7)
    x.cumsum(1); x[0].cumsum(); i.cumsum(-1); F.cross_entropy(x[:2, :3], i % 2, reduction="none")
    F.cross_entropy(x[:2, :3], i, ignore_index=-1); x.var(1); x.std(-1, unbiased=False)
    paddle.einsum("bik,bjk->bji", x, x); paddle.einsum("bik,jk", x, x[0])
    paddle.einsum("ijk->ki", x)
    paddle.einsum("i,j->ij", x[0, 0], x[1, 1]); paddle.einsum("bik,bjl->bkl", x[:, :1], x)
    F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True, training=False)
    x.index_add(i[1], 1, x[:, 3:]); x.scatter(i[0], -x); x.scatter(i[1], -x, False)
    x.scatter_nd_add(i.T, x[:, 0]); x[0, :2].put_along_axis(i.abs(), x[1, :2, :3], 1)
    x[0, :2].put_along_axis(i.abs(), x[1, :2, :3], 1, "add"); (x + 1).index_add_(i[1], 0, x)
    x[0].dot(x[1]); paddle.outer(x[0, 0], x[1, 1]); x[:, :, :0] @ x[0, :0]
""")


@pytest.mark.parametrize("values", ["float32", "float64", "special"])
@pytest.mark.parametrize("expression", TENSOR_LEVEL)
def test_tensor_level_operator_matches_eager(native, expression, values):
    x = (
        insert_non_finite(make_normal(3, 6, 20))
        if values == "special"
        else make_normal(3, 6, 20, dtype=values)
    )
    native.check(build_function(expression, "x, i"), x, np.array([[2, 0, -1], [1, 1, 2]]))
    assert native.opaque == []


SPATIAL = split_cases("""
    F.conv2d(x, w, w[:, 0, 0, 0], 2, 1); F.conv2d(x, w, padding="SAME", stride=2)
    F.conv2d(x, w, padding=[1, 0, 2, 1], dilation=2); F.conv2d(x, w[:, :3], groups=2)
    F.conv2d(x, w[:, :1], groups=6, padding=1); F.conv2d(x, w[..., :1, :1], padding="VALID")
    F.conv2d(x.transpose([0, 2, 3, 1]), w, data_format="NHWC"); F.conv1d(x[:, :, 0], w[:, :, 0])
    F.conv3d(x[:, :, None], w[:, :, None], padding=1); F.conv2d_transpose(x, w, stride=2, padding=1)
    F.conv2d_transpose(x, w[:, :1], stride=2, output_padding=1, groups=6)
    F.max_pool2d(x, 2); F.max_pool2d(x, 3, 2, 1); F.max_pool2d(x, 3, 2, ceil_mode=True)
    F.max_pool2d(x, 7, 1, 3); F.max_pool2d(x, 3, 2, "SAME"); F.max_pool1d(x[0], 3, 2, 1)
    F.max_pool2d(x, 3, 1, 1, data_format="NHWC"); F.max_pool3d(x[None], 2); F.max_pool2d(x, 1)
    F.avg_pool2d(x, 2); F.avg_pool2d(x, 3, 2, 1); F.avg_pool2d(x, 3, 2, 1, exclusive=False)
    F.avg_pool2d(x, 3, 2, ceil_mode=True); F.avg_pool2d(x, 3, 2, 1, True, False)
    F.avg_pool2d(x, 3, 2, "SAME", exclusive=False); F.avg_pool2d(x, 3, 2, 0, True, False)
    F.avg_pool1d(x[0], 3); F.avg_pool3d(x[None], 3, 1, 1); F.adaptive_avg_pool1d(x[0], 5)
    F.adaptive_avg_pool2d(x, 1); F.adaptive_avg_pool2d(x, [4, 5]); F.adaptive_avg_pool2d(x, [3, 7])
    F.unfold(x, [3, 2], [2, 1], [1, 0, 2, 1], [1, 2]); F.adaptive_max_pool2d(x, 1)
    F.adaptive_max_pool2d(x, 3)
    F.interpolate(x, scale_factor=2); F.interpolate(x, [16, 5]); F.interpolate(x, [8, 10])
    F.interpolate(x, [11, 13], mode="bilinear"); F.interpolate(x, scale_factor=2, mode="bilinear")
    F.interpolate(x, [5, 21], mode="bilinear", align_corners=True)
    F.interpolate(x, [16, 7], mode="bilinear", align_mode=1)
    F.interpolate(x, [1, 1], mode="bilinear")
    F.interpolate(x, [8, 20], mode="bilinear"); F.interpolate(x, scale_factor=2, data_format="NHWC")
    F.interpolate(x[0], [17], mode="linear", data_format="NCW")
    F.interpolate(x[0], [23], mode="linear", align_corners=True, data_format="NCW")
    F.interpolate(x[0], [7], mode="linear", align_mode=1, data_format="NCW")
    F.interpolate(x[None], [7, 9, 11], mode="trilinear", data_format="NCDHW")
""")


@pytest.mark.parametrize("values", ["float32", "float64", "special"])
@pytest.mark.parametrize("expression", SPATIAL)
def test_spatial_operator_matches_eager(native, expression, values):
    dtype = "float32" if values == "special" else values
    x, w = make_normal(2, 6, 8, 10, dtype=dtype), make_normal(6, 6, 3, 3, dtype=dtype)
    native.check(
        build_function(expression, "x, w"), insert_non_finite(x) if values == "special" else x, w
    )
    assert native.opaque == []


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("width", [1, 5, 8, 13, 64, 70])
def test_softmax_matches_eager_on_masked_and_non_finite_rows(native, width, dtype):
    x = make_normal(11, width, dtype=dtype)
    x[0], x[1], x[2, 1:] = -math.inf, math.nan, -math.inf
    for row, column in enumerate([0, width // 2, -1]):
        x[3 + row, column], x[6 + row, column] = math.nan, math.inf
    native.check(
        lambda x: (F.softmax(x), F.softmax(x.T, 0), F.softmax(x[..., None], 1), F.log_softmax(x)), x
    )
    assert native.opaque == []


@pytest.mark.parametrize("values", ["float32", "large", "special"])
@pytest.mark.parametrize("direction", ["forward", "bidirect"])
@pytest.mark.parametrize("layer", ["LSTM", "GRU", "SimpleRNN", "relu"])
def test_recurrent_layer_matches_eager(native, layer, direction, values):
    paddle.seed(0)
    extra = {"activation": "relu"} if layer == "relu" else {}
    network = getattr(paddle.nn, layer, paddle.nn.SimpleRNN)(7, 11, 2, direction, **extra)
    network.eval()
    x = make_normal(6, 5, 7) * (40 if values == "large" else 1)
    native.check(network, insert_non_finite(x) if values == "special" else x, tolerance=2e-5)
    assert native.opaque == []


@pytest.mark.parametrize("values", ["float32", "special"])
@pytest.mark.parametrize("direction", ["forward", "bidirect"])
@pytest.mark.parametrize("layer", ["LSTM", "GRU", "SimpleRNN"])
def test_recurrent_layer_matches_eager_with_sequence_lengths(native, layer, direction, values):
    paddle.seed(0)
    network = getattr(paddle.nn, layer)(7, 11, 2, direction)
    network.eval()
    x = insert_non_finite(make_normal(6, 5, 7)) if values == "special" else make_normal(6, 5, 7)
    native.check(
        lambda x, h, lengths: network(x, (h, -h) if layer == "LSTM" else h, lengths),
        *(x, make_normal(2 * network.num_directions, 6, 11), np.array([5, 1, 3, 2, 4, 2])),
        tolerance=2e-5,
    )
    assert native.opaque == []
