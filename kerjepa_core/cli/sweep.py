"""Train every run of one or more TOML sweep files.

All runs are validated before the first starts. Finished runs are skipped, interrupted ones
resume, and a failed one does not stop the rest. The exit status is 1 if any run failed; an
unhealthy run is a result, and is listed.
"""

import argparse
import signal
import sys
from pathlib import Path

from kerjepa_core.paths import expand_user_path


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "files",
        nargs="+",
        type=expand_user_path,
        metavar="FILE.toml",
        help="run in the order given",
    )
    add("--data", help="an image directory, 'imagenette' or 'digits', for every run")
    add(
        "--out",
        type=expand_user_path,
        default=Path("runs"),
        help="runs go to OUT/FILE/NAME (default: runs)",
    )
    add("--dry-run", action="store_true", help="validate, list the runs and estimate their time")
    add("--gpus", metavar="I,J", help="the GPUs to use (default: all that are visible)")
    add("--workers", type=int, default=1, metavar="N", help="runs at a time on each GPU or the CPU")
    add("--shard", default="0/1", metavar="I/N", help="take every N-th run from the I-th, I from 0")
    add(
        "--engine",
        choices=["papermill", "direct"],
        help="through the training notebook, or without Jupyter (default: papermill if installed)",
    )
    add("--overwrite", action="store_true", help="train finished runs again, replacing them")


def run(args: argparse.Namespace) -> int:
    """Train the pending runs of the sweep files. Return the exit status."""
    from kerjepa_core.sweep.command import sweep

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # handle it as Ctrl-C
    failures = sweep(
        args.files,
        out=args.out,
        data=args.data,
        shard=args.shard,
        workers=args.workers,
        gpus=args.gpus,
        engine=args.engine,
        overwrite=args.overwrite,
        dry_run=args.dry_run,
    )
    for name, reason in failures.items():
        print(f"kerjepa sweep: {name} failed. {reason}", file=sys.stderr)
    return 1 if failures else 0
