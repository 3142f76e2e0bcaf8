"""A small tensor library on numpy and its backend, for testing the translator without Paddle."""

import operator

import numpy as np

from sot._core.guards import Predicate
from sot.config import Options
from sot.diagnostics.events import ExecutionPlan
from sot.diagnostics.reasons import GraphBreak, Reason
from sot.ir.dtype import DType
from sot.ir.function_graph import Effect, FunctionGraph, Statement, Storage, TensorMeta, Variable
from sot.ir.pytree import tree_map
from sot.runtime.compiled import CompiledFunction
from sot.runtime.translator import Runtime

OPERATORS, READERS = set(), set()


def _unwrap_tensor(value):
    return value.data if isinstance(value, Tensor) else value


def _make_operator(function):
    def method(*args):
        return Tensor(function(*map(_unwrap_tensor, args)))

    method.__name__ = function.__name__
    OPERATORS.add(method)
    return method


def _make_reader(function):
    def method(self):
        return function(self.data)

    READERS.add(method)
    return method


class Tensor:
    def __init__(self, data):
        self.data = np.asarray(data, "float64")

    def __repr__(self):
        return f"Tensor({self.data.tolist()})"

    def scale_(self, factor):
        self.data *= factor
        return self

    def add_(self, other):
        self.data += other.data
        return self

    def __setitem__(self, index, value):
        self.data[index] = _unwrap_tensor(value)

    def __len__(self):
        return len(self.data)

    def tolist(self):
        return self.data.tolist()

    __add__ = __radd__ = _make_operator(operator.add)
    __mul__ = __rmul__ = _make_operator(operator.mul)
    __sub__, __neg__, __gt__ = map(_make_operator, (operator.sub, operator.neg, operator.gt))
    __getitem__, sum, sin = map(_make_operator, (operator.getitem, np.sum, np.sin))
    __bool__, item = map(_make_reader, (bool, np.ndarray.item))
    OPERATORS.update((scale_, add_, __setitem__, __len__))
    READERS.update((__repr__, tolist))


class Layer:
    def __call__(self, *args):
        return self.forward(*args)


class _Shape(list):
    pass


class _HasShape(Predicate):
    def __init__(self, shape):
        self.shape = shape

    def test(self, tensor):
        return tensor.data.shape == self.shape


def _make_variable(index, shape):
    return Variable(index, TensorMeta(shape, (), DType.FLOAT64, True), Storage())


class Recorder:
    def __init__(self, scalars):
        self.graph = FunctionGraph()
        self.scalar_inputs = {}
        self._scalars = scalars
        self._count = 0

    def allows_capture(self):
        return True

    def add_input(self, source):
        tensor = source.obj
        variable = self._add_variable(tensor.data.shape)
        self.graph.inputs[variable] = variable.meta
        return variable, _HasShape(tensor.data.shape)

    def _add_variable(self, shape):
        self._count += 1
        return _make_variable(self._count, shape)

    def call(self, function, args, kwargs, origin):
        args = tree_map(self._scalars.specialize_value, args)
        if function in READERS:
            raise GraphBreak(Reason.TENSOR_VALUE)
        dummies = [Tensor(np.zeros(a.meta.shape)) if isinstance(a, Variable) else a for a in args]
        try:
            output = function(*dummies)
        except Exception:
            raise GraphBreak(Reason.OPERATOR_ERROR) from None
        if isinstance(output, int):
            return output
        writes = output is None or output is dummies[0]
        result = args[0] if writes else self._add_variable(output.data.shape)
        effects = Effect.WRITES if writes else Effect.NONE
        self.graph.statements.append(
            Statement(function.__name__, function, args, kwargs, result, origin(), {}, effects)
        )
        return None if output is None else result

    def get_changed_inputs(self):
        return ()

    def finish(self, outputs):
        self.graph.outputs = list(outputs)


class Backend:
    tensor_type, layer_type, shape_type, library_paths = Tensor, Layer, _Shape, (__file__,)
    member_tables = ()

    def __init__(self):
        self._runs = 0

    def is_constant(self, value):
        return False

    is_handle = is_skipped = is_constant

    def get_graph_break(self, function):
        return None

    def is_handled(self, function):
        return type(function) is type(_unwrap_tensor) and (
            function in OPERATORS or function in READERS
        )

    def get_polyfill(self, function):
        return None

    def create_recorder(self, observe, scalars):
        return Recorder(scalars)

    def compile(self, graph, executor, settings=()):
        def run(*inputs):
            self._runs += 1
            values = dict(zip(graph.inputs, inputs, strict=True))
            for statement in graph.statements:
                args = [values[a] if isinstance(a, Variable) else a for a in statement.args]
                values.setdefault(statement.result, statement.target(*args))
            return tuple(values[variable] for variable in graph.outputs)

        return run

    def needs_fixed_sizes(self, graph):
        return False

    def count_opaque_operators(self, graph):
        return 0

    def build_plan(self, graph, executor):
        return ExecutionPlan("replay", frozenset(), ())

    def get_run_counts(self):
        return {"replay": self._runs}

    def reset(self):
        self._runs = 0


RUNTIME = Runtime(Backend())


def compile_function(function, full_graph=False):
    translator = RUNTIME.get_translator(Options(full_graph, "replay", strict=True))
    return CompiledFunction(function, translator, compile_function)
