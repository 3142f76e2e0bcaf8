"""Runs a program eagerly and on `native`, in a subprocess: some inputs crash Paddle's kernels."""

import collections
import contextlib
import ctypes
import enum
import faulthandler
import multiprocessing
import os
import re
import signal
import traceback
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import paddle

import sot
from operator_walk.programs import draw_program
from sot.backend.ops import get_base_name
from sot.backend.partition.partitioner import Partition
from sot.ir.pytree import records_gradient, tree_leaves

# Limits on CPU time, which do not depend on the machine's load. Eager's integer power never returns
# for a negative exponent.
EAGER_CPU_SECONDS, COMPILED_CPU_SECONDS = 2, 60
# Limits on elapsed time, for a deadlock: eager can have one after it has corrupted the heap.
EAGER_TIMEOUT_SECONDS, COMPILED_TIMEOUT_SECONDS = 20, 300
M_PERTURB = -6  # the `mallopt` parameter of glibc that fills new and freed memory with a byte
TOLERANCES = {"float32": 2e-4, "float64": 1e-9}
# Like their rounding, the sign of a zero that these return depends on the order of evaluation.
ORDER_DEPENDENT_ZERO_SIGN = re.compile(
    r"^[af]?(max|min)$|max_pool|matmul|mm$|^mv$|linear|einsum|conv|_norm$|rnn|grid_sample|logsigmoid"
)


class Outcome(enum.Enum):
    TRAINED = "compared, with the operator and its gradient in generated code"
    NATIVE = "compared, with the operator in generated code"
    OPAQUE = "compared, with the operator on Paddle's kernel"
    EAGER_CRASH = "eager crashed, or raised in its backward pass"
    EAGER_TIMEOUT = "eager timed out"
    EAGER_UNINITIALIZED = "eager returned uninitialized memory; the other results were compared"
    COMPILED_CRASH = "the compiled call crashed"
    COMPILED_TIMEOUT = "the compiled call timed out"


class Verdict(NamedTuple):
    outcome: Outcome
    differences: Sequence[str] = ()
    program: str = ""


def observe_tensor(path, tensor, others=()):
    if not isinstance(tensor, paddle.Tensor) or not tensor.is_dense():
        return {path: type(tensor).__name__}
    observation = {f"{path} type": (list(tensor.shape), tensor.dtype, tensor.stop_gradient)}
    if 0 not in tensor.shape and tensor._is_initialized():
        observation[f"{path} values"] = tensor.numpy()
        observation[f"{path} strides"] = tensor.strides
        observation[f"{path} aliases"] = [
            (index, tensor is other)
            for index, other in enumerate(others)
            if isinstance(other, paddle.Tensor) and tensor._is_shared_buffer_with(other)
        ]
    return observation


def compute_weighted_sum(tensors):
    terms = [
        (y * paddle.to_tensor(np.cos(np.arange(y.size) + index).reshape(y.shape), y.dtype)).sum()
        for index, y in enumerate(tensors)
        if isinstance(y, paddle.Tensor) and y.is_floating_point() and not y.stop_gradient
    ]
    return sum(term.astype("float64") for term in terms) if terms else None


def observe_call(function, program):
    inputs, observation = program.build_inputs(), {}
    sources = [x for x in inputs if not x.stop_gradient]
    paddle.seed(0)
    try:
        outputs = tree_leaves(function(*inputs))
        tensors = outputs + inputs
        for index, tensor in enumerate(tensors):
            observation |= observe_tensor(f"forward {index}", tensor, tensors)
        for order in range(1, program.derivative_order + 1):
            loss = compute_weighted_sum(outputs)
            if loss is None or not sources:
                break
            if order < program.derivative_order:
                outputs = paddle.grad(loss, sources, create_graph=True, allow_unused=True)
            else:
                loss.backward()
                outputs = [x.grad for x in sources]
            for index, gradient in enumerate(outputs):
                observation |= observe_tensor(f"order {order} {index}", gradient)
    except Exception as error:
        observation["error"] = type(error).__name__
    return observation


def compare_arrays(operator, expected, actual, is_gradient):
    compares_zero_signs = not ORDER_DEPENDENT_ZERO_SIGN.search(operator)
    is_equal = expected == actual
    if expected.dtype.kind == "f":
        tolerance = TOLERANCES[expected.dtype.name]
        if is_gradient and operator in ("pool2d", "pool3d"):
            tolerance = max(tolerance, 2e-7)  # eager rounds 1 / window size to float32
        scale = np.clip(np.abs(expected[np.isfinite(expected)]).max(initial=0), 0.1, 100)
        is_equal = np.isclose(actual, expected, tolerance, tolerance * scale, equal_nan=True)
        if is_gradient:
            is_equal |= np.isnan(expected)  # see docs/limits.md
        elif compares_zero_signs and np.all(is_equal):
            is_equal = (
                (expected != 0) | (actual != 0) | (np.signbit(expected) == np.signbit(actual))
            )
    if np.all(is_equal):
        return None
    index = tuple(np.argwhere(~np.asarray(is_equal))[0].tolist())
    return f"expected {expected[index]}, actual {actual[index]} at {list(index)}"


