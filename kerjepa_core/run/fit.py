"""The optimization loop: epochs of segments, with health checks and checkpoints between them."""

import itertools
import math
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict

import torch
from torch import Tensor

from kerjepa_core.data.batches import Batch
from kerjepa_core.diagnosis.spectrum import compute_effective_rank, compute_rms_std
from kerjepa_core.run import health, scores
from kerjepa_core.run.monitor import Monitor
from kerjepa_core.run.segments import Segment, count_curve_points, plan_by_steps, plan_by_time
from kerjepa_core.run.signals import DeferredSignals
from kerjepa_core.run.state import TrainingRun
from kerjepa_core.storage import checkpoint, records, run_files
from kerjepa_core.training import hardware
from kerjepa_core.training.schedule import get_lr_factor, get_phase
from kerjepa_core.training.step import STEP_STATISTICS

SEGMENT_SECONDS = 1.0
# By default, checkpoints take at most about a thirtieth of the time, on a disk of 500 MB/s.
CHECKPOINT_SECONDS_PER_BYTE, MIN_CHECKPOINT_SECONDS = 30 / 500e6, 5
# Evaluate after an epoch if the training since the last evaluation cost this many evaluations.
TRAIN_TO_EVAL_COST_RATIO = 8


def fit(run: TrainingRun, *, show_progress: bool) -> None:
    """Train until the schedule ends or the run fails. On SIGTERM or SIGINT, checkpoint and exit."""
    config, state = run.config, run.state
    use_tensorboard = config.tensorboard and run.context.is_primary
    monitor = Monitor(
        show_progress,
        state.progress,
        run.directory / run_files.TENSORBOARD if use_tensorboard else None,
        len(state.rows),
        minutes=config.minutes,
    )
    with closing(monitor), DeferredSignals() as signals:
        loop = _OptimizationLoop(run, monitor, signals)
        has_steps = bool(config.minutes or config.total_steps(run.sampler.steps_per_epoch))
        while has_steps and state.progress < 1:
            loop.train_epoch()
            if not state.health.is_finite or health.should_stop_early(state.unhealthy):
                return
            loop.checkpoint_if_due()
        monitor.set_progress(1)


