"""Time CustomKernel against the fastest built-in kernel, and LeJEPALoss against lightly's.

python benchmarks/losses_drop_ins.py [--device cuda]        # needs: pip install lightly==1.6.*
"""

from collections.abc import Callable

import lightly
import torch
from lightly.loss import LeJEPALoss
from losses_common import build_parser, measure_interleaved, sample_embeddings, save_record
from torch import Tensor

import kerjepa_core as kj

PROTOCOL = """Forward and backward on float32 standard normal input, with the measurements
interleaved as in losses_peer.py. Kernels: shape (4, 256, 128), Gaussian prior, the profile
(1 + u / 8)^-2 against the default Gaussian kernel. LeJEPALoss: 2 global and 6 local views of shape
(256, 128), default arguments."""


def split_views(loss: Callable[..., Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda z: loss(local_proj=z[2:], global_proj=z[:2])


def main() -> None:
    args, results = build_parser(__doc__).parse_args(), []
    torch.set_num_threads(1)

    def add_result(case: str, ms: float, baseline: str, baseline_ms: float) -> None:
        results.append({"case": case, "ms": ms, "beside": baseline, "its ms": baseline_ms})
        print(results[-1], flush=True)

    kernel = kj.CustomKernel(lambda u: (1 + u / 8) ** -2)
    for kind in kj.MMD, kj.KSD, kj.SlicedMMD, kj.SlicedKSD:
        losses = {"custom": kind(kernel=kernel), "built-in": kind()}
        ms = measure_interleaved(losses, sample_embeddings(4, 256, 128, args.device))
        add_result(f"{kind.__name__}, CustomKernel", ms["custom"], "GaussianKernel", ms["built-in"])

    lightly_loss = LeJEPALoss().to(args.device)
    losses = {
        "kerjepa": split_views(kj.LeJEPALoss()),
        "lightly": split_views(lightly_loss),
        "lightly, compiled": split_views(torch.compile(lightly_loss, dynamic=False)),
    }
    ms = measure_interleaved(losses, sample_embeddings(8, 256, 128, args.device))
    for peer in list(losses)[1:]:
        add_result("LeJEPALoss", ms["kerjepa"], peer, ms[peer])
    save_record("drop_ins", args, PROTOCOL, results, lightly=lightly.__version__)


if __name__ == "__main__":
    main()
