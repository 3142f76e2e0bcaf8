"""`make test-lowest` takes its versions from the lower bounds in `pyproject.toml`."""

import pytest
from lowest_versions import PYPROJECT, get_lowest_versions

TEMPLATE = """
[build-system]
requires = ["builder>=9"]
[project]
dependencies = ["{}"]
optional-dependencies = {{ cpu = ["builder>=10.1; python_version < '4'"] }}
"""


def test_greatest_lower_bound_is_selected():
    versions = get_lowest_versions(TEMPLATE.format("library<3,>=2.5"))
    assert {name: str(version) for name, version in versions.items()} == {
        "builder": "10.1",
        "library": "2.5",
    }


def test_requirement_without_a_lower_bound_is_rejected():
    with pytest.raises(ValueError, match="library<3"):
        get_lowest_versions(TEMPLATE.format("library<3"))


def test_each_dependency_of_sot_has_a_lower_bound():
    versions = get_lowest_versions(PYPROJECT.read_text("utf-8"))
    assert {"Cython", "llvmlite", "numpy", "paddlepaddle"} <= set(versions)
