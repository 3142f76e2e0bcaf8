"""Compile models from the public suites, and compare them with eager, each in its own process."""

import argparse
import importlib
import sys

from bench.processes import ChildProcessFailure, run_in_fork
from bench.zoo import SUITES, table
from bench.zoo.measure import STAGES, measure_model


def run_model(name, build_model, options):
    try:
        result = run_in_fork(measure_model, build_model, options.stages, options.peer)
    except ChildProcessFailure as failure:
        detail = failure if options.verbose else str(failure).splitlines()[-1]
        print(f"{name:24} FAILED: {detail}", flush=True)
        return None
    table.print_row(name, result, options.stages)
    if options.verbose:
        table.print_details(result)
    return result


def run_suite(suite, options):
    models = importlib.import_module(f"bench.zoo.{suite}").MODELS
    builders = {f"{suite}.{name}": build_model for name, build_model in models.items()}
    requested = [name for name in options.names if name.startswith(f"{suite}.")]
    if unknown := set(requested) - builders.keys():
        return ChildProcessFailure(
            f"unknown models {sorted(unknown)}; expected any of {list(builders)}"
        )
    names = builders if suite in options.names else requested
    return {name: run_model(name, builders[name], options) for name in names}


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.zoo", description=__doc__)
    choices = f"suites ({', '.join(SUITES)}) or models (vision.resnet50); all by default"
    parser.add_argument("names", nargs="*", default=SUITES, help=choices)
    parser.add_argument(
        "--stages",
        nargs="*",
        choices=STAGES,
        default=STAGES,
        help="what follows the first call, which finds breaks and opaque operators; all by default",
    )
    parser.add_argument("--peer", action="store_true", help="time Paddle's own first call too")
    parser.add_argument("--verbose", action="store_true", help="print breaks and opaque operators")
    options = parser.parse_args()
    suites = dict.fromkeys(name.partition(".")[0] for name in options.names)
    if unknown := suites.keys() - set(SUITES):
        parser.error(f"unknown suites {sorted(unknown)}; expected any of {SUITES}")

    table.print_headings()
    rows = {}
    for suite in suites:
        try:
            rows |= run_in_fork(run_suite, suite, options)
        except ChildProcessFailure as failure:
            return f"{suite}: {failure}"
    table.print_summary(rows, options.stages)
    return not all(result and result.agrees for result in rows.values())


if __name__ == "__main__":
    sys.exit(main())
