"""Speed with dynamic shapes: `python -m bench.sizes`.

A decoder steps through 400 cache lengths, and an encoder gets 400 batches of random size and
length, also in training. After warm-up, a sample of those calls is timed against eager and against
code for static shapes.
"""

import argparse
import random
import statistics
import sys
import time

import paddle

import sot
from bench.models import Encoder, LanguageModel

CALLS = 400
SAMPLES = 5
ROUNDS = 9
MAX_TRANSLATIONS = 3
MAX_COMPILE_SECONDS = 3.0
MAX_SLOWDOWN = 1.2


def generate_decoder_calls(model):
    """Yield the arguments of each decoding step, given the previous step's result."""
    cache = None
    for _ in range(CALLS):
        tokens = paddle.randint(0, 1000, [1, 1])
        _, cache = yield tokens, cache


def generate_random_batches(width):
    rng = random.Random(0)
    for _ in range(CALLS):
        yield (paddle.randn([rng.randint(1, 8), rng.randint(8, 128), width]),)


def build_decoder_case():
    model = LanguageModel()
    model.positions = paddle.nn.Embedding(CALLS, model.positions.weight.shape[1])
    return model, generate_decoder_calls(model)


def build_encoder_case():
    return Encoder(192, 6, 3), generate_random_batches(192)


def make_inference_step(model):
    return paddle.no_grad()(model)


def make_training_step(model):
    def step(*arguments):
        output = model(*arguments)
        output.cos().mean().backward()
        return output

    return step


def time_call(function, arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def run_first_pass(compiled, calls):
    """Make all `calls`, and return the CPU seconds spent compiling and sample arguments."""
    result, samples, slowest_calls = None, [], []
    for index in range(CALLS):
        arguments = calls.send(result)
        elapsed, result = time_call(compiled, arguments)
        slowest_calls.append((elapsed, arguments))
        slowest_calls = sorted(slowest_calls, key=lambda pair: -pair[0])[:12]
        if index % (CALLS // SAMPLES) == CALLS // SAMPLES // 2:
            samples.append(arguments)
    return sum(
        elapsed - time_call(compiled, arguments)[0] for elapsed, arguments in slowest_calls
    ), samples


def measure_case(name, model, calls, mode=make_inference_step):
    model.eval()
    sot.reset()
    eager, dynamic = mode(model), mode(compile_with_new_cache(model, "auto"))
    compile_seconds, samples = run_first_pass(dynamic, calls)
    stats = sot.stats()

    totals = [0.0, 0.0, 0.0]
    for arguments in samples:
        static = mode(compile_with_new_cache(model, "native"))
        static(*arguments)
        expected, actual = (
            paddle.utils.flatten(function(*arguments))[0] for function in (eager, dynamic)
        )
        if not paddle.allclose(expected, actual, 1e-3, 1e-4):
            error = float((expected - actual).abs().max())
            raise AssertionError(f"{name} differs from eager by up to {error:.1e}")
        rounds = [
            [time_call(f, arguments)[0] for f in (eager, static, dynamic)] for _ in range(ROUNDS)
        ]
        totals = [t + statistics.median(column) for t, *column in zip(totals, *rounds, strict=True)]
    eager_time, static, warm = (1000 * total / SAMPLES for total in totals)
    print(
        f"{name:10} {stats.translations:12} {compile_seconds:11.2f} {eager_time:9.2f} {static:9.2f}"
        f" {warm:11.2f} {warm / static:9.2f}x {eager_time / warm:8.2f}x"
    )
    return (
        stats.translations <= MAX_TRANSLATIONS
        and compile_seconds <= MAX_COMPILE_SECONDS
        and warm <= MAX_SLOWDOWN * static
    )


def compile_with_new_cache(model, executor):
    """Compile `model` with its own code cache but shared weights, so CPU caches favor no engine."""
    function = eval("lambda *arguments: model(*arguments)", {"model": model})
    return sot.symbolic_translate(function, executor=executor)


CASES = {
    "decoder": build_decoder_case,
    "encoder": build_encoder_case,
    "training": lambda: (*build_encoder_case(), make_training_step),
}
HEADING = "model      translations compiling s  eager ms static ms  dynamic ms  of static  speed-up"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    names = parser.parse_args().cases
    print(HEADING)
    results = [measure_case(name, *CASES[name]()) for name in names]
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
