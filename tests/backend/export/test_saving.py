import copy
import dataclasses
import functools
import inspect
import os
import subprocess
import sys

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.static import InputSpec

import sot
from sot.backend.export import examples

ROWS = [InputSpec([None, 3])]
TABLE = paddle.to_tensor([1.0, 2.0, 3.0])


def compile_target(target, *args, **options):
    return paddle.jit.to_static(target, *args, backend="sot", **options)


def assert_same_tensors(actual, expected):
    pairs = zip(paddle.utils.flatten(actual), paddle.utils.flatten(expected), strict=True)
    for actual_tensor, expected_tensor in pairs:
        assert actual_tensor.dtype == expected_tensor.dtype
        np.testing.assert_allclose(
            actual_tensor.numpy(), expected_tensor.numpy(), 1e-4, 1e-5, strict=True
        )


@pytest.fixture
def path(tmp_path):
    paddle.seed(0)
    return str(tmp_path / "model")


def save_and_load(target, path, input_spec=None, **configs):
    paddle.jit.save(target, path, input_spec, **configs)
    return paddle.jit.load(path)


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(3, 4), nn.BatchNorm1D(4)
        self.offset = paddle.randn([4])

    def forward(self, x):
        return self.norm(self.linear(x)) + self.offset


class Decorated(Net):
    @compile_target(None, ROWS)
    def forward(self, x):
        return self.linear(x) + 1


def set_eval_mode(layer):
    layer.eval()
    return layer


class PlainObject:
    @compile_target(None, ROWS)
    def double(self, x):
        return x * 2


@paddle.jit.not_to_static
def double_eagerly(x):
    return x * 2


def build_with_reset_names():
    with paddle.utils.unique_name.guard():
        return nn.Linear(3, 3)


def build_hooked_layer():
    layer = set_eval_mode(Net())
    layer.register_forward_post_hook(lambda layer, inputs, output: output * 2)
    return compile_target(layer)


@pytest.mark.parametrize(
    ("build_target", "spec"),
    [
        (lambda: compile_target(set_eval_mode(Net())), ROWS),
        (lambda: compile_target(set_eval_mode(Net()), ROWS), None),
        (lambda: copy.deepcopy(compile_target(set_eval_mode(Net()), ROWS)), None),
        (lambda: nn.Sequential(Decorated()), ROWS),
        (Decorated, None),
        (lambda: Decorated().forward, None),
        (lambda: compile_target(lambda x: x / 2, ROWS), None),
        (lambda: sot.symbolic_translate(lambda x: x * TABLE), ROWS),
        (lambda: compile_target(set_eval_mode(Net()).forward), ROWS),
        (build_hooked_layer, ROWS),
        (lambda: PlainObject().double, None),
        (lambda: compile_target(lambda x: double_eagerly(x) + x), ROWS),
        (lambda: compile_target(nn.Sequential(paddle.jit.to_static(nn.Linear(3, 2)))), ROWS),
        (
            lambda: compile_target(
                nn.Sequential(build_with_reset_names(), build_with_reset_names())
            ),
            ROWS,
        ),
    ],
)
def test_layers_methods_and_functions_are_saved(build_target, spec, path):
    target = build_target()
    loaded = save_and_load(target, path, spec)
    for rows in (1, 9):
        x = paddle.randn([rows, 3])
        assert_same_tensors(loaded(x), target(x))


