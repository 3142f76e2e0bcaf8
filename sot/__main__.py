"""Run a script with each `to_static` call that would use Paddle's translator using sot."""

from __future__ import annotations

import argparse
import builtins
import contextlib
import os
import sys
import types
from importlib.machinery import SourceFileLoader

from sot.diagnostics.report import Report
from sot.integration import to_static


def _run_as_main(path: str) -> None:
    """Run `path` as `__main__`. Unlike with runpy, the module stays installed for the script's
    threads and exit handlers."""
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(module).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    exec(loader.source_to_code(loader.get_data(path), path), vars(module))


def main() -> None:
    parser = argparse.ArgumentParser("python -m sot", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--explain", action="store_true", help="print a report when the script ends"
    )
    parser.add_argument("--html", metavar="FILE", help="save the report as a page")
    parser.add_argument("script")
    parser.add_argument(
        "arguments", nargs=argparse.REMAINDER, help="passed on to the script"
    ).required = False
    options = parser.parse_args()
    script = options.script
    if os.path.isdir(script):
        script = os.path.join(script, "__main__.py")
    if not os.path.exists(script):
        parser.error(f"script {script!r} does not exist")
    # The script may change the working directory.
    html_path = options.html and os.path.abspath(options.html)
    # Or else a typo could overwrite the script.
    if html_path and not html_path.lower().endswith((".html", ".htm")):
        parser.error(f"--html needs a name that ends in .html, not {options.html!r}")
    if html_path and (
        os.path.isdir(html_path) or not os.access(os.path.dirname(html_path), os.W_OK)
    ):
        parser.error(f"cannot write --html file {options.html!r}")

    to_static.adopt_default_calls()
    sys.argv[:] = [options.script, *options.arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    report, process_id = Report(), os.getpid()
    try:
        with report.collecting() if options.explain or html_path else contextlib.nullcontext():
            _run_as_main(os.path.abspath(script))
    finally:
        if options.explain and os.getpid() == process_id:
            print(report, file=sys.stderr)
        if html_path and os.getpid() == process_id:
            report.save(html_path)


if __name__ == "__main__":
    main()
