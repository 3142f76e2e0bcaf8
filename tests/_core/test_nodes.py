import paddle

import sot
from sot._core import nodes


def test_grad_node_attachment_and_backward_do_not_leak(assert_no_leak):
    x, weight = paddle.ones([2, 2]), paddle.create_parameter([2, 2], "float32")
    compiled = sot.symbolic_translate(lambda x: paddle.maximum(x, weight).sin(), executor="native")

    def call(index):
        weight.clear_gradient(False)  # a sum would need MKL, which the sanitizer cannot load
        y = compiled(x)
        assert nodes.has_live_contexts()
        if index % 4 == 1:
            y.backward()
        elif index % 4 == 2:
            y.T.backward(x.T, retain_graph=True)

    assert_no_leak(call, [x, weight])
    assert sot.stats().runs.keys() == {"native"}
