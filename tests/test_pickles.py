"""Compiled layers and functions that release 0.1.0 pickled must load and run.

The files in `pickles/` were written by commit b707ea8 and must never be regenerated. It ran on
Python 3.11, Paddle 3.3.1 and numpy 1.23.5, whose arrays every later numpy loads, with a built
checkout of that commit as the working directory:

    PYTHONPATH=$TESTS python -c "import pickle_examples as p; p.write_pickles()" $TESTS/pickles
"""

import pickle
from pathlib import Path

import numpy as np
import paddle
import pytest
from pickle_examples import Affine, apply_gate
from subprocesses import run_python

import sot

PICKLE_DIRECTORY = Path(__file__).with_name("pickles")
EAGER_FUNCTIONS = {
    "layer": Affine(),
    "layer_with_input_spec": Affine(),
    "layer_with_build_strategy": Affine(),
    "layer_with_full_graph": Affine(),
    "layer_with_instance_forward": apply_gate,
    "layer_with_decorated_forward": Affine(),
    "decorated_method": Affine(),
    "bound_method": Affine().compute_logits,
    "function": apply_gate,
    "decorated_function": apply_gate,
    "translated_function": apply_gate,
}


def load_pickle(name):
    return pickle.loads((PICKLE_DIRECTORY / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", EAGER_FUNCTIONS)
def test_released_pickle_runs_compiled(name):
    restored, x = load_pickle(name), paddle.rand([4, 3])
    for compiled in (restored, pickle.loads(pickle.dumps(restored))):
        sot.reset()
        np.testing.assert_allclose(compiled(x), EAGER_FUNCTIONS[name](x), atol=1e-6)
        assert sum(sot.stats().runs.values()) == 1


@pytest.mark.parametrize(
    "name, executor", [("layer_with_build_strategy", "static"), ("translated_function", "native")]
)
def test_released_pickle_keeps_its_executor(name, executor):
    load_pickle(name)(paddle.rand([4, 3]))
    assert sot.stats().runs == {executor: 1}


def test_released_pickle_keeps_full_graph():
    layer = load_pickle("layer_with_full_graph")
    layer.linear.register_forward_pre_hook(lambda *_: sot.psdb.breakgraph())
    with pytest.raises(sot.GraphBreakError):
        layer(paddle.rand([4, 3]))


def test_released_pickle_keeps_input_spec(tmp_path):
    paddle.jit.save(load_pickle("layer_with_input_spec"), str(tmp_path / "model"))
    x = paddle.rand([7, 3])
    np.testing.assert_allclose(paddle.jit.load(str(tmp_path / "model"))(x), Affine()(x), atol=1e-6)


def test_released_pickle_rolls_back_to_eager():
    layer = load_pickle("layer")
    layer.forward.rollback()
    layer(paddle.rand([4, 3]))
    assert sot.stats().runs == {}


def test_released_pickle_loads_before_sot_is_imported():
    output = run_python(f"""
        import pickle, sys
        sys.path.append({str(PICKLE_DIRECTORY.parent)!r})
        assert "sot" not in sys.modules
        declaration_class = pickle.loads(b"csot.backend.wrappers\\nDeclaration\\n.")
        with open({str(PICKLE_DIRECTORY / "layer.pickle")!r}, "rb") as file:
            print(type(pickle.load(file).forward.declaration) is declaration_class)
    """)
    assert output.strip() == "True"
