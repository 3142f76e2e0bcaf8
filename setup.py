"""Builds the Cython modules; everything else is declared in pyproject.toml."""

from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

CORE = Path("sot/_core")

extensions = [
    Extension(
        f"sot._core.{source.stem}",
        [str(source)],
        include_dirs=[str(CORE)],
        extra_compile_args=["-O2"],
    )
    for source in sorted(CORE.glob("*.pyx"))
]

setup(
    ext_modules=cythonize(extensions, language_level=3), options={"build_ext": {"parallel": True}}
)
