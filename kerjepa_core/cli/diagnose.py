"""Test whether saved embeddings follow a prior, and report how they deviate.

FILE holds an (n, d) array, as `kerjepa embed` writes it, or a table with one row per embedding.
The exit status is 0 for any verdict.
"""

import argparse
import json

from kerjepa_core.choices import check_choice
from kerjepa_core.paths import expand_user_path


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to ``parser``."""
    add = parser.add_argument
    add(
        "file", type=expand_user_path, metavar="FILE", help=".npy, .npz, .safetensors, .csv or .tsv"
    )
    add("--key", help="the array (default: projections, features, embeddings or the only matrix)")
    add("--json", action="store_true", help="print the result as JSON")
    add(
        "--plot",
        type=expand_user_path,
        metavar="OUT.png",
        help="plot the spectrum, radii and worst projection",
    )

    add = parser.add_argument_group("hypothesis test").add_argument
    add("--prior", default="gaussian", help="such as laplace or student-t (default: gaussian)")
    add("--sigma", type=float, help="the prior's scale (default: unit variance per coordinate)")
    add("--nu", type=float, help="degrees of freedom of student-t (default: 5)")
    add("--alpha", type=float, default=0.05, help="significance level (default: 0.05)")
    add("--draws", type=int, help="simulated prior samples (default: 199 to 999, by size)")
    add("--max-rows", type=int, help="subsample size (default: 1024 to 4096, by dimension)")
    add("--seed", type=int, default=0, help="seed of the subsample and simulation (default: 0)")

    add = parser.add_argument_group("tables", "Needed only if an error asks for one.").add_argument
    add(
        "--delimiter",
        choices=(",", ";", "|", "tab", "space"),
        metavar="D",
        help=", ; | tab or space",
    )
    add("--header", action=argparse.BooleanOptionalAction, help="whether the first row is a header")
    for action, kind in ("drop", "labels or IDs"), ("keep", "coordinates"):
        description = f"columns that hold {kind}, by heading or else by number from 1"
        add(f"--{action}-columns", nargs="+", default=(), metavar="COLUMN", help=description)


def run(args: argparse.Namespace) -> int:
    """Load the embeddings, print their diagnosis and return the exit status."""
    if args.nu is not None and args.prior != "student-t":
        raise ValueError(f"--nu requires --prior student-t, got --prior {args.prior}.")
    if args.plot and (
        args.plot.suffix.lower() not in (".png", ".pdf", ".svg") or args.plot.is_dir()
    ):
        raise ValueError(f"--plot must name a .png, .pdf or .svg file, got {args.plot}.")

    from kerjepa_core.diagnosis.embedding_files import load_embeddings, validate_file
    from kerjepa_core.diagnosis.embedding_tables import TableOptions

    table_options = TableOptions(args.delimiter, args.header, args.drop_columns, args.keep_columns)
    validate_file(args.file, args.key, table_options)  # before torch is imported

    from kerjepa_core.diagnosis.report import diagnose, validate_alpha
    from kerjepa_core.losses.priors import PRIORS

    check_choice("prior", args.prior, PRIORS)
    validate_alpha(args.alpha, args.draws)  # before a large file is read
    embeddings, key, dropped_columns = load_embeddings(args.file, args.key, table_options)
    prior_options = {} if args.nu is None else {"nu": args.nu}
    result = diagnose(
        embeddings,
        PRIORS[args.prior](args.sigma, **prior_options),
        alpha=args.alpha,
        draws=args.draws,
        max_rows=args.max_rows,
        seed=args.seed,
    )
    if args.json:
        source = {"key": key, "columns_left_out": dropped_columns}
        print(json.dumps(result.to_dict() | source, indent=2))
    else:
        print(result)
        if key:
            print(f"Array           {key!r} (--key selects another)")
        if dropped_columns:
            print(f"Left out        {', '.join(dropped_columns)} (--keep-columns includes them)")
    if args.plot:
        from kerjepa_core.files import write_atomically
        from kerjepa_core.style import use_style

        use_style()
        args.plot.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(args.plot) as temporary_path:
            result.plot().savefig(temporary_path, dpi=140)
    return 0
