"""The catalogue of hints. The code that detects a problem selects the member to report."""

from __future__ import annotations

import enum


@enum.unique
class Hint(enum.Enum):
    """Advice on what to change. The value is the text that reports show."""

    # Graph breaks and fallbacks.
    ONE_TIME = "This happens once. To avoid it, do the same before the first compiled call."
    NEW_LAYER = "Make the layer once, in __init__. A layer created in a call is new on each call."
    METRIC_UPDATE = (
        "A metric works in numpy. Return its inputs, and update it outside the compiled function."
    )
    MIN_MAX = (
        "Python's min and max branch on each comparison."
        " Use paddle.minimum and paddle.maximum, or paddle.stack(tensors).max()."
    )
    SORT = "Use paddle.sort or paddle.argsort."
    ANY_ALL = "Use Tensor.any or Tensor.all, and keep the result in a tensor."
    SEARCH = (
        "`in`, index and count compare one item at a time. Search a list of Python numbers,"
        " or make a mask with == and use paddle.where."
    )
    WHILE_CONDITION = (
        "Each iteration reads the condition."
        " Run a fixed number of iterations, or several between tests."
    )
    ASSERT_CONDITION = (
        "Return the condition as a tensor, and assert it outside the compiled function."
    )
    SCALAR_READ = (
        "Keep the value in a tensor, and read it after the compiled function returns."
        " Operators accept tensors as numbers; paddle.where and clip replace `if`, min and max."
    )
    AVOID_NUMPY = "Use Paddle's operators instead of numpy's, so that the values stay in a tensor."
    CONVERT_ARRAY = "Convert the array with paddle.to_tensor before the compiled function."
    FORMAT_LATER = (
        "Format the value after the compiled function returns. A plain print(tensor) is captured."
    )
    TENSOR_AS_INDEX = (
        "A tensor is used as an index or a count. Pass a Python int, or compute every choice and"
        " select among the results with paddle.stack and a tensor index."
    )
    TENSOR_AS_SIZE = (
        "If a tensor gives a bound or a size, pass a Python int instead."
        " Or use a mask of fixed size, with paddle.where."
    )
    PADDLE_FUNCTION = "Use Paddle's function on a tensor, such as paddle.sqrt for math.sqrt."
    MOVE_PRINT = "Make the print the last step, or return the value and print it outside."
    BACKWARD = "Nothing to do: backward() ends a graph, and the graph's own backward is compiled."
    RANDOM_NUMBER = (
        "Draw the number outside the compiled function and pass it in, or use paddle.rand."
    )
    CLOCK = "Read the clock around the call of the compiled function. sot.explain times each line."

    # Recompilations.
    HOT_SHAPE = "Nothing to do: these sizes or numbers are frequent, and got their own graph."
    LIVE_ACROSS_BREAK = "This value is live across a graph break. Remove the break to avoid this."
    ARRAY_CHANGED = (
        "The contents of a numpy array changed."
        " Convert the array with paddle.to_tensor before the compiled function."
    )
    BOOL_CHANGED = "Nothing to do: each of the two settings is translated once."
    VALUE_ADDED = "Nothing to do, if it is set only once."
    CONTAINER_CHANGED = (
        "Each length, or set of keys, is translated again. Keep a running total or one tensor"
        " instead of a container that grows, or read it outside the compiled function."
    )
    REDEFINED = "Define the class or function once, outside the loop."
    TENSOR_TYPE_CHANGED = (
        "Each dtype, layout and stop_gradient flag is translated once."
        " To share one graph, use astype or contiguous before the call."
    )
    TENSOR_SHAPE_CHANGED = (
        "A size that changes becomes a symbol, so one more translation serves every size."
        " Each dtype, layout, number of axes and stop_gradient flag needs its own."
    )
    FLOAT_CHANGED = (
        "A float that changes becomes a symbol. If an operator takes it, pass it as a tensor."
    )
    INT_CHANGED = (
        "A number that changes becomes a symbol, unless Python needs its value, as range() does."
        " If it is translated repeatedly, use one operator on the whole axis instead of the"
        " loop, or pad to a few sizes."
    )
    VALUE_CHANGED = (
        "Each new value is translated again."
        " If it keeps changing, pass it as a tensor, or use it outside the compiled function."
    )

    # Operators, and the run as a whole.
    NOTHING_COMPILED = (
        "Nothing was translated. Call what paddle.jit.to_static returns: it leaves a plain function"
        " as it is. A generator runs eagerly, and what was compiled before the report began is not"
        " shown."
    )
    NO_OPERATORS = "No tensor operator was captured."
    GRADIENTS = (
        "Gradients are recorded, which model.eval() does not stop. If no backward() follows, call"
        " under paddle.no_grad(): more is fused, and less is kept."
    )
    REPLAY = (
        "Under auto, a graph stays on replay if it has no native operator, is very long, is on"
        " another device, or records gradients and is too small to gain."
    )
    OPAQUE_OPERATOR = (
        "Paddle's own kernels run these, and nothing is fused across them."
        " If one is slow, write it with simpler operators."
    )
    DYNAMIC_OPERATOR = (
        "A `sized` operator has sizes or numbers that differ between calls. Pass a float that"
        " changes as a tensor. Where x[mask], nonzero or unique decides a size,"
        " paddle.where(mask, x, 0) keeps it fixed."
    )
