"""Writes operators.md by compiling Paddle's examples: python docs/write_operators.py"""

import os
import sys
import tempfile
import textwrap
from collections import defaultdict
from pathlib import Path

PAGE = Path(__file__).resolve().with_name("operators.md")
sys.path.append(str(PAGE.parents[1] / "tests"))

from api_examples import classify_call, collect_example_calls, find_documented_apis  # noqa: E402

CATEGORIES = ("native", "opaque", "break")
HEADER = """# Operators

Written by `docs/write_operators.py`, which compiles the calls in Paddle's docstring examples, with
gradients off. A tensor's method has the category of the function of the same name.

| Category | Meaning |
|---|---|
| native | It becomes generated code, or is folded if it makes a small constant |
| opaque | It is in the graph, and Paddle's kernel runs it |
| break | The graph ends there, mostly because Python reads a value or a shape depends on one |

A `+` marks a function of which some calls have a worse category, because of a dtype or an option.
[`sot.explain`](debugging.md) gives the categories of your own calls.
[Adding an operator](adding-operators.md) says how to make one native.
"""


def format_entry(function, calls):
    categories = set(map(classify_call, calls)) - {None}
    best = min(categories, key=CATEGORIES.index, default=None)
    return best, function + "+" * (len(categories) > 1)


def render_page():
    modules = defaultdict(lambda: {category: [] for category in CATEGORIES})
    for name, api in find_documented_apis().items():
        module, _, function = name.rpartition(".")
        category, entry = format_entry(function, collect_example_calls(api))
        if category:
            modules[module][category].append(entry)
    parts = [HEADER]
    for module, categories in modules.items():
        parts.append(f"## {module}\n")
        for category, entries in categories.items():
            if entries:
                listing = textwrap.fill(" ".join(sorted(entries)), 100)
                parts.append(f"**{category}**\n\n```text\n{listing}\n```\n")
    return "\n".join(parts)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)  # some examples write files
        text = render_page()
    PAGE.write_text(text, encoding="utf-8")
