"""Translation time and memory at 1,000, 10,000 and 100,000 operators: `python -m bench.scaling`.

Each figure is the first call of a compiled function in a fresh fork. The command fails if ten
times the size costs more than twelve times the time or the memory.
"""

import argparse
import itertools
import resource
import sys
import time

import paddle

import sot
from bench.processes import run_in_fork

SIZES = (1_000, 10_000, 100_000)
MAX_RATIO = 12


def run_chain(x, operator_count):
    for _ in range(operator_count // 2):
        x = x * 0.999 + 0.01
    return x


def run_fan_out(x, operator_count):
    """Apply `operator_count` distinct operators to `x`, and return every result."""
    return [x + float(n) for n in range(operator_count)]


def run_layers(x, operator_count, stack):
    for layer in stack[: operator_count // 4]:
        x = layer(x)
    return x


class ResidualLayer(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = paddle.eye(8)

    def forward(self, x):
        return x + (x @ self.weight).tanh() * 0.001


PROGRAMS = {"chain": run_chain, "fan": run_fan_out, "layers": run_layers}


def measure_first_call(name, operator_count, executor):
    """Return the first call's CPU seconds, its peak memory growth in MB, and its executors."""
    program, x = PROGRAMS[name], paddle.ones([2, 8])
    extra_arguments = (
        [[ResidualLayer() for _ in range(operator_count // 4)]] if program is run_layers else []
    )
    sot.symbolic_translate(program, executor=executor)(x, 8, *extra_arguments)
    sot.reset()
    compiled = sot.symbolic_translate(program, full_graph=True, executor=executor)
    memory, start = get_peak_megabytes(), time.perf_counter()
    compiled(x, operator_count, *extra_arguments)
    return time.perf_counter() - start, get_peak_megabytes() - memory, "+".join(sot.stats().runs)


def get_peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure_minimum(name, operator_count, executor, repeats):
    return min(
        run_in_fork(measure_first_call, name, operator_count, executor) for _ in range(repeats)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--executor", default="replay")
    parser.add_argument("--repeats", type=int, default=3, help="the fastest is shown")
    options = parser.parse_args()
    print(
        f"{'program':8} {'operators':>9} {'seconds':>8} {'ratio':>6} {'MB':>7} {'ratio':>6}  ran on"
    )
    worst = 0.0
    for name in options.programs:
        rows = [measure_minimum(name, size, options.executor, options.repeats) for size in SIZES]
        for size, (before, row) in zip(SIZES, itertools.pairwise([None, *rows]), strict=True):
            ratios = [row[i] / before[i] for i in (0, 1)] if before else []
            worst = max([worst, *ratios])
            time_ratio, memory_ratio = [f"{ratio:.1f}" for ratio in ratios] or ("", "")
            print(
                f"{name:8} {size:9,} {row[0]:8.2f} {time_ratio:>6}"
                f" {row[1]:7.1f} {memory_ratio:>6}  {row[2]}"
            )
    return worst > MAX_RATIO


if __name__ == "__main__":
    sys.exit(main())
