import paddle
import pytest

import sot


@pytest.mark.parametrize(
    "use",
    [lambda a, b: paddle.add_n([a, b]), lambda a, b: paddle.add_n([b, a]), lambda a, b: a / b],
)
def test_a_0d_result_combines_with_a_tensor_of_one_element(use):
    def compute_total(x):
        return (x.tanh() * x).sum()

    gradients = []
    for function in (compute_total, sot.symbolic_translate(compute_total, executor="native")):
        x = paddle.arange(6.0, dtype="float32").requires_grad_()
        use(function(x), paddle.to_tensor([3.0])).backward()
        gradients.append(x.grad.tolist())
    assert gradients[1] == pytest.approx(gradients[0], rel=1e-5)
