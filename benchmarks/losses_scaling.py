"""Time the losses against the batch size and the dimension, first calls included.

python benchmarks/losses_scaling.py [--device cuda]
"""

import statistics

import torch
from losses_common import build_parser, measure_ms, sample_embeddings, save_record
from torch import nn

import kerjepa_core as kj

PROTOCOL = """Forward and backward on float32 standard normal input of shape (1, n, d). One module
serves all shapes, in the order listed, so first_ms is the first call at a new shape. ms is the
median of up to 7 further calls, or the first call again where that took over a second. CPU: thread
time. GPU: synchronized wall time of single calls."""

SHAPES = [(n, 128) for n in (32, 128, 512, 2048, 8192, 32768, 65536)]
SHAPES += [(256, d) for d in (2, 8, 32, 128, 512, 2048, 4096)]


def build_losses() -> dict[str, nn.Module]:
    names = ["mmd", "ksd-imq", "mmd-analytic", "ksd-analytic", "lejepa", "ksd-finite"]
    spectral = {"SpectralMMD": kj.SpectralMMD(), "SpectralKSD": kj.SpectralKSD()}
    return {**{name: kj.regularizer(name) for name in names}, **spectral}


def main() -> None:
    args = build_parser(__doc__).parse_args()
    torch.set_num_threads(1)
    losses, results = build_losses(), []
    for n, d in SHAPES:
        z = sample_embeddings(1, n, d, args.device)
        for name, loss in losses.items():
            first_ms = measure_ms(loss, z)
            repeats = 7 if first_ms < 100 else 1 if first_ms < 1000 else 0
            ms = statistics.median([measure_ms(loss, z) for _ in range(repeats)] or [first_ms])
            results.append(
                {"n": n, "d": d, "loss": name, "ms": round(ms, 3), "first_ms": round(first_ms, 1)}
            )
            print(results[-1], flush=True)
        save_record("scaling", args, PROTOCOL, results)


if __name__ == "__main__":
    main()
