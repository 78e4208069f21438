"""Train an encoder, or resume the unfinished run in --out.

A preset supplies every setting that is not given; docs/training.md lists the presets. The exit
status is 3 if the run ends collapsed, exploded, degraded or with a dead backbone.
"""

import argparse
import sys
import warnings
from typing import Any

from kerjepa_core.paths import expand_user_path
from kerjepa_core.run.request import PARAMETERS, UNHEALTHY_EXIT_STATUS, TrainRequest
from kerjepa_core.training.config import GROUP_TITLES, Config, is_boolean_setting

BOOLEAN_FLAG: dict[str, Any] = {"nargs": "?", "const": True, "metavar": "BOOL"}


def configure(parser: argparse.ArgumentParser) -> None:
    """Add one flag per setting. Values stay strings until `Config` parses them."""
    group = parser.add_argument_group("run directory")
    group.add_argument(
        "--out", metavar="DIR", help="The run directory; by default out/PRESET-REGULARIZER-seedN."
    )
    group.add_argument(
        "--overwrite", **BOOLEAN_FLAG, help="Replace the run in --out, once the new one finishes."
    )
    for name, field in Config.model_fields.items():
        if name in GROUP_TITLES:
            group = parser.add_argument_group(GROUP_TITLES[name])
        options = BOOLEAN_FLAG if is_boolean_setting(name) else {"metavar": "X"}
        group.add_argument(f"--{name.replace('_', '-')}", **options, help=field.description)
        if "_" in name:
            group.add_argument(f"--{name}", **options, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    """Train or resume the requested run. Return the exit status."""
    from kerjepa_core.storage.run_files import check_run_output

    if args.out:  # before torch is imported
        check_run_output(expand_user_path(args.out))
    request = TrainRequest.from_parameters({name: getattr(args, name) for name in PARAMETERS})
    out = request.output_directory

    from kerjepa_core.run.health import UnhealthyRun, format_health_message
    from kerjepa_core.run.loop import train

    warnings.simplefilter("ignore", UnhealthyRun)  # it is reported below
    try:
        summary = train(request.config, out, overwrite=request.overwrite)
    except KeyboardInterrupt:
        print(f"\nRepeat the command to resume {out}.", file=sys.stderr)
        raise
    if summary.get("health", "ok") == "ok":
        return 0
    print(f"kerjepa train: {format_health_message(summary)}", file=sys.stderr)
    return UNHEALTHY_EXIT_STATUS
