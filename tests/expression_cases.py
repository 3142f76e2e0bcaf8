"""Tables of test cases that are written as Python expressions."""

import numpy as np
import paddle

SCOPE = {"paddle": paddle, "F": paddle.nn.functional, "C": paddle._C_ops, "np": np}


def split_cases(text):
    """Return the expressions in `text`, which are separated by semicolons and newlines."""
    return [case.strip() for line in text.splitlines() for case in line.split(";") if case.strip()]


def build_function(expression, parameters):
    return eval(f"lambda {parameters}: ({expression})", SCOPE)
