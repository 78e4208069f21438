"""Plot a run's training curves, nearest neighbours and patch-feature PCA."""

import argparse

from kerjepa_core.cli._arguments import (
    add_encoder_arguments,
    check_run,
    parse_positive_int,
    prepare_output,
)
from kerjepa_core.paths import expand_user_path

PLOT_NAMES = ("curves", "neighbours", "patches")


def configure(parser: argparse.ArgumentParser) -> None:
    add_encoder_arguments(parser)
    add = parser.add_argument
    add("--data", metavar="DIR", help="the images to show (default: the run's)")
    add(
        "--out",
        type=expand_user_path,
        metavar="DIR",
        help="the output directory (default: RUN/plots)",
    )
    add("--only", choices=PLOT_NAMES, nargs="+", default=PLOT_NAMES, help="(default: all three)")
    add(
        "--count",
        type=parse_positive_int,
        default=8,
        help="images to show, at most 32 (default: 8)",
    )
    add("--seed", type=int, default=0, help="selects those images (default: 0)")
    add("--format", choices=("png", "pdf", "svg"), default="png", help="(default: png)")


def run(args: argparse.Namespace) -> int:
    """Save the selected plots of the run. Return the exit status."""
    if args.count > 32:
        raise ValueError(f"--count is at most 32, got {args.count}.")
    needs_weights = set(args.only) != {"curves"}
    check_run(args.run, needs_weights=needs_weights)
    paths = {name: (args.out or args.run / "plots") / f"{name}.{args.format}" for name in args.only}
    for path in paths.values():
        prepare_output(path, f".{args.format}", args.run)

    from matplotlib.figure import Figure

    from kerjepa_core.evaluation.learning_curves import plot_curves
    from kerjepa_core.files import write_atomically
    from kerjepa_core.style import use_style

    def save_figure(name: str, figure: Figure) -> None:
        with write_atomically(paths[name]) as temporary:
            figure.savefig(temporary, dpi=160)
        print(f"Wrote {paths[name]}", flush=True)

    use_style()
    if "curves" in args.only:
        save_figure("curves", plot_curves(args.run))
    if needs_weights:
        from kerjepa_core.evaluation.pictures import plot_neighbours, plot_patches
        from kerjepa_core.evaluation.trained import TrainedEncoder

        encoder = TrainedEncoder(args.run, device=args.device, precision=args.precision)
        dataset = encoder.dataset(args.data, skip_broken=args.skip_broken, labels=args.labels)
        print(*encoder.notes, dataset.describe(), sep="\n", flush=True)
        for name, plot in (("neighbours", plot_neighbours), ("patches", plot_patches)):
            if name in args.only:
                save_figure(name, plot(encoder, dataset, count=args.count, seed=args.seed))
    return 0
