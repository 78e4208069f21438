"""Export a run's backbone for plain timm, also from the checkpoint of an unfinished run.

A finished run already has this export in RUN/backbone.
"""

import argparse
import json
from contextlib import suppress
from pathlib import Path

from kerjepa_core.cli._arguments import add_run_argument, check_run, create_output_directory
from kerjepa_core.paths import expand_user_path

_EXPORTED_CONFIG_KEYS = ["architecture", "num_classes", "model_args", "pretrained_cfg"]


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_argument(parser)
    parser.add_argument(
        "--out", type=expand_user_path, required=True, metavar="DIR", help="the output directory"
    )


def run(args: argparse.Namespace) -> int:
    """Write the run's backbone to ``args.out`` in timm's format. Return the exit status."""
    from kerjepa_core.storage.records import CONFIG, TIMM_WEIGHTS
    from kerjepa_core.storage.run_files import check_export_output

    check_run(args.run)
    check_export_output(args.out, args.run)
    create_output_directory(args.out)
    # A config.json of ours without weights is an export that was killed, and may be replaced.
    for name in (TIMM_WEIGHTS, CONFIG):
        if (args.out / name).exists() and not (name == CONFIG and _is_exported(args.out / name)):
            raise FileExistsError(f"{args.out} already holds {name}. Choose another --out.")

    from kerjepa_core.evaluation.trained import TrainedEncoder

    encoder = TrainedEncoder(args.run, device="cpu")
    encoder.export(args.out)
    load_call = f"timm.create_model({f'local-dir:{args.out}'!r}, pretrained=True).eval()"
    print(*encoder.notes, f"Load it with {load_call}", sep="\n")
    return 0


def _is_exported(config_path: Path) -> bool:
    """Return whether ``config_path`` has exactly the keys that `export_backbone` writes."""
    with suppress(ValueError, TypeError):
        return list(json.loads(config_path.read_bytes())) == _EXPORTED_CONFIG_KEYS
    return False