class _OptimizationLoop:
    def __init__(self, run: TrainingRun, monitor: Monitor, signals: DeferredSignals) -> None:
        self.run, self.monitor, self.signals = run, monitor, signals
        self.step_seconds = math.inf
        self.checkpoint_time = time.perf_counter()
        self.epoch_statistics: list[Tensor] = []
        """`STEP_STATISTICS` of the current epoch: one ``(steps, 3)`` tensor per segment."""

    def train_epoch(self) -> None:
        """Train the rest of the current epoch, and append its row to the metrics."""
        state, steps_per_epoch = self.run.state, self.run.sampler.steps_per_epoch
        epoch = len(state.rows) + 1
        batches = self._start_epoch(epoch)
        while True:
            segment = self._plan_segment(epoch * steps_per_epoch - state.step)
            z, lr_factor = self._train_segment(segment, batches)
            if problem := _describe_non_finite(self.epoch_statistics):
                state.health = health.report_non_finite(f"At epoch {epoch}, {problem}", self.run)
                return
            self._extend_curve()
            if state.step == epoch * steps_per_epoch or state.progress >= 1:
                return self._finish_epoch(epoch, z, lr_factor)
            self.checkpoint_if_due()

    def checkpoint_if_due(self) -> None:
        """Save a checkpoint if the interval has elapsed, or save and exit after a signal."""
        run = self.run
        tensors = checkpoint.flatten_state(run.trainer.model, run.trainer.optimizers)
        if (interval := run.config.checkpoint_seconds) is None:
            size = sum(tensor.nbytes for tensor in tensors.values())
            interval = max(CHECKPOINT_SECONDS_PER_BYTE * size, MIN_CHECKPOINT_SECONDS)
        is_due = time.perf_counter() - self.checkpoint_time >= interval
        rank_states = run.context.all_gather_object((is_due, self.signals.received or 0))
        is_due, signal_number = rank_states[0][0], max(number for _, number in rank_states)
        if is_due or signal_number:
            self._save_checkpoint(tensors)
            self.checkpoint_time = time.perf_counter()
        if signal_number:
            run.context.all_gather_object(None)  # torchrun kills rank 0 once another rank exits
            self.monitor.close_with_message(f"Saved a checkpoint after step {run.state.step:,}.")
            self.signals.deliver(signal_number)

    def _start_epoch(self, epoch: int) -> Iterator[tuple[Batch, Tensor]]:
        """Prepare the trainer for the epoch's views, and return the remaining batches."""
        run, state = self.run, self.run.state
        steps_taken = state.step - (epoch - 1) * run.sampler.steps_per_epoch
        if not steps_taken:
            state.epoch_start_progress = state.progress
        if (phase := get_phase(run.config, state.epoch_start_progress)) != run.trainer.phase:
            with state.measure_seconds("compile"):
                example = next(run.sampler.start_epoch(0))
                run.trainer.prepare(phase, *example)
                if run.config.minutes:
                    self.step_seconds = min(self._time_dry_step(*example) for _ in range(2))
        batches = run.sampler.start_epoch(epoch, steps_taken)
        if steps_taken:
            self.epoch_statistics = [run.resumed_tensors["epoch/statistics"]]
            rng_states = checkpoint.select_by_prefix(
                f"rng/{run.context.rank}/", run.resumed_tensors
            )
            hardware.set_rng_states(rng_states, run.context.device)
        return batches

    def _time_dry_step(self, batch: Batch, noise: Tensor) -> float:
        started = time.perf_counter()
        self.run.trainer.run_dry_step(batch, noise)
        return time.perf_counter() - started

    def _plan_segment(self, max_steps: int) -> Segment:
        """Plan about `SEGMENT_SECONDS` of steps, ending no later than the next curve point."""
        config, state = self.run.config, self.run.state
        max_steps = min(max_steps, max(int(SEGMENT_SECONDS / self.step_seconds), 1))
        if config.minutes:
            budget = 60 * config.minutes
            segment = plan_by_time(state.train_seconds, max_steps, self.step_seconds, budget)
        else:
            total_steps = config.total_steps(self.run.sampler.steps_per_epoch)
            segment = plan_by_steps(state.step, max_steps, total_steps)
        for steps in range(1, segment.step_count):
            if self._is_curve_point_due(segment.get_progress(steps)):
                segment = segment.truncate(steps)
                break
        return self.run.context.broadcast_object(segment)

    def _train_segment(
        self, segment: Segment, batches: Iterator[tuple[Batch, Tensor]]
    ) -> tuple[Tensor, float]:
        """Take the segment's steps. Return the last step's embeddings and learning-rate factor."""
        run, state, started = self.run, self.run.state, time.perf_counter()
        run.trainer.model.train()
        step_statistics = []
        for index, (batch, noise) in enumerate(itertools.islice(batches, segment.step_count)):
            progress = segment.get_progress(index + 0.5)
            lr_factor = get_lr_factor(progress, run.config, run.sampler.steps_per_epoch)
            statistics, z = run.trainer.step(batch, noise, lr_factor, state.step + index)
            step_statistics.append(statistics)
            if self.signals.received and run.context.size == 1:  # ranks must stop at the same step
                segment = segment.truncate(index + 1)
                break
        means = run.context.all_reduce(torch.stack(step_statistics)) / run.context.size
        self.epoch_statistics.append(means.cpu())  # the segment's only wait for the device

        seconds = time.perf_counter() - started
        self.step_seconds = seconds / segment.step_count
        state.epoch_seconds += seconds
        state.step, state.progress = state.step + segment.step_count, segment.end
        self.monitor.set_progress(state.progress)
        return z, lr_factor

    def _is_curve_point_due(self, progress: float) -> bool:
        run, points = self.run, self.run.config.curve_points
        if not (points and run.val is not None and run.context.is_primary):
            return False
        previous = run.state.curve[-1]["progress"] if run.state.curve else 0
        return count_curve_points(progress, points) > count_curve_points(previous, points)

    def _extend_curve(self) -> None:
        state = self.run.state
        if self._is_curve_point_due(state.progress):
            with state.measure_seconds("eval"):
                top1 = round(scores.evaluate_online_probe(self.run), 3)
            progress = round(state.progress, 6)
            state.curve.append({"step": state.step, "progress": progress, "top1_online": top1})

    def _finish_epoch(self, epoch: int, z: Tensor, lr_factor: float) -> None:
        """Append the epoch's row; if an evaluation is due, check health and score the probe."""
        run, state = self.run, self.run.state
        means = torch.cat(self.epoch_statistics).mean(0).tolist()
        values: dict[str, float | None] = dict(zip(STEP_STATISTICS, means, strict=True))
        values |= {"lr": run.config.lr * lr_factor, "seconds": state.epoch_seconds}
        values |= {"top1_online": None, "backbone_rank": None}
        is_evaluated = epoch == 1 or state.progress >= 1 or self._is_evaluation_due()
        with state.measure_seconds("eval"):
            values["embedding_std"] = float(compute_rms_std(z))
            values["effective_rank"] = float(compute_effective_rank(z))
            if is_evaluated:
                values["backbone_rank"] = self._update_health(z)
                if run.val is not None and run.context.is_primary:
                    values["top1_online"] = scores.evaluate_online_probe(run)
        rounded = {name: None if v is None else float(f"{v:.5g}") for name, v in values.items()}
        state.rows.append({"epoch": epoch} | rounded)
        state.epoch_seconds, self.epoch_statistics = 0, []
        if run.context.is_primary:
            self.monitor.log_epoch(state.rows[-1])
            if is_evaluated:
                records.write_metrics(run.directory, state.rows)

    def _is_evaluation_due(self) -> bool:
        """Return whether `TRAIN_TO_EVAL_COST_RATIO` is reached, in pixels for repeatability."""
        run, config = self.run, self.run.config
        image_count = health.count_health_images(run.sampler.images)
        if run.val is not None:
            image_count += min(len(run.val), config.curve_images)
        pixels_per_image = sum(g.view_count * g.augmentation.size**2 for g in run.trainer.phase)
        images_trained = (run.state.step - run.state.evaluated_step) * run.sampler.batch_size
        train_cost = 3 * images_trained * pixels_per_image  # backward costs two forward passes
        return train_cost >= TRAIN_TO_EVAL_COST_RATIO * image_count * config.scored_size**2

    def _update_health(self, z: Tensor) -> float | None:
        """Update the run's health. Return the effective rank of the backbone's features."""
        run, state = self.run, self.run.state
        statistics = health.compute_feature_statistics(run.trainer.model, run.sampler.images)
        state.health = run.context.broadcast_object(health.detect_failure(statistics, z, run))
        state.unhealthy = [] if state.health.state == "ok" else [*state.unhealthy, state.progress]
        state.evaluated_step = state.step
        return statistics.rank if math.isfinite(statistics.rank) else None

    def _save_checkpoint(self, tensors: dict[str, Tensor]) -> None:
        run = self.run
        if self.epoch_statistics:  # within an epoch; the next one seeds its own RNG
            tensors["epoch/statistics"] = torch.cat(self.epoch_statistics)
            local_states = hardware.get_rng_states(run.context.device)
            for rank, states in enumerate(run.context.all_gather_object(local_states)):
                tensors |= {f"rng/{rank}/{name}": value for name, value in states.items()}
        if run.context.is_primary:
            records.write_metrics(run.directory, run.state.rows)  # marks the run as unfinished
            content = checkpoint.Checkpoint(tensors, asdict(run.state))
            checkpoint.save_checkpoint(run.directory / records.CHECKPOINT, content)


def _describe_non_finite(epoch_statistics: list[Tensor]) -> str | None:
    """Name the first value in the latest segment that is NaN or infinite, if there is one."""
    *earlier, latest = epoch_statistics
    if latest.isfinite().all():
        return None
    index, column = (~latest.isfinite()).nonzero()[0].tolist()
    cause = (
        "the embeddings overflowed, so the alignment is",
        "the embeddings are finite, but the regularizer is",
        "both loss terms are finite, but the gradient is",
    )[column]
    return f"step {sum(map(len, earlier)) + index + 1}, {cause} {latest[index, column]:g}"