def compute_with_sizes(x):
    rows, length = x.shape[0], x.shape[1]
    ramp = paddle.arange(length).astype("float32") * length**-0.5
    return (x.sum(-1) + ramp).reshape([rows * length]) / rows, x[:, : length // 2 + 1]


def attend_causally(x):
    length = x.shape[1]
    mask = paddle.triu(paddle.full([length, length], float("-inf")), 1)
    return F.softmax(x @ x.transpose([0, 2, 1]) + mask)


def write_in_place(x):
    y = x + 1
    first = y[0]
    y[..., 0] = 5
    y.add_(x)
    return y, first * 2


def use_python_features(x):
    scales = {name: float(np.sqrt(n)) for n, name in enumerate("abc", 1)}
    try:
        return x * scales["d"]
    except KeyError:
        return sum(part * scale for part, scale in zip(x.unbind(-1), scales.values(), strict=True))


def read_sizes_from_tensors(x):
    rows, length, width = paddle.shape(x)
    assert width > 1 and x.numel() != 0 and paddle.arange(rows) is not None
    return paddle.ones([rows, length]).reshape([int(rows) * int(length)]) * x.sum()


def concat_empty_cache(x):
    cache = paddle.empty([x.shape[0], 0, 3])
    return paddle.concat([cache, x, x[:, :0]], axis=1).reshape([x.shape[0], -1])


@functools.lru_cache
def merge_leading_axes(shape):
    return [shape[0] * shape[1], *shape[2:]]


@functools.cache
def get_noise(width):
    return paddle.randn([width])


get_noise(3)


def call_cached_functions(x):
    return x.reshape(merge_leading_axes(tuple(x.shape))) + get_noise(x.shape[2])


def use_constants(x):
    return x[..., [2, 0]] * paddle.to_tensor(np.array([1.5, -np.inf], "float32")), x, x


@pytest.mark.parametrize(
    "function",
    [
        compute_with_sizes,
        attend_causally,
        write_in_place,
        read_sizes_from_tensors,
        concat_empty_cache,
        use_python_features,
        use_constants,
        call_cached_functions,
        lambda x: x[x > 0.5],
        lambda x: x + 1,
        lambda x: paddle.concat([paddle.to_tensor([]), x.flatten()]) * TABLE[0],
        lambda x: (x.std(1, unbiased=False), x.var() * x.size),
        lambda x: (x.view([-1]), x.reshape(paddle.shape(x).tolist()[::-1])),
        lambda x: (x + np.arange(3, dtype="float32"), x * paddle.assign(np.ones(3, "float32"))),
        lambda x: paddle.unique(x.round(), return_counts=True),
        lambda x: paddle.to_tensor([[x.shape[0], round(x.shape[1] / 4), 1]], "float32") * x[0],
        lambda x: (paddle.arange(9) / len(x), paddle.arange(9) >= x.shape[1] / 4, x.sum()),
    ],
)
def test_function_with_two_dynamic_axes_matches_eager(function, path):
    loaded = save_and_load(compile_target(function), path, [InputSpec([None, None, 3])])
    for shape in ([1, 1, 3], [4, 30, 3]):
        x = paddle.rand(shape) + 0.4
        assert_same_tensors(loaded(x), function(x))


def test_dynamic_axes_with_equal_examples_stay_independent(path):
    def attend(query, keys):
        scores = query @ keys.transpose([0, 2, 1])
        return scores.reshape([query.shape[0], query.shape[1] * keys.shape[1]])

    loaded = save_and_load(compile_target(attend), path, [InputSpec([None, None, 3])] * 2)
    query, keys = paddle.randn([5, 2, 3]), paddle.randn([5, 7, 3])
    assert_same_tensors(loaded(query, keys), attend(query, keys))


def test_convolution_accepts_dynamic_height_and_width(path):
    layers = nn.Conv2D(3, 4, 3, 2), nn.MaxPool2D(2), nn.Upsample(scale_factor=2), nn.Flatten()
    net = nn.Sequential(*layers)
    loaded = save_and_load(compile_target(net), path, [InputSpec([None, 3, None, None])])
    x = paddle.randn([3, 3, 21, 34])
    assert_same_tensors(loaded(x), net(x))


@pytest.mark.parametrize(
    "get_size",
    [
        lambda x: x.shape[2:],
        lambda x: [x.shape[2] * 2, 5],
        lambda x: paddle.shape(x)[2:],
        lambda x: paddle.shape(x)[2:] * 2,
    ],
)
def test_interpolation_to_a_dynamic_size_matches_eager(get_size, path):
    def resize(x):
        return F.interpolate(F.avg_pool2d(x, 2), get_size(x), mode="bilinear")

    loaded = save_and_load(compile_target(resize), path, [InputSpec([None, 1, None, None])])
    x = paddle.randn([3, 1, 21, 34])
    assert_same_tensors(loaded(x), resize(x))


def test_numbers_keep_their_precision(path):
    def mix(x, ids):
        reals = x * 0.1 + 0.3, x / 3, x**0.3, x.clip(0.1, 0.7), paddle.full_like(x, 0.1)
        return *reals, (ids * 1000000007 + 16777217) % 998244353

    loaded = save_and_load(
        compile_target(mix), path, [InputSpec([None], "float64"), InputSpec([None], "int64")]
    )
    inputs = paddle.rand([9], "float64"), paddle.arange(9)
    for actual, expected in zip(loaded(*inputs), mix(*inputs), strict=True):
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), 1e-14, strict=True)


