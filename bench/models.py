"""The models that are timed, written as their users would write them. Weights are random."""

import math

import paddle
import paddle.nn.functional as F
from paddle import nn


class Recurrent(nn.Layer):
    """A gated recurrent unit, stepped by a Python loop."""

    def __init__(self, features, width):
        super().__init__()
        self.width = width
        self.from_input = nn.Linear(features, 3 * width)
        self.from_state = nn.Linear(width, 3 * width)

    def forward(self, sequence):
        state = paddle.zeros([sequence.shape[0], self.width])
        states = []
        for step in range(sequence.shape[1]):
            input_gates = self.from_input(sequence[:, step]).chunk(3, axis=-1)
            state_gates = self.from_state(state).chunk(3, axis=-1)
            reset, update = (
                F.sigmoid(input_gates[0] + state_gates[0]),
                F.sigmoid(input_gates[1] + state_gates[1]),
            )
            state = update * state + (1 - update) * paddle.tanh(
                input_gates[2] + reset * state_gates[2]
            )
            states.append(state)
        return paddle.stack(states, axis=1)


class Encoder(nn.Layer):
    def __init__(self, width, heads, depth):
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0.0, activation="gelu")
        self.layers = nn.TransformerEncoder(layer, depth)

    def forward(self, x):
        return self.layers(x).mean(1)


class CausalAttention(nn.Layer):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.project_in = nn.Linear(width, 3 * width)
        self.project_out = nn.Linear(width, width)

    def forward(self, x, past):
        batch, length, width = x.shape
        split = self.project_in(x).reshape([batch, length, 3, self.heads, -1])
        query, key, value = split.transpose([2, 0, 3, 1, 4]).unbind()
        if past is not None:
            key, value = paddle.concat([past[0], key], 2), paddle.concat([past[1], value], 2)
        scores = paddle.matmul(query, key, transpose_y=True) / math.sqrt(query.shape[-1])
        if length > 1:
            key_count = key.shape[2]
            scores = scores + paddle.triu(
                paddle.full([length, key_count], -1e9), key_count - length + 1
            )
        context = (F.softmax(scores) @ value).transpose([0, 2, 1, 3])
        return self.project_out(context.reshape([batch, length, width])), (key, value)


class TransformerBlock(nn.Layer):
    def __init__(self, width, heads):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = CausalAttention(width, heads)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x, past):
        attended, present = self.attention(self.norm(x), past)
        x = x + attended
        return x + self.feed_forward(x), present


class LanguageModel(nn.Layer):
    """A decoder in the style of GPT-2, with a cache of keys and values."""

    def __init__(self, vocabulary=2048, width=384, heads=6, depth=3):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(256, width)
        self.blocks = nn.LayerList([TransformerBlock(width, heads) for _ in range(depth)])
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, tokens, cache=None):
        start = cache[0][0].shape[2] if cache else 0
        x = self.tokens(tokens) + self.positions(paddle.arange(start, start + tokens.shape[1]))
        presents = []
        for block, past in zip(self.blocks, cache or [None] * len(self.blocks), strict=True):
            x, present = block(x, past)
            presents.append(present)
        return self.head(x), presents


class FocalDiceLoss(nn.Layer):
    """A segmentation loss: long element-wise chains and a few sums."""

    def __init__(self, classes):
        super().__init__()
        self.temperature = self.create_parameter([classes, 1, 1])
        self.prior = self.create_parameter([classes, 1, 1], is_bias=True)

    def forward(self, logits, target):
        logits = logits * self.temperature.exp() + self.prior
        probabilities = F.sigmoid(logits)
        entropy = F.relu(logits) - logits * target + paddle.log1p(paddle.exp(-logits.abs()))
        residual = probabilities * (1 - target) + (1 - probabilities) * target
        focal = (0.25 * target + 0.75 * (1 - target)) * residual**2 * entropy
        overlap = 2 * (probabilities * target).sum([2, 3]) + 1
        return focal.mean([2, 3]) + 1 - overlap / ((probabilities + target).sum([2, 3]) + 1)


class RoutedExperts(nn.Layer):
    """Python picks each layer's expert from a tensor's value, which breaks the graph."""

    def __init__(self, width, experts, depth):
        super().__init__()
        self.routers = nn.LayerList([nn.Linear(width, experts) for _ in range(depth)])
        self.experts = nn.LayerList(
            [build_perceptron(width, 2 * width, width) for _ in range(experts)]
        )

    def forward(self, x):
        for router in self.routers:
            weights = F.softmax(router(x).mean(0))
            expert = self.experts[weights.argmax().item()]
            x = F.layer_norm(x + weights.max() * expert(x), x.shape[-1:])
        return x


def build_perceptron(features, width, outputs):
    return nn.Sequential(
        nn.Linear(features, width),
        nn.Silu(),
        nn.Linear(width, width),
        nn.Silu(),
        nn.Linear(width, outputs),
    )


def build_mlp():
    return build_perceptron(96, 192, 16), [paddle.randn([16, 96])]


def build_recurrent():
    return Recurrent(48, 96), [paddle.randn([4, 24, 48])]


def build_encoder():
    return Encoder(192, 6, 3), [paddle.randn([2, 96, 192])]


def build_decoder_prefill():
    return LanguageModel(), [paddle.randint(0, 2048, [1, 96])]


def build_decoder_step():
    model, (prompt,) = build_decoder_prefill()
    with paddle.no_grad():
        _, cache = model(prompt)
    return model, [prompt[:, :1].contiguous(), [[t.contiguous() for t in pair] for pair in cache]]


def build_convnet():
    return paddle.vision.models.resnet34(num_classes=100), [paddle.randn([2, 3, 96, 96])]


def build_segmentation_loss():
    shape = [4, 8, 64, 64]
    return FocalDiceLoss(8), [paddle.randn(shape), (paddle.rand(shape) < 0.2).astype("float32")]


def build_routed_experts():
    return RoutedExperts(96, 4, 6), [paddle.randn([32, 96])]


MODELS = {
    build.__name__.removeprefix("build_"): build
    for build in (
        build_mlp,
        build_recurrent,
        build_encoder,
        build_decoder_prefill,
        build_decoder_step,
        build_convnet,
        build_segmentation_loss,
        build_routed_experts,
    )
}


def count_forward_flops(model, inputs):
    """Count two FLOPs per multiply-add in the matmuls and convolutions of one `model` call."""
    counts = []

    def count_layer_flops(layer, arguments, output):
        if isinstance(layer, nn.Linear):
            counts.append(2 * math.prod(output.shape) * layer.weight.shape[0])
        elif isinstance(layer, nn.Conv2D):
            counts.append(2 * math.prod(output.shape) * math.prod(layer.weight.shape[1:]))
        elif isinstance(layer, nn.MultiHeadAttention):
            counts.append(4 * math.prod(output.shape) * arguments[1].shape[1])
        elif isinstance(layer, CausalAttention):
            context, (keys, _) = output
            counts.append(4 * math.prod(context.shape) * keys.shape[2])

    hooks = [layer.register_forward_post_hook(count_layer_flops) for layer in model.sublayers()]
    model(*inputs)
    for hook in hooks:
        hook.remove()
    return sum(counts)
