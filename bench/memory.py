"""The memory of a whole training step, eager and compiled, and its growth over many steps.

python -m bench.memory [model ...] [--steps N] [--file workloads.py]

The peak is the resident memory of warm steps above that of a process that has built the model and
loaded LLVM. So it includes the optimizer's state, and the memory that compilation retains.
It needs Linux and glibc.
"""

import argparse
import ctypes
import gc
import re
from pathlib import Path

import sot
from bench.measure import WARM_UP_CALLS
from bench.models import MODELS
from bench.processes import run_in_fork
from bench.step import add_model_arguments, get_selected_models, make_training_step


def read_status_megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure_memory(step, count):
    """Run `step` `count` times, and return the peak and the final resident megabytes."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    for _ in range(count):
        step()
    peak = read_status_megabytes("VmHWM")
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return peak, read_status_megabytes("VmRSS")


def print_memory_usage(name, build, is_compiled, steps):
    step = make_training_step(build, "AdamW")
    step = sot.symbolic_translate(step) if is_compiled else step
    measure_memory(sot.symbolic_translate(make_training_step(MODELS["mlp"], "AdamW")), 5)
    sot.reset()  # otherwise the two steps, which share code, would get a dynamic graph
    _, start = measure_memory(step, 0)
    measure_memory(step, WARM_UP_CALLS)
    peak, early = measure_memory(step, 3)
    _, late = measure_memory(step, steps)
    print(
        f"{name:18} {'sot' if is_compiled else 'eager':6} peak {peak - start:7.1f} MB   "
        f"growth over {steps} steps {late - early:5.1f} MB",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()
    for name, build in get_selected_models(arguments):
        for is_compiled in (False, True):
            run_in_fork(print_memory_usage, name, build, is_compiled, arguments.steps)


if __name__ == "__main__":
    main()
