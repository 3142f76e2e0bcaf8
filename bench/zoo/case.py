"""The description of one model of a suite, and input factories."""

from collections.abc import Callable
from typing import NamedTuple

import paddle

SHAPE_COUNT = 3


def call_once(model, *inputs):
    return model(*inputs)


class Case(NamedTuple):
    model: paddle.nn.Layer
    make_inputs: Callable[[int], tuple]  # takes a shape index; shape 0 is timed
    run: Callable = call_once
    computes_gradients: bool = False  # inside `forward`, so it cannot run under `no_grad`
    gradient_modes: tuple[str, ...] = ("eval", "train")
    calibration_calls: int = 1  # calls that set its batch norms' statistics


def bind_keywords(**options):
    return lambda model, *inputs: model(*inputs, **options)


def make_image_factory(batch, side, step=32, channels=3):
    """Return an input factory whose batch size, height and width grow with the shape index."""
    return lambda shape_index: (
        paddle.randn(
            [
                batch + shape_index,
                channels,
                side + step * (shape_index // 2),
                side + step * shape_index,
            ]
        ),
    )


def make_token_ids(batch, length, shape_index):
    return paddle.randint(5, 1000, [batch + shape_index, length - 5 * shape_index])


def make_token_factory(batch, length):
    return lambda shape_index: (make_token_ids(batch, length, shape_index),)


def decode_with_cache(model, ids, steps=3, cache="past_key_values"):
    """Prefill `model` with `ids`, then decode the last `steps` tokens through its KV cache."""
    output = model(ids[:, :-steps], use_cache=True, return_dict=True)
    logits = [output.logits]
    for token in ids[:, -steps:].split(steps, axis=1):
        output = model(token, use_cache=True, return_dict=True, **{cache: output.past_key_values})
        logits.append(output.logits)
    return logits


class CaseRegistry(dict):
    """Maps the name of each model of a suite to the `build_<name>` function of its case."""

    def register(self, build_model):
        self[build_model.__name__.removeprefix("build_")] = build_model
        return build_model
