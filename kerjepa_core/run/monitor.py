"""The progress bar and TensorBoard."""

from pathlib import Path
from typing import Any

from tqdm import tqdm

BAR_FORMAT = "{percentage:3.0f}%|{bar}| {elapsed}, {remaining} left{postfix}"


class Monitor:
    """Shows a run's progress from 0 to 1, and logs its epochs to ``tensorboard_directory``."""

    def __init__(
        self,
        visible: bool,
        progress: float,
        tensorboard_directory: Path | None,
        finished_epochs: int,
        *,
        minutes: float | None,
    ) -> None:
        self.minutes = minutes
        self.bar = tqdm(
            total=1,
            initial=progress,
            bar_format=self._get_bar_format(progress),
            mininterval=0.5,
            disable=not visible,
        )
        self.writer = None
        if tensorboard_directory is not None:
            from torch.utils.tensorboard import SummaryWriter

            # purge_step hides the events of epochs that a resumed run repeats.
            self.writer = SummaryWriter(tensorboard_directory, purge_step=finished_epochs + 1)

    def set_progress(self, progress: float) -> None:
        self.bar.bar_format = self._get_bar_format(progress)
        self.bar.update(progress - self.bar.n)

    def log_epoch(self, metrics: dict[str, Any]) -> None:
        """Show and log one row of metrics.csv."""
        if metrics["backbone_rank"] is not None:  # the epoch was evaluated
            loss = metrics["alignment"] + metrics["regularizer"]
            text = f"epoch {metrics['epoch']}, loss {loss:.3f}"
            if metrics["top1_online"] is not None:
                text += f", online {metrics['top1_online']:.1f}%"
            self.bar.set_postfix_str(text, refresh=False)
        if self.writer is not None:
            for name, value in metrics.items():
                if name != "epoch" and value is not None:
                    self.writer.add_scalar(name, value, metrics["epoch"])

    def close_with_message(self, message: str) -> None:
        is_visible = not self.bar.disable
        self.close()
        if is_visible:
            print(message, flush=True)

    def close(self) -> None:
        self.bar.close()
        if self.writer is not None:
            self.writer.close()

    def _get_bar_format(self, progress: float) -> str:
        """Show the remaining budget of a timed run in place of tqdm's estimate."""
        if not self.minutes:
            return BAR_FORMAT
        remaining = tqdm.format_interval(60 * self.minutes * (1 - progress))
        return BAR_FORMAT.replace("{remaining}", remaining)


def is_below_start(summary: dict[str, Any]) -> bool:
    """Return whether the linear probe scores the final weights lower than the initial ones."""
    return summary["start_linear"] is not None and summary["top1_linear"] < summary["start_linear"]
