"""Time the block estimators, uncompiled, against lightly's SIGReg under torch.compile.

python benchmarks/losses_blocks.py [--device cuda]      # Linux; needs: pip install lightly==1.6.*
"""

import ctypes
import re
import statistics
from collections.abc import Callable
from pathlib import Path

import lightly
import torch
from lightly.loss import SIGReg
from losses_common import build_parser, measure_ms, sample_embeddings, save_record
from torch import Tensor

import kerjepa_core as kj

PROTOCOL = """Forward and backward on float32 standard normal input of shape (views, n, d). The peer
is SIGReg(num_vectors=1024) under torch.compile, recompiled for each shape. After one warm-up call,
the losses are interleaved for 1 to 21 rounds, fewer for larger inputs; ms is the median per call.
CPU: thread time. GPU: synchronized wall time. megabytes is the peak of one more call, beyond the
memory in use before it: resident size on a CPU, and torch's allocations on a GPU."""

NAMES = "ksd-imq", "mmd-analytic", "ksd-analytic"
BLOCK_SIZES = 128, 256
SHAPES = [
    *((2, n, 128) for n in (256, 1000, 4096, 16384)),
    *((1, 65536, 128), (2, 4096, 16), (2, 4096, 512), (8, 1024, 128)),
]


def measure_peak_megabytes(loss: Callable[[Tensor], Tensor], z: Tensor) -> float:
    """Return the peak memory of one forward and backward pass, beyond that in use before it."""
    z.grad = None
    if z.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        loss(z).backward()
        return round((torch.cuda.max_memory_allocated() - before) / 1e6, 1)

    def read_peak_kibibytes() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)  # free pages that stay resident would hide allocations
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak to the current resident size
    before = read_peak_kibibytes()
    loss(z).backward()
    return round((read_peak_kibibytes() - before) * 1024 / 1e6, 1)


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument(
        "--shape", type=int, nargs=3, action="append", metavar=("VIEWS", "N", "D"), dest="shapes"
    )
    args = parser.parse_args()
    torch.set_num_threads(1)
    results: list[dict] = []
    for views, n, d in args.shapes or SHAPES:
        torch.compiler.reset()  # the recompilation limit would otherwise leave the peer uncompiled
        peer = torch.compile(SIGReg(num_vectors=1024).to(args.device), dynamic=False)
        losses: dict[tuple[str, int | None], Callable] = {("lightly", None): peer}
        losses |= {(x, b): kj.regularizer(x, block_size=b) for x in NAMES for b in BLOCK_SIZES}
        z = sample_embeddings(views, n, d, args.device)
        rounds = max(1, min(21, 2**15 // (views * n)))
        for loss in losses.values():
            measure_ms(loss, z)
        calls = dict.fromkeys(losses, max(1, 2**12 // (views * n))) | {("lightly", None): 1}
        timings = [
            {k: measure_ms(f, z, calls[k]) for k, f in losses.items()} for _ in range(rounds)
        ]
        ms = {key: statistics.median(timing[key] for timing in timings) for key in losses}
        for (name, block_size), loss in losses.items():
            results.append(
                {
                    **{"views": views, "n": n, "d": d, "loss": name, "block_size": block_size},
                    "ms": round(ms[name, block_size], 3),
                    "speedup": round(ms["lightly", None] / ms[name, block_size], 2),
                    "megabytes": measure_peak_megabytes(loss, z),
                }
            )
            print(results[-1], flush=True)
        save_record("blocks", args, PROTOCOL, results, lightly=lightly.__version__)


if __name__ == "__main__":
    main()
