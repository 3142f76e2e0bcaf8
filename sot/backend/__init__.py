"""Records Paddle's operators into graphs, and executes those."""

import importlib

import paddle

_RELEASE = "3.3"  # earlier ones lack DLPack's C API, and later ones may move private names
_REMEDY = f'Install one with `pip install "paddlepaddle=={_RELEASE}.*"`.'

if not paddle.__version__.startswith(f"{_RELEASE}."):
    raise ImportError(f"sot needs Paddle {_RELEASE}, and this is {paddle.__version__}. {_REMEDY}")

importlib.import_module("sot._core.tensors")  # an error here is not caused by Paddle's build
try:
    importlib.import_module("sot.backend.paddle_api.internals")
except (AttributeError, ImportError, LookupError) as error:
    raise ImportError(
        f"sot needs a release of Paddle {_RELEASE}, and this build of {paddle.__version__} "
        f"differs from those: {error}. {_REMEDY}"
    ) from None
