"""The learning rate and the views as functions of a run's progress, from 0 to 1."""

import math
from typing import NamedTuple

from kerjepa_core.training.config import Config
from kerjepa_core.training.views import Augmentation

LOCAL_CROP_SCALE = (0.05, 0.3)


class ViewGroup(NamedTuple):
    """Views that share a size and an augmentation, and so one forward pass."""

    view_count: int
    augmentation: Augmentation
    token_fraction: float


Phase = tuple[ViewGroup, ...]
"""The view groups of one step: the global views, then any local ones."""


def get_phase(config: Config, progress: float) -> Phase:
    """Return the view groups of an epoch that starts at ``progress``."""
    is_early = round(progress + config.closing, 9) < 1
    augmentation = Augmentation(
        size=config.early_size if is_early and config.early_size else config.image_size,
        scale=(config.crop_scale, config.crop_limit),
        flip=config.flip,
        jitter=config.jitter,
        grey=config.grey,
        blur=config.blur,
        solarize=config.solarize,
        turn=config.turn,
        jitter_strength=config.jitter_strength,
        cheap=config.cheap_views,
        mean=config.mean,
        std=config.std,
    )
    groups = [ViewGroup(config.views, augmentation, config.token_share if is_early else 1.0)]
    if config.local_views:
        local = augmentation._replace(size=config.local_size, scale=LOCAL_CROP_SCALE)
        groups.append(ViewGroup(config.local_views, local, 1.0))
    return tuple(groups)


def get_lr_factor(progress: float, config: Config, steps_per_epoch: int) -> float:
    """Return the learning rate over its peak: a linear warm-up to 1, then a decay to 0."""
    warmup = config.warmup
    if warmup is None:  # one epoch, but at most half of the run
        warmup = 1 / max(config.total_steps(steps_per_epoch) / steps_per_epoch, 2)
    if progress < warmup:
        return progress / warmup
    decayed = (progress - warmup) / (1 - warmup)
    return 1 - decayed if config.schedule == "linear" else (1 + math.cos(math.pi * decayed)) / 2


def get_backbone_lr_factor(step: int, config: Config) -> float:
    """Return 0 for ``head_start`` steps, while the projector is still random, then ramp up to 1."""
    frozen_steps = config.head_start
    return min(max(step + 1 - frozen_steps, 0) / (3 * frozen_steps), 1) if frozen_steps else 1
