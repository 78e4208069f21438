"""Peak memory of forward and backward at n = 32,768, d = 128, for each code path.

python benchmarks/losses_memory.py        # Linux; a few minutes
"""

import multiprocessing
import resource
from collections.abc import Callable
from pathlib import Path

import torch
from losses_common import build_parser, sample_embeddings, save_record
from torch import nn

import kerjepa_core as kj

PROTOCOL = """Forward and backward on float32 normal input of shape (1, 32768, 128) and the given
scale, each case in a fresh process after one call at n = 64. CPU: the peak resident size less the
resident size with the input in place. GPU: the peak of torch's allocations beyond the input. The
scale 1000 selects the CPU's float64 path."""

CASES: dict[str, tuple[Callable[[], nn.Module], float]] = {
    "ksd-imq": (lambda: kj.regularizer("ksd-imq"), 1),
    "ksd-analytic": (lambda: kj.regularizer("ksd-analytic"), 1000),
    "SlicedMMD, IMQ, Student-t": (
        lambda: kj.SlicedMMD(kernel=kj.IMQKernel(), prior=kj.StudentTPrior()),
        1,
    ),
    "KSD, custom score": (lambda: kj.KSD(prior=kj.CustomPrior(score=torch.neg)), 1),
    "SphereMMD": (kj.SphereMMD, 1),
    "lejepa": (lambda: kj.regularizer("lejepa"), 1),
    "ksd-finite-laplace": (lambda: kj.regularizer("ksd-finite-laplace"), 1000),
    "SpectralMMD": (kj.SpectralMMD, 1),
    "SpectralKSD": (kj.SpectralKSD, 1000),
}


def measure_peak_megabytes(name: str, device: str) -> int:
    torch.set_num_threads(1)
    build, scale = CASES[name]
    loss = build()
    loss(sample_embeddings(1, 64, 128, device)).backward()
    z = sample_embeddings(1, 32768, 128, device)
    z.detach().mul_(scale)
    if z.is_cuda:
        before = torch.cuda.memory_allocated()
        loss(z).backward()
        return round((torch.cuda.max_memory_allocated() - before) / 1e6)
    before = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    loss(z).backward()
    return round((1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e6)


def main() -> None:
    args, results = build_parser(__doc__).parse_args(), []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, (_, scale) in CASES.items():
            peak = pool.apply(measure_peak_megabytes, (name, args.device))
            results.append({"loss": name, "scale": scale, "megabytes": peak})
            print(results[-1], flush=True)
            save_record("memory", args, PROTOCOL, results)


if __name__ == "__main__":
    main()
