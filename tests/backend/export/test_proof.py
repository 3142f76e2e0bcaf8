"""A program is saved exactly if it is proved to equal the function at every size."""

import math
import warnings

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.static import InputSpec

import sot

SEQUENCES = [InputSpec([None, None, 4]), InputSpec([None, None, 4])]
# The batch size and length of `x`, and those of `y`.
CALL_SIZES = [
    (1, 1, 1, 1),
    (3, 9, 3, 9),
    (1, 700, 1, 700),
    (1, 4, 5, 4),
    (2, 3, 1, 1),
    (0, 5, 0, 5),
]
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def save_and_load(tmp_path):
    def save_function(function, input_spec):
        paddle.jit.save(paddle.jit.to_static(function, backend="sot"), path, input_spec)
        return paddle.jit.load(path)

    path = str(tmp_path / "model")
    paddle.seed(0)
    return save_function


def assert_same_result(loaded, function, *inputs):
    expected = function(*inputs).numpy()
    np.testing.assert_allclose(loaded(*inputs).numpy(), expected, 1e-4, 1e-4, strict=True)


def average_prefix(x, y):
    prefix = x[:, :48]
    return prefix.sum(1) / prefix.shape[1]


def reshape_broadcast(x, y):
    total = x + y
    return total.reshape([total.shape[0] * total.shape[1], 4])


def validate_shapes(x, y):
    with paddle.no_grad():
        if x.shape != y.shape:
            raise ValueError(f"the shapes {x.shape} and {y.shape} differ")
    assert x.shape[1] <= 1_000_000
    return x * y


def warn_if_long(x, y):
    if x.shape[1] > 100:
        warnings.warn(f"the length is {x.shape[1]}", stacklevel=1)
    return x + 1


def branch_on_proved_conditions(x, y):
    is_true = x.shape[1] % 4 < 4 and (x * 2).shape == x.shape and x[:, :8].shape[1] >= 0
    return x + 1 if is_true else x - 1


def average_selection(x, y):
    selected = paddle.masked_select(x, x > 1)
    return selected.sum() / max(selected.shape[0], 1)


