"""Prints pip constraints that pin each dependency to the lowest version in `pyproject.toml`."""

import sys
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest depends on it

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"


def get_lowest_versions(pyproject_text):
    """Return the greatest `>=` bound of each package that building or running sot needs."""
    pyproject = tomllib.loads(pyproject_text)
    project, versions = pyproject["project"], {}
    for requirement in map(
        Requirement,
        pyproject["build-system"]["requires"]
        + project["dependencies"]
        + project["optional-dependencies"]["cpu"],
    ):
        bounds = [Version(s.version) for s in requirement.specifier if s.operator == ">="]
        if not bounds:
            raise ValueError(f"the requirement {str(requirement)!r} has no lower bound")
        versions[requirement.name] = max(*bounds, versions.get(requirement.name, bounds[0]))
    return versions


if __name__ == "__main__":
    for name, version in get_lowest_versions(PYPROJECT.read_text("utf-8")).items():
        print(f"{name}=={version}")