def test_a_dynamic_size_is_an_output_and_a_constant_is_not(path):
    loaded = save_and_load(
        compile_target(lambda x: (None, x.shape[1], x.shape[0] * 2, -x)), path, ROWS
    )
    x = paddle.randn([5, 3])
    assert_same_tensors(loaded(x), [paddle.to_tensor(10), -x])


def test_example_integers_are_valid_for_their_kernels(path):
    def pool(image, boxes, counts, divisors):
        pooled = paddle.vision.ops.roi_align(image, boxes, counts.astype("int32"), 2)
        return pooled, divisors // divisors

    corners = paddle.rand([50, 4]).cumsum(1)
    inputs = paddle.rand([2, 1, 8, 8]), corners, paddle.to_tensor([20, 30]), paddle.arange(1, 40)
    assert_same_tensors(save_and_load(compile_target(pool), path, inputs)(*inputs), pool(*inputs))


def test_save_without_weights_removes_earlier_weight_file(path):
    paddle.jit.save(compile_target(nn.Linear(3, 3)), path, ROWS)
    assert_same_tensors(
        save_and_load(compile_target(lambda x: -x), path, ROWS)(TABLE[None]), -TABLE[None]
    )


def test_compiled_forward_keeps_its_signature(path):
    layer, ids = compile_target(nn.Embedding(5, 3)), paddle.to_tensor([4, 0, 2])
    assert list(inspect.signature(layer.forward).parameters) == ["x"]
    assert inspect.getfullargspec(layer.forward).args == ["self", "x"]
    assert_same_tensors(save_and_load(layer, path, [InputSpec([None], "int64")])(ids), layer(ids))


def test_loop_over_a_dynamic_size_is_rejected_after_one_simulation(path, monkeypatch):
    lengths, capture = [], examples.CapturedPath

    def record_call(function, arguments, *options):
        lengths.append(len(arguments[0]))
        return capture(function, arguments, *options)

    monkeypatch.setattr(examples, "CapturedPath", record_call)
    with pytest.raises(sot.SaveError, match="leaves dynamic"):
        paddle.jit.save(compile_target(loop_over_dynamic_size), path, ROWS)
    assert lengths == [2]


def test_copied_recurrent_layer_is_saved_with_static_sizes(path):
    layer, x = copy.deepcopy(set_eval_mode(nn.GRU(3, 4))), paddle.randn([2, 5, 3])
    assert_same_tensors(save_and_load(compile_target(layer), path, [x])(x), layer(x))


def test_recurrent_layer_is_saved_with_dynamic_axes(path):
    layer, x = set_eval_mode(nn.LSTM(3, 4)), paddle.randn([5, 9, 3])
    assert_same_tensors(
        save_and_load(compile_target(layer), path, [InputSpec([None, None, 3])])(x), layer(x)
    )


def test_an_unused_argument_stays_an_input(path):
    loaded = save_and_load(compile_target(lambda label, x: F.dropout(x, 0.9)), path, ROWS * 2)
    x = paddle.randn([4, 3])
    assert_same_tensors(loaded(-x, x), x)


def test_legacy_operator_is_saved(path):
    def detect(boxes, scores):
        options = {"score_threshold": 0.1, "nms_top_k": 9, "keep_top_k": 4, "nms_threshold": 0.5}
        options |= {"normalized": True, "nms_eta": 1.0, "background_label": -1}
        pairs = [item for pair in options.items() for item in pair]
        return paddle._legacy_C_ops.multiclass_nms3(boxes, scores, None, *pairs)[::2]

    loaded = save_and_load(
        compile_target(detect), path, [InputSpec([None, 6, 4]), InputSpec([None, 2, 6])]
    )
    boxes, scores = paddle.rand([3, 6, 4]).cumsum(-1), paddle.rand([3, 2, 6])
    assert_same_tensors(loaded(boxes, scores), detect(boxes, scores))