def pad_to_windows(x, y):
    padded = F.pad(x, [0, -x.shape[1] % 4], data_format="NLC")
    return padded.reshape([x.shape[0], padded.shape[1] // 4, 4, 4]).mean(2)


def reshape_in_place(x, y):
    result = x * 2
    length = result.shape[1]
    result.unsqueeze_(0)
    return result * length + result.shape[1]


def write_first_half(x, y):
    result = x + 0
    result[:, : x.shape[1] // 2] += 1
    return result


@pytest.mark.parametrize(
    "function",
    [
        average_prefix,
        reshape_broadcast,
        validate_shapes,
        warn_if_long,
        branch_on_proved_conditions,
        average_selection,
        pad_to_windows,
        reshape_in_place,
        write_first_half,
        lambda x, y: -x if x.numel() == 0 or len(x) == 0 else x + 1,
        lambda x, y: paddle.where(x > 0, x, y),
        lambda x, y: x * max(x.shape[1] / 4, 1) / math.sqrt(y.shape[1]),
        lambda x, y: x * int(paddle.shape(x)[1].astype("float32") * 0.5),
        lambda x, y: x / paddle.to_tensor(y.shape[1], dtype="float32").sqrt(),
        lambda x, y: paddle.where(x > 0, x, 1 / y.shape[1]) * sum(x.shape),
        lambda x, y: F.cosine_similarity(x, x + 1),
        lambda x, y: F.sigmoid_focal_loss(x, x.sigmoid(), reduction="none"),
        lambda x, y: x.squeeze(0).reshape([-1, 4]),
        lambda x, y: x[:, :1].expand_as(y).topk(min(2, y.shape[1]), 1)[0],
        lambda x, y: x.repeat_interleave(y.shape[1] % 3 + 1, 1),
        lambda x, y: F.avg_pool2d(x[:, None], x.shape[1:]),
        lambda x, y: paddle.arange((x > 0).sum()),
        lambda x, y: F.scaled_dot_product_attention(x[:, :, None], y[:, :, None], y[:, :, None]),
    ],
)
def test_saved_program_matches_eager_wherever_eager_succeeds(function, save_and_load):
    loaded, success_count = save_and_load(function, SEQUENCES), 0
    for sizes in CALL_SIZES:
        inputs = paddle.randn([*sizes[:2], 4]), paddle.randn([*sizes[2:], 4])
        try:
            function(*inputs)
        except (ValueError, RuntimeError):
            continue
        assert_same_result(loaded, function, *inputs)
        success_count += 1
    assert success_count >= 3


def test_handlers_that_cannot_catch_a_size_error_are_saved(save_and_load):
    def function(x, y):
        try:
            with paddle.no_grad():
                result = x * max(x.shape[1] / 2, 2)
        except (ImportError, KeyError):
            result = y
        except ValueError as error:
            raise RuntimeError from error
        finally:
            y = None
        return result

    loaded = save_and_load(function, SEQUENCES)
    for length in (1, 9):
        assert_same_result(loaded, function, *paddle.randn([2, 3, length, 4]).unbind())


def test_slice_size_matches_eager_for_an_empty_axis(save_and_load):
    def function(x):
        return paddle.ones([2]) * (x[:, :1] * 2).shape[1]

    loaded = save_and_load(function, [InputSpec([None, None])])
    assert_same_result(loaded, function, paddle.ones([3, 0]))
    assert_same_result(loaded, function, paddle.ones([3, 7]))


def catch_size_error(x, y):
    try:
        if x.shape[1] > 90_000:
            raise ValueError
    except ValueError:
        return x - 1
    return x + 1


def catch_division_error(x, y):
    try:
        return x * (1 / (x.shape[1] - 4))
    except ZeroDivisionError:
        return x


def catch_operator_error(x, y):
    try:
        with paddle.no_grad():
            return x.reshape([-1, 8])
    except KeyError:
        return y
    except ValueError:
        return x


def write_possible_view(x, y):
    base = (x * 2).transpose([1, 0, 2])
    base.reshape([-1, 4])[0] = 1  # a view of `base` only if one of two sizes is 1
    return base


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda x, y: -x if x.shape[0] > 512 and x.shape[1] > 512 else x + 1,
            r"x.shape\[0\] > 512 is True and x.shape\[1\] > 512 is True",
        ),
        (lambda x, y: -x if x.shape[1] == 10**9 else x + 1, r"x.shape\[1\] == 1000000000 is True"),
        (lambda x, y: -y if len(x) == 0 else x + 1, r"x.shape\[0\] == 0 is True"),
        (lambda x, y: x.sum() + (1 if x.numel() == 0 else 2), "holds a dynamic size is True"),
        (lambda x, y: x[:, :0] if x[x > 0].shape[0] == 0 else x + 1, "== 0 is True"),
        (lambda x, y: -x if len(x) == len(y) else x + 1, r"x.shape\[0\] == y.shape\[0\] is False"),
        (lambda x, y: -x if x[:, :48].shape[1] < 48 else x + 1, r"< 48 is False"),
        (lambda x, y: x.clip(max=9) if len(x) == 1 else x + 0, r"x.shape\[0\] == 1 is True"),
        (catch_size_error, r"x.shape\[1\] > 90000 is True"),
        (lambda x, y: x.unbind(1)[-1], r"holds only where x.shape\[1\] == 6"),
        (lambda x, y: x * x.squeeze().ndim, r"holds only where x.shape\[0\] == 2"),
        (write_possible_view, "writes to a view"),
        (catch_division_error, "nothing in this `try` block raises"),
        (catch_operator_error, "nothing in this `try` block raises"),
        (lambda x, y: x * 2 ** (x.shape[1] - 3), r"\(x.shape\[1\] - 3\) >= 0"),
        (lambda x, y: x.astype("int64") * max(x.shape[1] / 2, 1), "is a float"),
        (lambda x, y: x * isinstance(max(x.shape[1] / 2, 1), int), "is a float"),
    ],
)
def test_error_names_the_condition_and_the_file(function, message, save_and_load):
    with pytest.raises(sot.SaveError, match=message) as raised:
        save_and_load(function, SEQUENCES)
    assert __file__ in str(raised.value)


