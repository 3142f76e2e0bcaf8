"""Code objects of the standard library, as a large sample of what the compiler emits."""

import functools
import sysconfig
from pathlib import Path
from types import CodeType

MODULES = """
    _collections_abc _pydecimal argparse ast asyncio/base_events asyncio/taskgroups contextlib
    dataclasses difflib enum functools http/client importlib/_bootstrap inspect logging/__init__
    pickle shutil statistics subprocess tarfile threading traceback typing unittest/mock
""".split()


def walk_code_objects(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from walk_code_objects(constant)


@functools.cache
def load_library_codes():
    paths = (Path(sysconfig.get_path("stdlib"), f"{module}.py") for module in MODULES)
    modules = (compile(path.read_bytes(), str(path), "exec") for path in paths if path.exists())
    return [code for module in modules for code in walk_code_objects(module)]
