"""The random programs, with Paddle's tensors."""

import random
from functools import partial

import paddle
from program_generator import generate_program, run_program

import sot

tensor = partial(paddle.to_tensor, dtype="float64")


def test_seeded_programs_match_eager_on_paddle_tensors(soak, record_property):
    count, fallbacks = 20_000 if soak else 400, 0
    for seed in range(count):
        sot.reset()
        program = generate_program(random.Random(f"paddle {seed}"))
        translated = run_program(
            program, tensor, partial(sot.symbolic_translate, executor="replay")
        )
        assert translated == run_program(program, tensor), f"seed {seed}:\n{program}"
        fallbacks += sot.stats().fallbacks > 0
    record_property("programs", {"run": count, "with a fallback": fallbacks})
    assert fallbacks <= count // 10
