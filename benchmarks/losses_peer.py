"""Time each regularizer of Table 1, uncompiled, against lightly's SIGReg under torch.compile.

python benchmarks/losses_peer.py [--avx2 | --device cuda]      # needs: pip install lightly==1.6.*
"""

import os
import subprocess
import sys

import lightly
import torch
from lightly.loss import SIGReg
from losses_common import build_parser, measure_interleaved, sample_embeddings, save_record

import kerjepa_core as kj

PROTOCOL = """Forward and backward on float32 standard normal input of shape (views, n, d). The peer
is SIGReg(num_vectors=1024) under torch.compile, recompiled for each shape. After 3 warm-up calls,
the losses are interleaved for 21 rounds of about 20 ms each, or of one call; ms is the median per
call. CPU: thread time. GPU: synchronized wall time. The block sizes were tuned on the first three
CPU shapes only."""

SHAPES = {
    "cpu": [(2, 32, 16), (4, 256, 128), (2, 2048, 64), (3, 100, 48), (2, 700, 300)],
    "cuda": [(4, n, 128) for n in (64, 256, 1024, 4096, 16384)],
}
# Restricts every library that the losses call to AVX2, the instruction set of most laptops.
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "TORCHINDUCTOR_CPP_MARCH": "haswell",
}


def main() -> None:
    argument_parser = build_parser(__doc__)
    argument_parser.add_argument(
        "--avx2", action="store_true", help="disable AVX-512 on an x86 CPU"
    )
    args = argument_parser.parse_args()
    if args.avx2 and not AVX2.items() <= os.environ.items():  # they are read at import
        sys.exit(subprocess.call([sys.executable, *sys.argv], env=os.environ | AVX2))
    torch.set_num_threads(1)
    regularizers = {name: kj.regularizer(name) for name in kj.REGULARIZERS}
    results: list[dict] = []
    for views, n, d in SHAPES[args.device]:
        peer = torch.compile(SIGReg(num_vectors=1024).to(args.device), dynamic=False)
        ms = measure_interleaved(
            {"lightly": peer, **regularizers}, sample_embeddings(views, n, d, args.device), 21
        )
        for name in ms:
            speedup = round(ms["lightly"] / ms[name], 2)
            results.append({"views": views, "n": n, "d": d, "loss": name, "ms": ms[name]})
            results[-1]["speedup"] = speedup
            print(results[-1], flush=True)
        save_record(
            "peer_avx2" if args.avx2 else "peer",
            args,
            PROTOCOL,
            results,
            lightly=lightly.__version__,
        )


if __name__ == "__main__":
    main()
