"""Writes reasons.md from the catalogue in the code: python docs/write_reasons.py"""

import textwrap
from pathlib import Path

from sot.diagnostics.reasons import Reason

OUTPUT_PATH = Path(__file__).with_name("reasons.md")
HEADER = """# Reasons for breaks and fallbacks

Written by `docs/write_reasons.py`. Each example defines `f`, which is compiled and called on
`x = paddle.ones([4])`, after `import numpy, paddle, random, sot, sys`.
"""
EXAMPLES = {
    "TENSOR_VALUE": "def f(x):\n    return x if x.sum() > 0 else -x",
    "VALUE_DEPENDENT_SHAPE": "def f(x):\n    return x / len(x[x > 0])",
    "UNSUPPORTED_TENSOR": "def f(x):\n    return x.unsqueeze_(0)",
    "CHANGING_ARRAY": """
        counts = numpy.zeros(4)

        def f(x):
            y = x * float(counts[0])
            counts[0] += 1
            return y""",
    "AUTOGRAD": """
        def f(x):
            x.stop_gradient = False
            y = x * 2
            y.retain_grads()
            return y""",
    "TRAINING_STEP": """
        schedule = paddle.optimizer.lr.StepDecay(0.1, 10)

        def f(x):
            schedule.step()
            return x * 2""",
    "WRITE_BEFORE_FAILURE": """
        table = paddle.zeros([1000, 100])

        def f(x):
            table.scale_(0.5)
            return table[x.astype("int64")]""",
    "LIBRARY_STATE": "def f(x):\n    paddle.seed(0)\n    return x + paddle.rand([4])",
    "OPERATOR_ERROR": """
        def f(x):
            try:
                return x + paddle.ones([3])
            except ValueError:
                return x""",
    "UNKNOWN_CALL": "def f(x):\n    return x * random.random()",
    "SKIPPED_FUNCTION": """
        @sot.skip_function
        def double(x):
            return x * 2

        def f(x):
            return double(x) + 1""",
    "UNSUPPORTED_PYTHON": "def f(x):\n    return x + 1, sorted(locals())",
    "OUTSIDE_ITERATOR": "scales = iter(range(100))\n\ndef f(x):\n    return x * next(scales)",
    "ESCAPING_VALUE": "def f(x):\n    return (x * scale for scale in (1, 2))",
    "EXCEPTION": """
        def f(x):
            try:
                return len(x, x)
            except TypeError:
                return x + 1""",
    "REQUESTED": "def f(x):\n    sot.psdb.breakgraph()\n    return x + 1",
    "TRACED": "def f(x):\n    sys.settrace(sys.gettrace())\n    return x + 1",
    "LIMIT": """
        def f(x):
            total = 0
            for step in range(10**6):
                total += step
            return x + total""",
    "CACHE_FULL": """
        shapes = [[1] * (n % 5) + [n] for n in range(1, 200)]

        def f(x):
            return x.sum() + paddle.ones(shapes.pop()).sum()""",
    "INTERNAL_ERROR": None,
}


def get_example(reason: Reason) -> str | None:
    source = EXAMPLES[reason.name]
    return source and textwrap.dedent(source).strip().replace("\n\ndef ", "\n\n\ndef ")


def render_page() -> str:
    sections = [HEADER]
    for reason in Reason:
        cause = (
            reason.cause
            if reason.cause.startswith("sot")
            else reason.cause[0].upper() + reason.cause[1:]
        )
        sections.append(f"## {reason.name}\n\n{cause}.\n{reason.hint}\n")
        if source := get_example(reason):
            sections.append(f"```python\n{source}\n```\n")
    return "\n".join(sections)


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_page(), encoding="utf-8")
