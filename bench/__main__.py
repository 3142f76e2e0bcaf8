"""Time the models under eager Paddle, Paddle's own to_static and sot, each row in a new process."""

import argparse
import os
import statistics
import sys

from bench.measure import ENGINES, measure_model, measure_peak_flops, time_minimal_call
from bench.models import MODELS
from bench.processes import run_in_new_process

MODES = ("inference", "training")
ROW = "{:18} {:10} {:>9} {:>9} {:>8} {:>8} {:>10} {:>8} {:>8}"
HEADINGS = ("warm ms", "speed-up", "of peak", "first s", "longest s", "peak MB", "error")


def format_cells(result, eager, peak):
    return (
        f"{result.warm_seconds * 1e3:.3f}",
        f"{eager.warm_seconds / result.warm_seconds:.2f}x" if result.agrees else "WRONG",
        f"{result.flops / result.warm_seconds / peak:.0%}" if result.flops else "-",
        f"{result.first_seconds:.3f}",
        f"{result.longest_seconds:.3f}",
        f"{result.peak_bytes / 2**20:.0f}",
        f"{result.error:.0e}",
    )


def print_table(mode, names, peak):
    """Print the results of the models `names` in `mode`; return whether sot agreed on all."""
    print("\n" + ROW.format(mode, "engine", *HEADINGS))
    speed_ups = []
    for name in names:
        results = {}
        for engine in ENGINES:
            try:
                results[engine] = run_in_new_process(
                    measure_model, name, engine, mode == "training"
                )
            except Exception as error:
                if engine == "eager":
                    raise
                print(f"{name:18} {engine:10} failed: {error!r:.100}", flush=True)
            else:
                row = ROW.format(
                    name, engine, *format_cells(results[engine], results["eager"], peak)
                )
                print(row, flush=True)
        times = {engine: r.warm_seconds for engine, r in results.items() if r.agrees}
        if sot_seconds := times.pop("sot", None):
            speed_ups.append(min(times.values()) / sot_seconds)
    if speed_ups:
        mean, worst = statistics.geometric_mean(speed_ups), min(speed_ups)
        print(f"sot against the faster of the other two: {mean:.2f}x, at worst {worst:.2f}x")
    return len(speed_ups) == len(names)


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}; all by default")
    parser.add_argument("--mode", choices=MODES, help="both by default")
    options = parser.parse_args()
    if unknown := [name for name in options.models if name not in MODELS]:
        parser.error(f"unknown models {unknown}; expected any of {list(MODELS)}")

    threads, core_peak = int(os.environ["OMP_NUM_THREADS"]), run_in_new_process(measure_peak_flops)
    print(f"threads: {threads}; measured peak of one core: {core_peak / 1e9:.0f} GFLOPS")
    calls = (f"{e} {run_in_new_process(time_minimal_call, e) * 1e6:.2f} µs" for e in ENGINES)
    print(f"a call of x + 1: {', '.join(calls)}", flush=True)
    modes = [options.mode] if options.mode else MODES
    passed = [print_table(mode, options.models or MODELS, threads * core_peak) for mode in modes]
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
