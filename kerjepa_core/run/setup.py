"""Everything before the first step: the run directory, the settings, the model and the images.

Invalid input is rejected before anything is written.
"""

import copy
import functools
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kerjepa_core.data import Dataset
from kerjepa_core.data.batches import ImageLoader
from kerjepa_core.engine.distributed import DistributedContext
from kerjepa_core.run import messages
from kerjepa_core.run.health import compute_feature_statistics
from kerjepa_core.run.initial_weights import build_initial_encoder, is_pretrained
from kerjepa_core.run.sampler import EpochSampler
from kerjepa_core.run.state import TrainingRun, TrainingState
from kerjepa_core.storage import checkpoint, records, run_files
from kerjepa_core.storage.settings import find_differences, get_resume_config, load_run_dataset
from kerjepa_core.training import hardware
from kerjepa_core.training.config import Config
from kerjepa_core.training.model import Encoder, check_input_sizes
from kerjepa_core.training.step import Trainer


class _UnfinishedRun(NamedTuple):
    record: dict[str, Any]
    """The content of config.json."""
    latest: checkpoint.Checkpoint
    initial: checkpoint.Checkpoint | None
    """The starting weights, unless the seed determines them."""


def set_up_run(
    requested: Config,
    out: Path,
    overwrite: bool,
    context: DistributedContext,
    exit_stack: ExitStack,
    log: Callable[[str], None],
) -> TrainingRun:
    """Create a run in ``out``, or restore the unfinished one. ``exit_stack`` holds its lock."""
    started = time.perf_counter()
    if context.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    if requested.compile and hardware.supports_triton(context.device):
        hardware.check_compiler()

    @functools.cache
    def claim_directory() -> tuple[Path, dict[str, Any] | None]:
        exit_stack.enter_context(run_files.lock_run_directory(out))
        find_changes = functools.partial(find_request_differences, requested=requested)
        return run_files.select_run_directory(out, overwrite, find_changes)

    # A new directory is created only after all validation has passed.
    unfinished = context.broadcast_object(
        _read_unfinished_run(*claim_directory()) if context.is_primary and out.exists() else None
    )
    config, encoder = _build_encoder(requested, unfinished)
    check_input_sizes(encoder.backbone, config)
    log(messages.format_model(config, encoder, context))

    dataset = load_run_dataset(config, unfinished.record if unfinished else None)
    log(dataset.describe())
    _check_same_dataset(dataset, config, context)
    sampler = EpochSampler(config, ImageLoader(dataset.train, context.device), context)
    trainer = Trainer(config, encoder, len(dataset.classes), context)

    directory = claim_directory()[0] if context.is_primary else out
    if context.is_primary:
        if not unfinished:
            run_files.initialize_run(directory, _make_record(config, dataset, trainer))
            if is_pretrained(config):
                checkpoint.save_weights(directory / records.START, encoder)
        run_files.remove_partial_files(directory)

    run = TrainingRun(
        config=config,
        context=context,
        directory=directory,
        trainer=trainer,
        sampler=sampler,
        val=ImageLoader(dataset.val, context.device) if dataset.val else None,
        data_fingerprint=dataset.fingerprint,
        initial_backbone=copy.deepcopy(encoder.backbone).cpu(),
        initial_statistics=compute_feature_statistics(trainer.model, sampler.images),
        state=TrainingState(),
        resumed_tensors={},
    )
    run.state.seconds["load"] = time.perf_counter() - started
    if unfinished:
        tensors, fields = unfinished.latest
        checkpoint.restore_state(tensors, trainer.model, trainer.optimizers)
        run.state = TrainingState.from_checkpoint(fields, sampler.steps_per_epoch)
        run.resumed_tensors = {k: v for k, v in tensors.items() if k.startswith(("rng/", "epoch/"))}
    log(messages.format_plan(run))
    return run


def find_request_differences(record: dict[str, Any], requested: Config) -> list[str]:
    """List how ``requested`` differs from a stored run. Images are read only if settings match."""
    if differences := find_differences(record, requested):
        return differences
    dataset = load_run_dataset(get_resume_config(record, requested), record)
    return find_differences(record, requested, dataset.fingerprint)


def _read_unfinished_run(directory: Path, record: dict[str, Any] | None) -> _UnfinishedRun | None:
    if record is None or not (directory / records.CHECKPOINT).exists():
        return None
    initial_path = directory / records.START
    return _UnfinishedRun(
        record,
        checkpoint.load_checkpoint(directory / records.CHECKPOINT),
        checkpoint.load_checkpoint(initial_path) if initial_path.exists() else None,
    )


def _build_encoder(requested: Config, unfinished: _UnfinishedRun | None) -> tuple[Config, Encoder]:
    """Return the run's final settings, and the encoder with its weights before the first step."""
    if not unfinished:
        return build_initial_encoder(requested)
    config = get_resume_config(unfinished.record, requested)
    encoder = Encoder(config)
    if unfinished.initial:
        encoder.load_state_dict(unfinished.initial.tensors)
    return config, encoder


def _check_same_dataset(dataset: Dataset, config: Config, context: DistributedContext) -> None:
    fingerprints = context.all_gather_object(dataset.fingerprint)
    for rank, fingerprint in enumerate(fingerprints):
        if fingerprint != fingerprints[0]:
            raise ValueError(
                f"Ranks 0 and {rank} find different images or labels in {config.data}. "
                "Give every node the same copy."
            )


def _make_record(config: Config, dataset: Dataset, trainer: Trainer) -> dict[str, Any]:
    """Return the content of config.json."""
    return {
        "format_version": records.FORMAT_VERSION,
        **config.model_dump(mode="json"),
        "given": sorted(config.given),
        "label": trainer.model.loss.label,
        "loss": trainer.model.loss.settings(config.dim),
        "dataset": {
            "name": dataset.name,
            "fingerprint": dataset.fingerprint,
            "train": len(dataset.train),
            "val": len(dataset.val or ()),
            "classes": len(dataset.classes),
            "window": dataset.window,
        },
        "world_size": trainer.model.context.size,
        **records.get_provenance(),
    }
