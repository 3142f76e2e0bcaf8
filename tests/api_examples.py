"""Calls of Paddle's public tensor API, taken from the examples in its docstrings."""

import ast
import contextlib
import copy
import inspect
import io
import re

import numpy as np
import paddle

import sot
from sot.ir.pytree import tree_map

MODULES = (paddle, paddle.nn.functional, paddle.linalg, paddle.fft, paddle.signal, paddle.nn)
MODULES += (paddle.vision.ops, paddle.geometric)
API_PACKAGES = (
    "paddle.tensor",
    "paddle.nn.functional",
    "paddle.nn.layer",
    "paddle.fft",
    "paddle.signal",
)
API_PACKAGES += (
    "paddle.vision.ops",
    "paddle.geometric",
    "paddle.base.dygraph.generated",
    "paddle.compat",
)
UNSUPPORTED_EXAMPLE = re.compile(
    r"REQUIRES|static|distributed|cv2|download|save|set_(def|dev|pri|fla)|\.jit"
)
EXCLUDED_APIS = {
    *("empty", "empty_like", "create_tensor", "create_parameter"),  # any values are right
    *("pca_lowrank", "svd_lowrank"),  # eager crashes in backward
    *("Unfold", "unfold"),  # the examples take gigabytes
    *("enable_compat", "disable_compat"),
}
MAX_CALL_COUNT = 4


def find_documented_apis():
    apis = {}
    for module in MODULES:
        for name in module.__all__:
            api = getattr(module, name)
            text = inspect.getdoc(api) or ""
            if (
                is_tensor_api(api)
                and name not in EXCLUDED_APIS
                and ">>>" in text
                and not UNSUPPORTED_EXAMPLE.search(text[text.find(">>>") :])
            ):
                apis[f"{module.__name__}.{name}"] = api
    return apis


def is_tensor_api(api):
    return (getattr(api, "__module__", None) or "").startswith(API_PACKAGES)


def collect_example_calls(api):
    """Run the example of `api`, and return each call of `api` or of an instance of `api`."""
    calls = []

    def record_call(function, /, *args, **kwargs):
        if function is api and not inspect.isclass(api) or type(function) is api:
            calls.append(copy_call((function, args, kwargs)))
        return function(*args, **kwargs)

    source = "\n".join(re.findall(r"^ *(?:>>>|\.\.\.) (.*)$", inspect.getdoc(api), re.MULTILINE))
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(Exception):
        tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") != "super":
                node.func, node.args = ast.Name("record_call", ast.Load()), [node.func, *node.args]
        paddle.seed(0)
        np.random.seed(0)
        exec(
            compile(ast.fix_missing_locations(tree), "<example>", "exec"),
            {"record_call": record_call},
        )
    return calls[:MAX_CALL_COUNT]


def copy_call(call, variant="plain"):
    def copy_leaf(leaf):
        if isinstance(leaf, paddle.nn.Layer):
            return copy.deepcopy(leaf)
        if not isinstance(leaf, paddle.Tensor) or not leaf.is_dense():
            return leaf
        tensor = leaf.detach().clone()
        is_float = tensor.dtype in (paddle.float32, paddle.float64)  # eager misreads strided sizes
        if variant == "strided" and is_float and tensor.ndim and 0 not in tensor.shape:
            tensor = paddle.stack([tensor.flip(0)] * 2, -1)[::-1, ..., 1]
        tensor.stop_gradient = not (variant == "gradients" and tensor.is_floating_point())
        return tensor

    return tree_map(copy_leaf, call)


def invoke_function(function, args, kwargs):
    return function(*args, **kwargs)


def classify_call(call):
    """Return "native", "opaque" or "break" for `call` in inference, or None if eager raises."""
    sot.reset()
    with paddle.no_grad():
        try:
            invoke_function(*copy_call(call))
        except Exception:
            return None
        report = sot.explain(invoke_function, executor="replay")(*copy_call(call))
    if report.breaks or report.fallbacks:
        return "break"
    return "opaque" if report.opaque_operators else "native"