def test_nested_arguments_and_results_are_flattened(path):
    @dataclasses.dataclass
    class Pair:
        total: paddle.Tensor
        parts: dict

    def combine(batch, gain):
        a, b = batch["a"], batch["b"][0]
        return Pair((a + b) * gain, {"z": -a, "y": -b})

    loaded = save_and_load(compile_target(combine), path, [{"b": ROWS, "a": ROWS[0]}, 3])
    a, b = paddle.randn([4, 3]), paddle.randn([4, 3])
    assert_same_tensors(loaded(a, b), [(a + b) * 3, -b, -a])


def test_input_spec_defaults_to_the_recorded_calls(path):
    layer, other = compile_target(nn.Linear(3, 2)), compile_target(nn.Linear(5, 2))
    with pytest.raises(ValueError, match="needs an input_spec"):
        paddle.jit.save(compile_target(lambda x: x + 1), path)
    layer(paddle.randn([2, 3])), layer(paddle.randn([4, 3])), other(paddle.randn([2, 5]))
    x = paddle.randn([7, 3])
    assert_same_tensors(save_and_load(layer, path)(x), layer(x))


@pytest.mark.parametrize("function", [lambda x, *, k=1: x * k, lambda x, **k: x * k.get("k", 1)])
def test_a_call_with_a_keyword_leaves_no_spec(function, path):
    function = compile_target(function)
    function(TABLE)
    assert_same_tensors(save_and_load(function, path)(TABLE), TABLE)
    function(TABLE, k=2)
    with pytest.raises(ValueError, match="needs an input_spec"):
        paddle.jit.save(function, path)


def test_a_call_on_data_that_contains_itself_leaves_no_spec(path):
    function, loop = compile_target(lambda x, data: x + 1), []
    loop += [loop] * 100
    function(paddle.ones([1]), loop)
    with pytest.raises(ValueError, match="needs an input_spec"):
        paddle.jit.save(function, path)


def test_other_methods_are_saved_with_paddle_options(path):
    class MultiMethodLayer(Decorated):
        @compile_target(None, ROWS)
        def both(self, x):
            return -x, self.linear(x)

        @compile_target(None, property=True)
        def version(self):
            return 3

    layer, x = MultiMethodLayer(), paddle.randn([2, 3])
    loaded = save_and_load(layer, path)
    assert_same_tensors([loaded(x), loaded.both(x)], [layer(x), layer.both(x)])
    assert_same_tensors(
        save_and_load(layer.both, path + "_pruned", output_spec=[1])(x), layer.linear(x)
    )
    paddle.jit.save(layer, path + "_combined", combine_params=True)
    assert os.path.exists(path + "_combined.meta")


def test_an_attribute_that_no_call_reads_is_dropped(path):
    class FeatureRecorder(nn.Linear):
        def forward(self, x):
            self.features = [super().forward(x)]
            self.names = [self.features[0].name]
            return self.features[0].tanh()

    layer, x = compile_target(FeatureRecorder(3, 2)), paddle.randn([5, 3])
    expected, (features,) = layer(x), layer.features
    assert_same_tensors(save_and_load(layer, path, ROWS)(x), expected)
    assert layer.features[0] is features


def test_store_of_a_cache_computed_from_sizes_is_dropped(path):
    class RampCache(nn.Layer):
        def __init__(self):
            super().__init__()
            self.ramp = None

        def forward(self, x):
            if self.ramp is None or self.ramp.shape[0] != x.shape[0]:
                self.ramp = paddle.arange(x.shape[0], dtype="float32")
            return x * self.ramp[:, None]

    layer, x = compile_target(RampCache()), paddle.randn([9, 3])
    layer(x[:2])
    loaded = save_and_load(layer, path, ROWS)
    assert layer.ramp.shape == [2]
    assert_same_tensors(loaded(x), layer(x))


def branch_on_tensor_value(x):
    y = x + 1
    if y.sum() > 0:  # here
        return y
    return -y


def append_to_log(x, log=[]):  # noqa: B006
    log.append(x)  # here
    return x + 1


def print_message(x):
    print("called")  # here
    return x + 1


class CallCounter(nn.Layer):
    calls = 0

    def forward(self, x):
        self.calls += 1  # here
        return x + 1


class RunningSum(nn.Layer):
    def __init__(self):
        super().__init__()
        self.history = [paddle.ones([3])]

    def forward(self, x):
        self.history = [self.history[0] + x.sum(0)]  # here
        return x * self.history[0]