@pytest.mark.parametrize("is_stale", [False, True])
def test_a_cache_for_small_sizes_must_equal_its_computation(is_stale, save_and_load):
    cache = paddle.arange(16, dtype="float32")
    cache[15] += is_stale

    def function(x):
        ramp = paddle.arange(len(x), dtype="float32") if len(x) > len(cache) else cache
        return x * ramp[: len(x)]

    if is_stale:
        with pytest.raises(sot.SaveError, match=r"x.shape\[0\] > 16"):
            save_and_load(function, [InputSpec([None])])
        return
    loaded = save_and_load(function, [InputSpec([None])])
    for size in (1, 16, 300):
        assert_same_result(loaded, function, paddle.randn([size]))


def test_two_caches_of_different_sizes_are_both_checked(save_and_load):
    ramp, indices = paddle.arange(16, dtype="float32"), paddle.arange(8)

    def function(x, y):
        scale = paddle.arange(len(x), dtype="float32") if len(x) > len(ramp) else ramp
        product = x * scale[: len(x)] + y
        return paddle.stack([product, y]).gather(
            indices if len(x) == 8 else paddle.arange(len(x)), 1
        )

    loaded = save_and_load(function, [InputSpec([None])] * 2)
    for size in (3, 8, 40):
        assert_same_result(loaded, function, paddle.randn([size]), paddle.randn([size]))


def test_a_tensor_fill_value_makes_a_stored_tensor_state(save_and_load):
    class Accumulator(nn.Layer):
        def __init__(self):
            super().__init__()
            self.totals = [paddle.ones([])]

        def forward(self, x):
            result = paddle.full_like(x, self.totals[0])
            self.totals = [paddle.zeros([])]
            return result

    with pytest.raises(sot.SaveError, match="side effect"):
        save_and_load(Accumulator(), SEQUENCES[:1])


@pytest.mark.parametrize(
    ("build_layer", "shape"),
    [
        (lambda: nn.Sequential(nn.LayerNorm(37), nn.Linear(37, 2)), [5, 37]),
        (lambda: nn.Sequential(nn.MaxPool2D(2), nn.Flatten(), nn.Linear(196, 2)), [5, 1, 28, 29]),
    ],
)
def test_dynamic_axes_that_a_weight_determines_are_saved(build_layer, shape, save_and_load):
    layer, x = build_layer(), paddle.randn(shape)
    spec = InputSpec([size if size == 1 else None for size in shape])
    assert_same_result(save_and_load(layer, [spec]), layer, x)


def test_mask_with_four_dynamic_axes_is_saved(save_and_load):
    attention = nn.MultiHeadAttention(4, 2)

    def attend(x, mask):
        return attention(x, x, x, mask)

    loaded = save_and_load(attend, [SEQUENCES[0], InputSpec([None] * 4)])
    for mask_shape in ([3, 2, 5, 5], [1, 1, 1, 5]):
        assert_same_result(loaded, attend, paddle.randn([3, 5, 4]), paddle.randn(mask_shape))


def test_eight_dynamic_axes_have_small_examples(save_and_load):
    def function(x):
        return x.sum([1, 3, 5]) * x.shape[7]

    loaded = save_and_load(function, [InputSpec([None] * 8)])
    assert_same_result(loaded, function, paddle.randn([1, 2, 3, 1, 2, 3, 1, 4]))