def find_differences(operator, program, expected, actual):
    for path in expected | actual:
        left, right = expected.get(path), actual.get(path)
        are_arrays = isinstance(left, np.ndarray) and isinstance(right, np.ndarray)
        if are_arrays and (left.shape, left.dtype) == (right.shape, right.dtype):
            is_gradient = program.differentiates_inside or path.startswith("order")
            if message := compare_arrays(operator, left, right, is_gradient):
                yield path, message
        elif isinstance(left, np.ndarray) or isinstance(right, np.ndarray):
            yield path, "expected and actual differ in type"
        elif left != right:
            yield path, f"expected {left}, actual {right}"


def find_uninitialized_paths(function, program):
    """Return the paths of the eager values that depend on what their memory held before."""
    if (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)) is None:
        return set()
    observations = []
    for fill_byte in (0x3E, 0xBD, 0):  # 0 turns the filling off
        mallopt(M_PERTURB, fill_byte)
        observations.append(observe_call(function, program))
    first, second, _ = observations
    arrays = {path: value for path, value in first.items() if isinstance(value, np.ndarray)}
    return {path for path, array in arrays.items() if array.tobytes() != second[path].tobytes()}


def record_native_statements(partition_class, statements):
    """Make `partition_class` append each statement that it accepts to `statements`."""
    add = partition_class.add

    def add_and_record(partition, statement, *arguments):
        is_added = add(partition, statement, *arguments)
        if is_added:
            statements.append(statement)
        return is_added

    partition_class.add = add_and_record


def classify_outcome(operator, native_statements):
    calls = [call for call in native_statements if get_base_name(call.name) == operator]
    if any(map(records_gradient, calls)):
        return Outcome.TRAINED
    return Outcome.NATIVE if calls else Outcome.OPAQUE


def serve_requests(connection):
    """For each request, send the program's text once eager has returned, and then the `Verdict`."""
    warnings.simplefilter("ignore")
    paddle.disable_signal_handler()  # it allocates, so it can deadlock on a corrupt heap
    faulthandler.disable()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # terminates the process, even inside a kernel
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    native_statements = []
    record_native_statements(Partition, native_statements)
    while True:
        operator, seed, min_order, max_order = connection.recv()
        sot.reset()
        native_statements.clear()
        try:
            signal.setitimer(signal.ITIMER_PROF, EAGER_CPU_SECONDS)
            program = draw_program(operator, seed, min_order, max_order)
            function = program.build_function()
            expected = observe_call(function, program)
            if "error" in expected and (len(expected) > 1 or program.differentiates_inside):
                return  # a backward pass that raises leaves Paddle's engine in an invalid state
            signal.setitimer(signal.ITIMER_PROF, COMPILED_CPU_SECONDS)
            connection.send(program.describe())
            actual = observe_call(sot.symbolic_translate(function, executor="native"), program)
            differences = dict(find_differences(operator, program, expected, actual))
            outcome = classify_outcome(operator, native_statements)
            ignored_paths = find_uninitialized_paths(function, program) if differences else ()
            outcome = Outcome.EAGER_UNINITIALIZED if ignored_paths else outcome
            messages = [f"{k}: {v}" for k, v in differences.items() if k not in ignored_paths]
            connection.send(Verdict(outcome, messages, program.describe()))
        except Exception:
            connection.send(Verdict(Outcome.COMPILED_CRASH, [traceback.format_exc()]))


class Worker:
    def __init__(self):
        self._process = self._connection = None
        self.outcome_counts = collections.Counter()
        for requires_grad in (False, True):  # so that no fork repeats the compiler's start-up
            x = paddle.to_tensor([1.0, 2.0], stop_gradient=not requires_grad)
            sot.symbolic_translate(lambda x: (x * 2).erf().sum(), executor="native")(x)

    def compare(self, operator, seed, min_order=0):
        """Return the `Verdict` of the program for `seed`, with derivatives of at least `min_order`.

        A difference counts only if a new process has it too: eager may have corrupted the heap.
        """
        verdict = self._request_verdict(operator, seed, min_order)
        if verdict.differences:
            self.stop()
            verdict = self._request_verdict(operator, seed, min_order)
        self.outcome_counts[verdict.outcome] += 1
        return verdict

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None

    def _start(self):
        context = multiprocessing.get_context("fork")
        self._connection, child = context.Pipe()
        self._process = context.Process(target=serve_requests, args=(child,), daemon=True)
        self._process.start()
        child.close()

    def _request_verdict(self, operator, seed, min_order, max_order=2):
        """Return the `Verdict`, at a lower order if eager crashes or has no derivative."""
        if self._process is None:
            self._start()
        program, has_deadlocked, timeout = None, False, EAGER_TIMEOUT_SECONDS
        with contextlib.suppress(EOFError, ConnectionError):
            self._connection.send((operator, seed, min_order, max_order))
            while self._connection.poll(timeout):
                if isinstance(message := self._connection.recv(), Verdict):
                    return message
                program, timeout = message, COMPILED_TIMEOUT_SECONDS
            has_deadlocked = True
        process = self._process
        self.stop()
        has_timed_out = has_deadlocked or process.exitcode == -signal.SIGPROF
        if program is not None:
            outcome = Outcome.COMPILED_TIMEOUT if has_timed_out else Outcome.COMPILED_CRASH
            return Verdict(outcome, [f"seed {seed}: {outcome.value}"], program)
        if has_timed_out:
            return Verdict(Outcome.EAGER_TIMEOUT)
        if max_order > min_order:
            return self._request_verdict(operator, seed, min_order, max_order - 1)
        return Verdict(Outcome.EAGER_CRASH)
