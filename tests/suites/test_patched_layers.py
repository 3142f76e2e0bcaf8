"""Introspection of a compiled `forward`, as libraries do it."""

import inspect

import paddle

import sot


class DictOutputLayer(paddle.nn.Layer):
    def forward(self, x, return_dict=False):
        return {"x": x + 1} if return_dict else (x + 1,)


def test_getfullargspec_of_compiled_forward_matches_original():
    layer = paddle.jit.to_static(DictOutputLayer(), backend="sot")
    assert inspect.getfullargspec(layer.forward).args == ["self", "x", "return_dict"]


def test_getfullargspec_of_compiled_function_matches_original():
    compiled = sot.symbolic_translate(DictOutputLayer.forward)
    assert inspect.getfullargspec(compiled) == inspect.getfullargspec(DictOutputLayer.forward)
