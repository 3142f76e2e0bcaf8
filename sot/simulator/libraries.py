"""Distinguishes user code from library code by its file path."""

from __future__ import annotations

import os
import site
import sysconfig
from types import CodeType, FunctionType

import numpy as np

from sot.ir.backend_protocol import Backend


def _add_trailing_separators(*paths: str) -> tuple[str, ...]:
    return tuple(os.path.join(path, "") for path in paths)


# Installed packages may be inside the standard library's directory.
PACKAGE_DIRECTORIES = _add_trailing_separators(
    sysconfig.get_path("purelib"), *site.getsitepackages()
)
STDLIB_DIRECTORIES = (*_add_trailing_separators(os.path.dirname(os.__file__)), "<frozen ")
TOOL_DIRECTORIES = _add_trailing_separators(
    os.path.dirname(np.__file__), os.path.dirname(os.path.dirname(__file__))
)


def _is_standard_or_tool(file: str) -> bool:
    standard = file.startswith(STDLIB_DIRECTORIES) and not file.startswith(PACKAGE_DIRECTORIES)
    return standard or file.startswith(TOOL_DIRECTORIES)


def is_stdlib_or_tool_code(code: CodeType) -> bool:
    return _is_standard_or_tool(code.co_filename)


def is_user_function(function: object) -> bool:
    """Return whether `function` is Python code that is not installed, so that the program may
    depend on its side effects."""
    installed = (*PACKAGE_DIRECTORIES, *STDLIB_DIRECTORIES)
    return type(function) is FunctionType and not function.__code__.co_filename.startswith(
        installed
    )


def is_library_file(file: str, backend: Backend) -> bool:
    return file.startswith(backend.library_paths) or _is_standard_or_tool(file)


def is_library(code: CodeType, backend: Backend) -> bool:
    return is_library_file(code.co_filename, backend)


def should_resume(code: CodeType, backend: Backend) -> bool:
    """Return whether to resume `code` after a graph break. A library function runs entirely in
    CPython instead, unless it is a layer's `forward`."""
    return code.co_name == "forward" or not is_library(code, backend)
