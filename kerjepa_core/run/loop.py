"""A training run from start to end, behind ``kerjepa train``, the training notebook and sweeps."""

import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from kerjepa_core.memory import translate_memory_error
from kerjepa_core.paths import expand_user_path
from kerjepa_core.run import health, messages
from kerjepa_core.run.embeddings import measure_embeddings
from kerjepa_core.run.fit import fit
from kerjepa_core.run.outputs import save_records, save_weights
from kerjepa_core.run.scores import evaluate_probes
from kerjepa_core.run.setup import set_up_run
from kerjepa_core.storage import run_files
from kerjepa_core.training import hardware
from kerjepa_core.training.config import Config
from kerjepa_core.training.launch import init_distributed


def train(
    config: Config, out: str | os.PathLike[str], *, overwrite: bool = False, progress: bool = True
) -> dict[str, Any]:
    """Train an encoder, or resume the unfinished run in ``out``.

    Args:
        config: The run's settings.
        out: The run directory.
        overwrite: Replace a run in ``out``, once the new one has finished. An unhealthy run
            does not replace a healthy one, and stays in ``out/replacement``.
        progress: Print the plan, a progress bar and the scores.

    Returns:
        The content of ``summary.json``. If its ``health`` is not "ok", a RuntimeWarning gives the
        cause. Under ``torchrun``, rank 0 writes and evaluates, and the other ranks return ``{}``.

    Example:
        >>> summary = kj.train(kj.Config(preset="demo"), "out/demo", progress=False)
        >>> summary["top1_linear"] > summary["start_linear"]
        True
    """
    out = expand_user_path(out)
    with ExitStack() as exit_stack:
        exit_stack.enter_context(translate_memory_error(messages.format_memory_advice(config)))
        exit_stack.enter_context(hardware.retain_freed_memory())

        with init_distributed(config.device) as context:
            verbose = progress and context.is_primary
            log: Callable[[str], None] = partial(print, flush=True) if verbose else lambda _: None
            run = set_up_run(config, out, overwrite, context, exit_stack, log)
            try:
                fit(run, show_progress=verbose)
            finally:
                run.trainer.release_memory()
        if not context.is_primary:
            return {}

        results: dict[str, Any] = {}
        if run.state.health.is_finite:
            save_weights(run)  # first, so that a failure in the evaluation cannot lose them
            with run.state.measure_seconds("eval"):
                results = evaluate_probes(run) | measure_embeddings(run)
            run.state.health = health.detect_degradation(run, results)

        summary = save_records(run, results)
        run_files.promote_replacement(out)

    log(messages.format_outcome(run, summary, out))
    if summary["health"] != "ok":
        warnings.warn(health.format_health_message(summary), health.UnhealthyRun, stacklevel=2)
    return summary
