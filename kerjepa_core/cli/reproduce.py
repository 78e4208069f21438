"""Execute the paper's notebooks and regenerate its tables and figures.

Runs offline on the CPU. Each notebook is built from its .py script; one whose checks fail
is reported and keeps its old .ipynb.
"""

import argparse
import sys

from kerjepa_core.paths import expand_user_path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=expand_user_path,
        metavar="DIR",
        help="write to DIR/notebooks and DIR/figures instead of the checkout",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        action="extend",
        default=[],
        metavar="NN",
        help="notebooks to run, by number or name (default: all)",
    )
    parser.add_argument(
        "--jobs", type=int, metavar="N", help="notebooks at a time (default: one per core, up to 4)"
    )


def run(args: argparse.Namespace) -> int:
    """Execute the selected notebooks. Return the exit status."""
    from joblib import cpu_count  # unlike os.cpu_count, it knows a container's quota

    from kerjepa_core.notebooks import find_scripts, reproduce

    jobs = min(cpu_count(), 4) if args.jobs is None else args.jobs
    if jobs < 1:
        raise ValueError(f"--jobs must be at least 1, got {jobs}.")
    scripts = find_scripts(args.only)
    failed = []
    for count, outcome in enumerate(reproduce(scripts, args.out, jobs), start=1):
        status = "FAILED" if outcome.error else "ok"
        print(
            f"[{count}/{len(scripts)}] {outcome.name} {status} ({outcome.seconds:.0f} s)",
            flush=True,
        )
        if outcome.error:
            failed.append(outcome.name)
            print(outcome.error, file=sys.stderr)
    if failed:
        print(f"kerjepa reproduce: {', '.join(sorted(failed))} failed.", file=sys.stderr)
    return 1 if failed else 0
