"""Write the features of every image in a directory, with the file names.

The .npz holds `names`, `features` (the backbone's, for downstream use), `projections` (the
projector's, which are regularized towards the prior) and, with labels, `labels` and `classes`.
"""

import argparse

from kerjepa_core.cli._arguments import add_encoder_arguments, check_run, prepare_output
from kerjepa_core.paths import expand_user_path


def configure(parser: argparse.ArgumentParser) -> None:
    add_encoder_arguments(parser)
    parser.add_argument("data", metavar="DIR", help="a directory of images, imagenette or digits")
    parser.add_argument(
        "--out", type=expand_user_path, required=True, metavar="FILE.npz", help="the output file"
    )


def run(args: argparse.Namespace) -> int:
    """Write the features of the images to ``args.out``. Return the exit status."""
    check_run(args.run)
    prepare_output(args.out, ".npz", args.run)

    import shlex

    import numpy as np

    from kerjepa_core.evaluation.trained import TrainedEncoder
    from kerjepa_core.files import write_atomically

    encoder = TrainedEncoder(args.run, device=args.device, precision=args.precision)
    arrays = encoder.embed(args.data, skip_broken=args.skip_broken, labels=args.labels)
    with write_atomically(args.out) as temporary, temporary.open("wb") as file:
        np.savez(file, **arrays)
    image_count, width = arrays["features"].shape
    print(
        *encoder.notes,
        f"Wrote {image_count:,} x {width} features to {args.out}. To test the projector's outputs:",
        f"  kerjepa diagnose {shlex.quote(str(args.out))}",
        sep="\n",
    )
    return 0
