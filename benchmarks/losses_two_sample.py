"""Compare TwoSampleMMD with GeomLoss's tensorized kernel losses, in value and in time.

python benchmarks/losses_two_sample.py [--device cuda]      # needs: pip install geomloss
"""

import math
from collections.abc import Callable
from importlib.metadata import version

import torch
from geomloss import SamplesLoss
from losses_common import build_parser, measure_interleaved, sample_embeddings, save_record
from torch import Tensor

import kerjepa_core as kj

PROTOCOL = """Forward and backward, with gradients for both samples, on float32 input: n samples of
N(0, I) and n of N(0.5, I). The peer is SamplesLoss(backend="tensorized", blur=sqrt(d)), which
returns half the V-statistic. After 3 warm-up calls, the two are interleaved for 5 rounds; ms is the
median per call. CPU: thread time. GPU: synchronized wall time. The errors are relative differences
from twice the peer, in float64 on the first 512 samples of each side. The peer clamps squared
distances at 1e-8, which changes its energy and Laplacian values by about 1e-4 / n."""

SHAPES = [(4096, 3), (4096, 128), (512, 128)]
MAX_RELATIVE_ERROR = 1e-4


def build_losses(peer_name: str, d: int) -> dict[str, Callable[[Tensor], Tensor]]:
    """Return both libraries' losses, as functions of the two samples stacked."""
    kernel = {
        "gaussian": kj.GaussianKernel(1 / (2 * d)),
        "laplacian": kj.MaternKernel(1 / (2 * d), nu=0.5),
        "energy": kj.EnergyKernel(),
    }[peer_name]
    peer = SamplesLoss(peer_name, blur=math.sqrt(d), backend="tensorized")
    mmd = kj.TwoSampleMMD(kernel=kernel)
    return {"geomloss": lambda z: 2 * peer(*z), "kerjepa": lambda z: mmd(*z)}


def measure_errors(losses: dict[str, Callable], z: Tensor) -> dict[str, float]:
    z = z.detach()[:, :512].double().requires_grad_()
    expected, actual = losses["geomloss"](z), losses["kerjepa"](z)
    expected_grad, actual_grad = (torch.autograd.grad(x, z)[0] for x in (expected, actual))
    return {
        "value_error": (actual / expected - 1).abs().item(),
        "gradient_error": ((actual_grad - expected_grad).norm() / expected_grad.norm()).item(),
    }


def main() -> None:
    args, results = build_parser(__doc__).parse_args(), []
    torch.set_num_threads(1)
    for n, d in SHAPES:
        z = sample_embeddings(2, n, d, args.device)
        z.detach()[1] += 0.5
        for name in "gaussian", "laplacian", "energy":
            losses = build_losses(name, d)
            errors = measure_errors(losses, z)
            if not all(error < MAX_RELATIVE_ERROR for error in errors.values()):
                raise SystemExit(f"The {name} losses differ at d = {d}: {errors}")
            ms = measure_interleaved(losses, z, rounds=5)
            times = {"geomloss_ms": ms["geomloss"], "ms": ms["kerjepa"]}
            speedup = round(ms["geomloss"] / ms["kerjepa"], 2)
            results.append({"n": n, "d": d, "kernel": name, **times, "speedup": speedup, **errors})
            print(results[-1], flush=True)
            save_record("two_sample", args, PROTOCOL, results, geomloss=version("geomloss"))


if __name__ == "__main__":
    main()
