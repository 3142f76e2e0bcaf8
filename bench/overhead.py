"""The cost of compiling code that has little to gain: `python -m bench.overhead`.

The command fails if `auto` is more than a tenth and half a microsecond slower than eager on any
program, or if `x + 1` on `replay` takes more than 1.5 times eager and a microsecond.
"""

import itertools
import json
import random
import sys
import threading
import time

import numpy as np
import paddle

import sot

WARM_UP, ROUNDS, CALLS = 10_000, 7, 1000
LOCK = threading.Lock()


def sum_squares(x, step):
    return sum(n * n for n in range(step % 300))


def call_helpers(x, step):
    return x * sum(max(0.5, random.random()) for _ in range(100))


def break_per_operator(x, step):
    for _ in range(20):
        x = x + random.random()
    return x


def read_items(x, step):
    return [x[n, 0].item() for n in range(4)]


def add_under_lock(x, step):
    with LOCK:
        return x + 1


def catch_index_error(x, step):
    try:
        return x[9]
    except IndexError:
        return x


PROGRAMS = {
    "no tensor work": sum_squares,
    "helper calls": call_helpers,
    "a break for each operator": break_per_operator,
    "reading items": read_items,
    "under a lock": add_under_lock,
    "caught error": catch_index_error,
    "one operator": lambda x, step: x + 1,
    "one view": lambda x, step: x[0],
    "a library call": lambda x, step: (json.dumps([step]), x + 1),
    "new numbers": lambda x, step: x * (step / 7),
    "new numpy numbers": lambda x, step: x * np.float32(step),
    "new keys": lambda x, step: x * len({f"key{step}": 1}),
    "new lengths": lambda x, step: paddle.stack([x] * (1 + step % 200)),
}


def time_functions(functions, next_arguments):
    """Return the best microseconds per call of `functions`, alternating on fresh arguments."""

    def time_round(function, calls):
        batch = [next_arguments() for _ in range(calls)]
        start = time.process_time()
        for arguments in batch:
            function(*arguments)
        return (time.process_time() - start) / calls * 1e6

    time_round(functions[-1], WARM_UP)
    rounds = [[time_round(function, CALLS) for function in functions] for _ in range(ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def check_overhead(name, function, next_arguments, executor, factor, slack_microseconds):
    compiled = sot.symbolic_translate(function, executor=executor)
    eager, compiled_time = time_functions([function, compiled], next_arguments)
    limit = factor * eager + slack_microseconds
    print(f"{name:26} {executor:8} {eager:9.2f} {compiled_time:9.2f} {limit:9.2f}", flush=True)
    return compiled_time <= limit


def main():
    x, steps = paddle.ones([4, 4]), itertools.count()
    print(f"{'program':26} {'executor':8} {'eager us':>9} {'sot us':>9} {'limit':>9}")
    results = [check_overhead("x + 1", lambda x: x + 1, lambda: (x,), "replay", 1.5, 1)]
    for name, program in PROGRAMS.items():
        results.append(check_overhead(name, program, lambda: (x, next(steps)), "auto", 1.1, 0.5))
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
