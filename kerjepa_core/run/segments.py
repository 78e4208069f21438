"""Segments: runs of consecutive steps, between which the host waits for the device.

Checkpoints, signals and curve points are handled between segments. Where a segment ends does not
affect the weights of a run whose length is in steps or epochs.
"""

from typing import NamedTuple


class Segment(NamedTuple):
    """``step_count`` steps that advance the run's progress from ``start`` to ``end``."""

    step_count: int
    start: float
    end: float

    def get_progress(self, steps: float) -> float:
        """Return the run's progress after ``steps`` steps of this segment."""
        return self.start + (self.end - self.start) * steps / self.step_count

    def truncate(self, step_count: int) -> "Segment":
        """Return the first ``step_count`` steps, or all if there are no more."""
        if step_count >= self.step_count:
            return self
        return Segment(step_count, self.start, self.get_progress(step_count))


def plan_by_steps(step: int, max_steps: int, total_steps: int) -> Segment:
    """Plan up to ``max_steps`` steps after ``step``, in a run of ``total_steps``."""
    step_count = min(max_steps, total_steps - step)
    return Segment(step_count, step / total_steps, (step + step_count) / total_steps)


def plan_by_time(elapsed: float, max_steps: int, step_seconds: float, budget: float) -> Segment:
    """Plan up to ``max_steps`` steps after ``elapsed`` seconds, in a run of ``budget`` seconds."""
    start, progress_per_step = min(elapsed / budget, 1), step_seconds / budget
    remaining_steps = int((1 - start) / progress_per_step)
    if remaining_steps > max_steps:
        return Segment(max_steps, start, start + max_steps * progress_per_step)
    return Segment(max(remaining_steps, 1), start, 1)


def count_curve_points(progress: float, curve_points: int) -> int:
    """Return how many of ``curve_points`` evenly spaced points lie at or before ``progress``."""
    return int(round(progress, 6) * curve_points + 1e-3)
