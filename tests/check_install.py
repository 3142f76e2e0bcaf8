"""Installs sot from a wheel, an sdist and its git URL, each in a new environment outside the
checkout, and compiles a model there. The git URL installs only committed files."""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent

PROGRAM = """
import sys
from pathlib import Path

import numpy as np
import paddle
import sot

package = Path(sot.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists() and (package / "_core/frames.pyi").exists()

model = paddle.nn.Sequential(paddle.nn.Linear(8, 16), paddle.nn.GELU(), paddle.nn.Linear(16, 4))
x = paddle.randn([4, 8])
with paddle.no_grad():
    expected = model(x).numpy()
    compiled = paddle.jit.to_static(model, backend="sot", full_graph=True)
    for _ in range(10):
        np.testing.assert_allclose(compiled(x).numpy(), expected, rtol=1e-4, atol=1e-5)
assert sot.stats().runs["native"] > 0, sot.stats()
"""


def check_install(url):
    with tempfile.TemporaryDirectory() as directory:
        venv.create(directory, with_pip=True)
        python = Path(directory, "bin", "python")
        install = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([python, *install, f"sot-jit[cpu] @ {url}"], cwd=directory, check=True)
        subprocess.run([python, "-I", "-c", PROGRAM], cwd=directory, check=True)
    print(f"ok: {url}", flush=True)


def main():
    with tempfile.TemporaryDirectory() as dist:
        build = [sys.executable, "-m", "build", "--quiet", "--outdir", dist, CHECKOUT]
        subprocess.run(build, cwd=dist, check=True)
        (wheel,), (sdist,) = Path(dist).glob("*.whl"), Path(dist).glob("*.tar.gz")
        # Pip requires a host.
        git_url = CHECKOUT.as_uri().replace("file://", "git+file://localhost")
        for url in (wheel.as_uri(), sdist.as_uri(), git_url):
            check_install(url)


if __name__ == "__main__":
    main()
