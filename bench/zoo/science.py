"""PaddleScience."""

import numpy as np
import paddle
from ppsci import arch, autodiff
from ppsci.arch.geofno import FNO1d
from ppsci.arch.tgcn import TGCN

from bench.zoo.case import Case, CaseRegistry

MODELS = CaseRegistry()


def make_field_factory(**shapes):
    """Return a factory of dicts of random tensors, whose batch size grows with the shape index."""
    return lambda shape_index: (
        {key: paddle.randn([batch + shape_index, *rest]) for key, (batch, *rest) in shapes.items()},
    )


@MODELS.register
def build_pirate_net():
    model = arch.PirateNet(("x", "y"), ("u", "v"), 3, 64, fourier={"dim": 64, "scale": 1.0})
    return Case(model, make_field_factory(x=(4096, 1), y=(4096, 1)))


@MODELS.register
def build_deeponet():
    model = arch.DeepONet("u", "y", "G", 100, 40, 3, 3, 128, 128)
    return Case(model, make_field_factory(u=(1024, 100), y=(1024, 1)))


@MODELS.register
def build_afno():
    sizes = {"in_channels": 4, "out_channels": 4, "embed_dim": 128, "depth": 3}
    return Case(
        arch.AFNONet(("x",), ("y",), (64, 128), **sizes), make_field_factory(x=(8, 4, 64, 128))
    )


@MODELS.register
def build_fno():
    return Case(
        FNO1d(modes=16, width=32, padding=16, output_np=240), make_field_factory(input=(16, 240, 2))
    )


@MODELS.register
def build_cvit():
    sizes = {"latent_dim": 64, "emb_dim": 64, "dec_emb_dim": 64, "grid_size": (64,)}
    model = arch.CVit1D(("u", "y"), ("s",), 256, 1, 1, **sizes)
    return Case(model, make_field_factory(u=(8, 256, 1), y=(8, 64, 1)))


@MODELS.register
def build_crystal_graph():
    def make_inputs(shape_index):
        atoms = 256 + 32 * shape_index
        neighbours = paddle.randint(0, atoms, [atoms, 12])
        crystals = paddle.arange(atoms).split(atoms // 32)
        features = paddle.randn([atoms, 92]), paddle.randn([atoms, 12, 41])
        return ({"i": [*features, neighbours, crystals]},)

    return Case(arch.CrystalGraphConvNet(92, 41, 64, 3, 128, 1), make_inputs)


@MODELS.register
def build_tgcn():
    adjacency = np.random.rand(64, 64).astype("float32") / 32
    model = TGCN(("x",), ("y",), adjacency, 1, 32, 32, 2, 2, 3, 0.25, 0.1, 12, 12)
    return Case(model, make_field_factory(x=(4, 12, 64, 1)))


class Laplace(paddle.nn.Layer):
    """The residual of Laplace's equation, as the suite's constraints compute it."""

    def __init__(self):
        super().__init__()
        self.net = arch.MLP(("x", "y"), ("u",), 4, 64)

    def forward(self, points):
        u = self.net(points)["u"]
        residual = autodiff.hessian(u, points["x"]) + autodiff.hessian(u, points["y"])
        autodiff.clear()
        return residual


@MODELS.register
def build_laplace_pinn():
    def make_inputs(shape_index):
        (points,) = make_field_factory(x=(1024, 1), y=(1024, 1))(shape_index)
        for axis in points.values():
            axis.stop_gradient = False
        return (points,)

    return Case(Laplace(), make_inputs, computes_gradients=True)
