"""CPython's own tests of the language pass with every test function translated."""

import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

QUICK_MODULES = """
augassign binop class contextlib decorators defaultdict dictcomps exception_variations
fstring generators grammar keywordonlyarg named_expressions operator patma positional_only_arg
property raise richcmp scope subclassinit super with yield_from""".split()
SLOW_MODULES = """
abc bool builtin call collections compare contains copy dataclasses deque descr dict
dictviews enum enumerate exceptions funcattrs functools index isinstance iter itertools list
ordered_dict range set slice sort tuple unary userdict userlist""".split()

# Name patterns of tests of CPython's implementation details, each with the detail it checks.
INTERNALS = {
    r"test_dict\.DictTest\.test_splittable_\w+": "the memory size of dicts that share keys",
    r"test_descr\.SharedKeyTests\.test_subclasses": "the memory size of dicts that share keys",
    r"test_descr\.\w+\.test_slots": "the number of objects that the collector tracks",
    r"test_descr\.\w+\.test_vicious_descriptor_nonsense": "how often a lookup compares keys",
    r"test_descr\.\w+\.test_type_lookup_mro_reference": "how often a lookup compares keys",
    r"test_functools\.\w+\.test_cache_invalidation": "the use of singledispatch's private cache",
    r"test_itertools\.\w+\.test_\w+_tuple_reuse": "whether an iterator recycles its tuple",
    r"test_raise\.TestTracebackType\.test_attrs": "whether one frame object is used per call",
}

pytestmark = pytest.mark.skipif(
    not (importlib.util.find_spec("test") and importlib.util.find_spec("test.test_grammar")),
    reason="this Python was installed without its tests",
)


def run_suite(mode, modules, directory):
    script, output = Path(__file__).with_name("cpython_suite.py"), directory / f"{mode}.json"
    subprocess.run([sys.executable, script, mode, output, *modules], cwd=directory, check=True)
    return json.loads(output.read_text())


def test_tests_that_pass_eagerly_also_pass_translated(tmp_path, soak, record_property):
    modules = QUICK_MODULES + SLOW_MODULES if soak else QUICK_MODULES
    eager, translated = (run_suite(mode, modules, tmp_path) for mode in ("eager", "translated"))
    results = {name: translated[name] for name in eager if not eager[name]["error"]}
    failures = {name: result["error"] for name, result in results.items() if result["error"]}
    expected_failures = [
        name for name in failures if any(re.fullmatch(pattern, name) for pattern in INTERNALS)
    ]
    counts = {
        key: sum(result[key] for result in results.values()) for key in ("captured", "full_graph")
    }
    record_property(
        "tests", {"run": len(results), "expected_failures": expected_failures, **counts}
    )
    unexpected_failures = [
        f"{name}\n{failures[name]}" for name in failures if name not in expected_failures
    ]
    assert not unexpected_failures, "\n".join(unexpected_failures)
    assert counts["captured"] >= 0.8 * len(results) > 500
