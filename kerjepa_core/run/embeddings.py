"""The distance between a finished run's embeddings and its prior."""

import copy
import itertools
import math

import torch
from torch import Tensor

from kerjepa_core.diagnosis.spectrum import compute_effective_rank, compute_rms_std
from kerjepa_core.losses.priors import GaussianPrior, Prior
from kerjepa_core.losses.sliced import SlicedMMD
from kerjepa_core.run.state import TrainingRun
from kerjepa_core.training.hardware import autocast
from kerjepa_core.training.schedule import get_phase
from kerjepa_core.training.views import random_views

MIN_IMAGES, MAX_IMAGES = 10, 512
EMBEDDING_MEASURES = ("prior_distance", "shape_distance", "final_std", "final_rank")


def measure_embeddings(run: TrainingRun) -> dict[str, float]:
    """Return the `EMBEDDING_MEASURES` that apply. A loss without a prior has no prior_distance.

    Both distances are the unbiased squared MMD over all slices, so that runs with different losses
    can be compared. ``shape_distance`` is from N(0, I), after centring and rescaling by one number.
    """
    z = _embed_training_views(run).cpu().double()
    if len(z) < MIN_IMAGES or not z.isfinite().all():
        return {}
    std = float(compute_rms_std(z))
    measures = {
        "shape_distance": _compute_sliced_mmd((z - z.mean(0)) / (std or 1), GaussianPrior()),
        "final_std": std,
        "final_rank": float(compute_effective_rank(z)),
    }
    prior = getattr(getattr(run.trainer.model.loss.term, "discrepancy", None), "prior", None)
    if isinstance(prior, Prior):
        measures["prior_distance"] = _compute_sliced_mmd(z, prior)
    return {name: float(f"{value:.4g}") for name, value in measures.items()}


def _compute_sliced_mmd(z: Tensor, prior: Prior) -> float:
    return float(SlicedMMD(prior=prior, estimator="u", local=True)(z))


@torch.no_grad()
def _embed_training_views(run: TrainingRun) -> Tensor:
    """Embed one random view each of up to `MAX_IMAGES` images, with batch statistics."""
    augmentation, precision = get_phase(run.config, 1)[0].augmentation, run.trainer.model.precision
    encoder = copy.deepcopy(run.trainer.model.encoder).eval()
    encoder.projector.train()
    batch_count = math.ceil(MAX_IMAGES / run.sampler.batch_size)
    batch_features = []
    for batch, noise in itertools.islice(run.sampler.start_epoch(0), batch_count):
        views = random_views(batch.images, batch.aspects, noise[:1], augmentation)[:MAX_IMAGES]
        with autocast(views.device, precision):
            batch_features.append(encoder.backbone(views))
    features = torch.cat(batch_features)[:MAX_IMAGES]
    if len(features) < MIN_IMAGES:
        return features[:0]
    with autocast(features.device, precision):
        return encoder.projector(features).float()
