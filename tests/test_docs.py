"""The examples in the docs run, and their relative links resolve."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_examples():
    """Yield the code blocks that start with an import. The other blocks are fragments."""
    for page in PAGES:
        blocks = re.findall(r"^```python\n(import .*?)^```", page.read_text("utf-8"), re.S | re.M)
        yield from (pytest.param(block, id=f"{page.name}-{n}") for n, block in enumerate(blocks))


@pytest.mark.parametrize("program", list(find_examples()))
def test_documentation_example_runs(program, tmp_path, monkeypatch, same_as_eager):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    exec(compile(program, "example.py", "exec"), namespace)
    for name in [name for name in namespace if name.startswith("test_")]:
        namespace[name](same_as_eager)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+\.\w+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
