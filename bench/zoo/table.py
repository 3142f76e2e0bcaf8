"""Prints the zoo's rows, and the figures over all of them."""

import collections
import statistics

from bench.zoo.measure import VALUE_READ_REASONS

ROW = "{:24} {:>8} {:>9} {:>8} {:>7} {:>8} {:>9} {:>6} {:>6}  {}"
HEADINGS = ("eager ms", "inference", "training", "first s", "Paddle's", "longest s", "opaque")


def print_headings():
    print(ROW.format("model", *HEADINGS, "error", "breaks in inference"), flush=True)


def print_row(name, result, stages):
    reasons = collections.Counter(record.reason for record in result.breaks)
    cells = (
        f"{result.inference.eager_seconds * 1e3:.1f}",
        f"{result.inference.speed_up:.2f}x" if "inference" in stages else "-",
        f"{result.training.speed_up:.2f}x" if result.training else "-",
        f"{result.first_seconds:.2f}",
        f"{result.peer_seconds:.2f}" if result.peer_seconds else "-",
        f"{max(trial.longest_seconds for trial in result.trials.values()):.1f}",
        len(result.opaque),
        f"{max(result.errors.values()):.0e}",
        ", ".join(f"{count} {reason}" for reason, count in reasons.items()) or "none",
    )
    print(ROW.format(name, *cells), flush=True)
    for trial, error in result.float64_errors.items():
        print(f"{name:24} {trial}: {result.errors[trial]:.0e}, and {error:.0e} in float64")
    if not result.agrees:
        print(f"{name:24} WRONG: {result.errors}", flush=True)


def print_details(result):
    for record in result.breaks:
        print(record.text)
    for record in result.training_breaks:
        print("In training:", record.text)
    for name in dict.fromkeys(name for name, _ in result.opaque):
        times = [seconds for other, seconds in result.opaque if other == name]
        print(f"  opaque: {len(times)} {name}, {sum(times) * 1e3:.2f} ms", flush=True)


def print_summary(rows, stages):
    """Print aggregate figures over `rows`, which has None for each model that failed."""
    results = {name: result for name, result in rows.items() if result}
    print(f"\nagree with eager: {sum(result.agrees for result in results.values())} of {len(rows)}")
    if not results:
        return
    times = [result.inference.eager_seconds * 1e3 for result in results.values()]
    print(f"eager: median {statistics.median(times):.1f} ms, least {min(times):.1f} ms")
    _print_breaks(results, len(rows))
    for stage in ("inference", "training"):
        trials = {name: getattr(result, stage) for name, result in results.items()}
        if stage in stages and any(trials.values()):
            _print_speed(stage, {name: trial for name, trial in trials.items() if trial})
    _print_first_calls({name: result for name, result in results.items() if result.peer_seconds})


def _print_breaks(results, count):
    reasons = [{entry.reason for entry in result.breaks} for result in results.values()]
    single_graph_count = reasons.count(set())
    value_read_count = sum(bool(entry) and entry <= VALUE_READ_REASONS for entry in reasons)
    other_count = count - single_graph_count - value_read_count
    print(
        f"no break: {single_graph_count};"
        f" only where values or their shapes are read: {value_read_count}; else: {other_count}"
    )
    breaks = [entry for r in results.values() for entry in r.breaks + r.training_breaks]
    explained = sum(entry.is_explained for entry in breaks)
    print(f"breaks at the user's line, with a hint: {explained} of {len(breaks)}")


def _print_speed(stage, trials):
    mean = statistics.geometric_mean(trial.speed_up for trial in trials.values())
    worst = min(trials, key=lambda name: trials[name].speed_up)
    longest = max(trials, key=lambda name: trials[name].longest_seconds)
    print(
        f"warm {stage}: {mean:.2f}x eager, at worst {trials[worst].speed_up:.2f}x ({worst});"
        f" longest call {trials[longest].longest_seconds:.1f} s ({longest})"
    )


def _print_first_calls(results):
    if not results:
        return
    ratio = statistics.geometric_mean(r.first_seconds / r.peer_seconds for r in results.values())
    excess, name = max((r.first_seconds - r.peer_seconds, name) for name, r in results.items())
    print(
        f"first call: {ratio:.2f} of Paddle's over the {len(results)} that it runs,"
        f" at worst {excess:+.2f} s ({name})"
    )
