"""Results and gradients can be aliased through DLPack as freely as eager's tensors."""

import ctypes
import gc
import weakref

import numpy as np
import paddle
import pytest
from subprocesses import run_python

from sot.backend.paddle_api.internals import DLPACK, HAS_TENSOR_CONSTRUCTOR


def test_this_build_has_the_tensor_constructor():
    assert HAS_TENSOR_CONSTRUCTOR


@pytest.mark.parametrize("consume", [paddle.from_dlpack, np.from_dlpack])
@pytest.mark.parametrize("frees_alias_first", [False, True])
def test_owner_is_freed_with_the_last_alias(consume, frees_alias_first):
    memory = np.arange(6, dtype="float32")
    tensors = [DLPACK.from_pointer(memory.ctypes.data, (6,), (1,), "float32", memory)]
    tensors.append(consume(tensors[0]))
    owner = weakref.ref(memory)
    del memory, tensors[frees_alias_first]
    gc.collect()
    assert owner() is not None and tensors[0].tolist() == list(range(6))
    tensors.clear()
    assert owner() is None


def test_wrapping_an_address_keeps_the_deleter_of_an_imported_tensor():
    memory = np.arange(6, dtype="float32")
    imported, owner = paddle.from_dlpack(memory), weakref.ref(memory)
    DLPACK.from_pointer(memory.ctypes.data, (6,), (1,), "float32", ctypes.c_int())
    del memory, imported
    assert owner() is None


def test_aliases_are_freed_without_deadlock():
    run_python("""
        import concurrent.futures, numpy as np, paddle, sot

        compiled = sot.symbolic_translate(lambda x: (x * 2 + 1).tanh(), executor="native")

        def check_aliases(row_count):
            x = paddle.randn([row_count, 64])
            x.stop_gradient = False
            compiled(x).sum().backward()
            for create in (lambda: compiled(x).detach(), lambda: x.grad.detach()):
                expected = create().numpy()
                alias = paddle.from_dlpack(create()[1:])
                array = np.from_dlpack(paddle.from_dlpack(create()[2:])[1:])
                aliases = {1: alias, 3: array}
                if array.flags.writeable:  # an old numpy cannot export what it has imported
                    aliases[4] = paddle.from_dlpack(np.from_dlpack(create())[4:])
                for start, actual in aliases.items():
                    np.testing.assert_allclose(actual, expected[start:], atol=1e-5)
            x.clear_gradient(False)

        for row_count in (8, 4096):
            check_aliases(row_count)
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            list(pool.map(check_aliases, [8, 4096] * 6))

        class Finalized(np.ndarray):
            def __del__(self):  # runs while Paddle holds the mutex of its deleters
                results.append(compiled(x))

        x, results = paddle.ones([8, 64]), []
        compiled(x)
        paddle.from_dlpack(np.ones(3).view(Finalized))
        assert len(results) == 1 and set(sot.stats().runs) == {"native"}
    """)