class ShapeHistory(nn.Layer):
    def __init__(self):
        super().__init__()
        self.last = [paddle.ones([1, 3])]

    def forward(self, x):
        y, self.last = x + len(self.last[0]), [x * 2]  # here
        return y


def write_argument(x):
    return x.scale_(2.0)  # here


def write_through_view(x):
    y = x + 1
    y[0].scale_(2.0)  # here
    return y


def loop_over_dynamic_size(x):
    total = x[0]
    for row in range(1, x.shape[0]):
        total = total + x[row]  # here
    return total


def branch_on_dynamic_size(x):
    if x.shape[0] > 700:
        return x - 1  # here
    return x + 1


def branch_on_shape_tensor(x):
    if paddle.shape(x)[0] > 700:
        return x - 1  # here
    return x + 1


def branch_on_whole_shape(x):
    if (paddle.shape(x) > 700).any():  # here
        return x - 1
    return x + 1


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        (branch_on_shape_tensor, "leaves dynamic"),
        (branch_on_whole_shape, "holds a dynamic size"),
        (branch_on_tensor_value, "TENSOR_VALUE"),
        (append_to_log, "side effect"),
        (print_message, "side effect"),
        (CallCounter(), "side effect"),
        (RunningSum(), "side effect"),
        (ShapeHistory(), "side effect"),
        (write_argument, "writes to an argument"),
        (write_through_view, "writes to a view"),
        (loop_over_dynamic_size, "leaves dynamic"),
        (branch_on_dynamic_size, "leaves dynamic"),
    ],
)
def test_save_error_names_the_line_and_changes_no_file(target, cause, path, tmp_path, capsys):
    paddle.jit.save(compile_target(nn.Linear(3, 3)), path, ROWS)
    files = {file: file.read_bytes() for file in tmp_path.iterdir()}
    source = inspect.getsource(getattr(target, "forward", target))
    line = next(text.strip() for text in source.splitlines() if text.endswith("# here"))
    with pytest.raises(sot.SaveError, match=cause) as raised:
        paddle.jit.save(compile_target(target), path, ROWS)
    assert line in str(raised.value) and "capture.py" not in str(raised.value)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == files
    assert not capsys.readouterr().out and not append_to_log.__defaults__[0]


def test_save_does_not_affect_training(path):
    def train(prepare, callback):
        paddle.seed(0)
        layer = prepare(nn.Sequential(Net(), nn.Dropout(0.5)))
        optimizer = paddle.optimizer.SGD(0.1, layer.parameters())
        for step in range(4):
            layer(paddle.randn([8, 3])).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()
            if step == 1:
                callback(layer)
        return layer.state_dict()

    expected = train(lambda layer: layer, lambda layer: None)
    actual = train(compile_target, lambda layer: paddle.jit.save(layer, path, ROWS))
    assert list(actual) == list(expected)
    assert_same_tensors(actual, expected)


def test_a_layer_saved_while_training_evaluates_and_fine_tunes(path):
    layer, x = compile_target(nn.Sequential(Net(), nn.Dropout(0.5))), paddle.randn([5, 3])
    loaded = save_and_load(layer, path, ROWS)
    assert_same_tensors(loaded(x), set_eval_mode(layer)(x))
    loaded.train()
    loaded(x).square().sum().backward()
    assert sum(parameter.grad is not None for parameter in loaded.parameters()) == 4


LOADER = """
import sys, numpy as np, paddle
from paddle import inference
path = sys.argv[1]
x, expected = np.load(path + ".npz").values()
config = inference.Config(path + ".json", path + ".pdiparams")
predictor = inference.create_predictor(config)
assert predictor.get_input_names() == ["x"]
for y in (paddle.jit.load(path)(paddle.to_tensor(x)), predictor.run([paddle.to_tensor(x)])[0]):
    np.testing.assert_allclose(y.numpy(), expected, 1e-4, 1e-5)
assert "sot" not in sys.modules
"""


def test_saved_program_loads_in_a_process_without_sot(path):
    layer, x = set_eval_mode(Net()), paddle.randn([5, 3])
    np.savez(path + ".npz", x.numpy(), layer(x).numpy())
    paddle.jit.save(compile_target(layer), path, [InputSpec([None, 3])])
    process = subprocess.run(
        [sys.executable, "-c", LOADER, path], capture_output=True, text=True, timeout=300
    )
    assert process.returncode == 0, process.stderr
