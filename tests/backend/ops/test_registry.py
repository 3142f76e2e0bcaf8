"""The rules of the operator registry."""

import subprocess
import sys
import typing

import numpy as np
import paddle
import pytest

import sot
from sot.backend.ops import OPS, OpContext, get_op
from sot.backend.ops.op_def import DERIVED, UNKNOWN_EFFECTS, NoGradient
from sot.backend.ops.registry import register_op, register_opaque_op
from sot.ir.function_graph import Effect
from sot.ir.primitives import Node

RenamedOperand = Node


def test_gradient_has_no_default():
    with pytest.raises(TypeError, match="gradient"):
        register_op("erfinv", effects=Effect.NONE)


def test_duplicate_registration_raises():
    with pytest.raises(ValueError, match="'relu' is already registered"):
        register_opaque_op("relu")


def test_each_missing_gradient_has_a_reason():
    gradients = [op.gradient for op in OPS.values() if not op.has_gradient]
    assert all(isinstance(gradient, NoGradient) and gradient.reason for gradient in gradients)


def test_each_rule_has_resolvable_annotations():
    for op in OPS.values():
        for rule in filter(None, (op.decomposition, op.shape_rule)):
            assert typing.get_type_hints(rule)["ctx"] is OpContext, op.name


def test_inplace_form_shares_the_decomposition_and_is_no_view():
    op = get_op("reshape_")
    assert op.decomposition is OPS["reshape"].decomposition
    assert op.is_inplace and not op.is_view


def test_unregistered_operator_has_unknown_effects():
    op = get_op("cholesky")
    assert "cholesky" not in OPS
    assert op.effects == UNKNOWN_EFFECTS and not op.has_gradient and not op.is_stateful


def test_one_registration_gives_code_gradient_and_dynamic_shapes(monkeypatch):
    """The annotation has another name than `Node`, because the binder must read its type."""
    monkeypatch.delitem(OPS, "conj")

    @register_op("conj", effects=Effect.NONE, gradient=DERIVED)
    def conj(ctx: OpContext, x: "RenamedOperand") -> Node:
        return x

    def compute_loss(x):
        return paddle.conj(x.sin()).stanh().sigmoid().logit().sum()

    compiled = sot.symbolic_translate(compute_loss, executor="native")
    for size in range(3, 11):
        values = np.linspace(-1, 1, size * 4).reshape(size, 4)
        inputs = [paddle.to_tensor(values, stop_gradient=False) for _ in range(2)]
        compute_loss(inputs[0]).backward()
        compiled(inputs[1]).backward()
        np.testing.assert_allclose(inputs[1].grad, inputs[0].grad, 1e-9)
    stats = sot.stats()
    assert stats.translations <= 2 and stats.opaque_ops == 0 and stats.runs == {"native": 8}


def test_importing_the_registry_does_not_load_llvm():
    source = "import sys, sot.backend.ops; sys.exit('llvmlite' in sys.modules)"
    subprocess.run([sys.executable, "-c", source], check=True, timeout=300)
