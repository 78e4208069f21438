"""Score a run's frozen backbone with linear, kNN and few-label probes.

The probes are fitted on the training images of --data and scored on its validation images. With
imbalanced classes, the balanced accuracy and the majority baseline are also reported.
"""

import argparse
from statistics import mean, stdev
from typing import Any

from kerjepa_core.cli._arguments import (
    add_encoder_arguments,
    check_run,
    parse_positive_int,
    prepare_output,
)
from kerjepa_core.paths import expand_user_path

_ROW_TITLES = {
    "top1_linear": "linear",
    "balanced_linear": "linear, balanced",
    "majority_baseline": "majority baseline",
    "top1_knn": "kNN",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add_encoder_arguments(parser)
    add = parser.add_argument
    add("--data", metavar="DIR", help="a directory, imagenette or digits (default: the run's)")
    add("--holdout", action="store_true", help="score on a tenth of the training images")
    add("--untrained", action="store_true", help="also score random and initial weights")
    add(
        "--out",
        type=expand_user_path,
        metavar="FILE.json",
        help="also write the scores as JSON",
    )
    add(
        "--draws",
        type=parse_positive_int,
        default=10,
        help="random label subsets for each of --shots (default: 10)",
    )
    add(
        "--shots",
        type=parse_positive_int,
        nargs="+",
        default=[1, 5, 10],
        metavar="N",
        help="labels per class in the few-label probes (default: 1 5 10)",
    )


def run(args: argparse.Namespace) -> int:
    """Print the probes' scores, and save them if ``args.out`` is set. Return the exit status."""
    check_run(args.run)
    if args.out:
        prepare_output(args.out, ".json", args.run)

    from kerjepa_core.evaluation.trained import TrainedEncoder
    from kerjepa_core.storage.records import write_json

    encoder = TrainedEncoder(args.run, device=args.device, precision=args.precision)
    dataset = encoder.dataset(
        args.data, holdout=args.holdout, skip_broken=args.skip_broken, labels=args.labels
    )
    print(*encoder.notes, dataset.describe(), sep="\n", flush=True)
    encoders = {"trained": encoder}
    if args.untrained and encoder.start_name:
        print(f"'start' is {encoder.start_name} before this run; 'untrained' has random weights.")
        encoders["start"] = encoder.start()
    if args.untrained:
        encoders["untrained"] = encoder.untrained()
    scores = {
        name: model.evaluate(dataset, shots=tuple(args.shots), draws=args.draws)
        for name, model in encoders.items()
    }
    print(_format_table(scores, args.shots, args.draws))
    if args.out:
        dataset_info = {"name": dataset.name, "fingerprint": dataset.fingerprint}
        write_json(args.out, {"dataset": dataset_info, "precision": args.precision, **scores})
    return 0


def _format_table(scores: dict[str, dict[str, Any]], shots: list[int], draws: int) -> str:
    """Format the results of `TrainedEncoder.evaluate`, with one column for each encoder."""
    columns = scores.values()
    rows = {"Top-1, %": list(scores)}
    for key, title in _ROW_TITLES.items():
        if key in scores["trained"]:
            rows[title] = [f"{column[key]:5.1f}" for column in columns]
    for shot_count in shots:
        rows[f"linear, {shot_count} per class"] = [
            _format_mean(column["top1_few_label"].get(shot_count)) for column in columns
        ]
    lines = [f"{title:24}" + "".join(f"{cell:16}" for cell in row) for title, row in rows.items()]
    if draws > 1:
        lines.append(f"± is the standard deviation over {draws} random subsets of the labels.")
    if "majority_baseline" in scores["trained"]:
        lines += [
            "The classes are imbalanced. Balanced accuracy is the mean recall over the classes;",
            "the majority baseline is the top-1 of always predicting the largest class.",
        ]
    return "\n" + "\n".join(line.rstrip() for line in lines)


def _format_mean(accuracies: list[float] | None) -> str:
    if accuracies is None:
        return "too few images"
    deviation = f" ± {stdev(accuracies):.1f}" if len(accuracies) > 1 else ""
    return f"{mean(accuracies):5.1f}{deviation}"
