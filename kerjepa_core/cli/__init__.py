"""KerJEPA: self-supervised image encoders with kernel discrepancies."""

# Each module of this package is a command: its docstring is the help, ``configure`` adds its
# arguments and ``run`` executes it. A command imports torch inside ``run``, after it has validated
# its paths, so that help and errors are immediate.

import argparse
import importlib
import pkgutil
import re
import sys
from collections.abc import Sequence

from kerjepa_core.choices import suggest_choice
from kerjepa_core.memory import is_out_of_memory


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in ``argv`` and return its exit status. Print input errors in one line."""
    program = "kerjepa"
    try:
        args = _parse_arguments(argv)
        program = f"kerjepa {args.command}"
        return int(args._run(args))
    except KeyboardInterrupt:
        print(f"{program}: interrupted.", file=sys.stderr)
        return 130
    except Exception as error:
        if not (is_out_of_memory(error) or isinstance(error, ValueError | OSError)):
            raise
        message = isinstance(error, ValueError | OSError | MemoryError) and str(error)
        print(f"{program}: {message or 'The machine ran out of memory.'}", file=sys.stderr)
        return 1


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="kerjepa", description=__doc__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for module_info in pkgutil.iter_modules(__path__):
        if module_info.name.startswith("_"):
            continue
        module = importlib.import_module(f"{__name__}.{module_info.name}")
        help_text = module.__doc__ or ""
        command = commands.add_parser(
            module_info.name,
            help=help_text.partition("\n")[0],
            description=help_text,
            allow_abbrev=False,
        )
        module.configure(command)
        command.set_defaults(_run=module.run)

    args, unknown = parser.parse_known_args(argv)
    if unknown:
        command = commands.choices[args.command]
        flag = unknown[0].partition("=")[0]
        flags = re.findall(r"--[\w-]+", command.format_usage())
        hint = suggest_choice(flag, flags) or "--help lists them all."
        command.exit(2, f"{command.prog}: unknown argument {flag}. {hint}\n")
    return args
