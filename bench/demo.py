"""Run a few models eagerly and compiled, and print their agreement and speed-up."""

import sys

from bench.measure import measure_model

MODELS = ("mlp", "recurrent", "encoder", "decoder_prefill", "convnet", "segmentation_loss")
ROW = "{:18} {:>9} {:>9} {:>9} {:>15}  {}"


def main():
    print(ROW.format("inference", "eager ms", "sot ms", "speed-up", "relative error", "agrees"))
    all_agree = True
    for name in MODELS:
        eager, compiled = (
            measure_model(name, engine, training=False) for engine in ("eager", "sot")
        )
        row = ROW.format(
            name,
            f"{eager.warm_seconds * 1e3:.3f}",
            f"{compiled.warm_seconds * 1e3:.3f}",
            f"{eager.warm_seconds / compiled.warm_seconds:.1f}x",
            f"{compiled.error:.0e}",
            "yes" if compiled.agrees else "NO",
        )
        print(row, flush=True)
        all_agree &= compiled.agrees
    return not all_agree


if __name__ == "__main__":
    sys.exit(main())
