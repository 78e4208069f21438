"""One KerJEPA step: views, embeddings, alignment plus regularizer, update."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Self

import torch
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn
from torch.nn import functional as F

from kerjepa_core.engine.cuda.graphs import CUDAGraphRunner
from kerjepa_core.engine.distributed import DistributedContext
from kerjepa_core.training import activation_memory, hardware
from kerjepa_core.training.backbone_forward import BackboneForward
from kerjepa_core.training.config import Config
from kerjepa_core.training.loss import Loss
from kerjepa_core.training.model import Encoder, preserve_buffers
from kerjepa_core.training.optimizers import build_optimizers, set_learning_rates
from kerjepa_core.training.schedule import Phase
from kerjepa_core.training.views import center_views, random_views

STEP_STATISTICS = ("alignment", "regularizer", "grad_norm")

BatchTensors = Sequence[Tensor]
"""uint8 images (n, 3, side, side), aspect ratios (n,), and labels (n,) with -1 for unlabelled."""


class TrainingModel(nn.Module):
    """The encoder, the loss and the online probe. Those attribute names are checkpoint keys."""

    def __init__(
        self, config: Config, encoder: Encoder, class_count: int, context: DistributedContext
    ) -> None:
        super().__init__()
        self.config, self.context = config, context
        self.encoder, self.loss = encoder, Loss(config)
        self.backbone_forward = BackboneForward(encoder.backbone, config, context.device)
        self.probe = nn.Sequential(
            nn.LayerNorm(encoder.width, elementwise_affine=False),
            nn.Linear(encoder.width, max(class_count, 1)),
        )

    @property
    def precision(self) -> str:
        return self.backbone_forward.precision

    def train(self, mode: bool = True) -> Self:
        """Set the mode, but leave the backbone's batch norms in eval mode if they are frozen."""
        super().train(mode)
        if self.config.frozen_statistics:
            for module in self.encoder.backbone.modules():
                if getattr(module, "track_running_stats", False):
                    module.eval()
        return self

    def forward(self, batch: BatchTensors, noise: Tensor, phase: Phase) -> tuple[Tensor, ...]:
        """Compute the loss terms of one batch.

        Args:
            batch: This rank's stored images, aspect ratios and labels.
            noise: ``(views, n, NOISE_WIDTH)`` uniform samples that determine the views.
            phase: The view groups, whose view counts sum to ``len(noise)``.

        Returns:
            Alignment, the regularizer, the probe's loss, and the first view's embeddings (n, d).
        """
        images, aspects, labels = batch
        make_views = hardware.maybe_compile(random_views, self.backbone_forward.use_compile)
        group_noises = noise.split([group.view_count for group in phase])
        group_features = []
        for group, group_noise in zip(phase, group_noises, strict=True):
            views = make_views(images, aspects, group_noise, group.augmentation)
            group_features.append(self.backbone_forward(views, group.token_fraction))
        features = torch.cat(group_features).unflatten(0, (len(noise), -1))  # (views, n, width)

        # Every rank projects the global batch, so that the projector's batch norm sees all of it.
        global_features = self.context.all_gather_with_grad(features)
        with hardware.autocast(features.device, self.precision):
            z = self.encoder.projector(global_features.flatten(0, 1))
        z = z.unflatten(0, global_features.shape[:2]).float()  # (views, n, d)
        alignment, regularizer = self.loss(z, self.context)

        # The probe reads detached features, so labels never reach the encoder.
        if count := self.config.probe_images:
            features = self._encode_whole_images(images[:count], aspects[:count])[None]
            labels = labels[:count]
        logits, labels = self.probe(features.detach().float()), labels.repeat(len(features))
        losses = F.cross_entropy(logits.flatten(0, 1), labels, ignore_index=-1, reduction="none")
        return alignment, regularizer, losses.mean(), z[0].detach()

    @torch.no_grad()
    def _encode_whole_images(self, images: Tensor, aspects: Tensor) -> Tensor:
        """Return the ``(n, width)`` features that the probe is scored on: eval mode, no crop."""
        config, was_training = self.config, self.training
        views = center_views(images, aspects, config.scored_size, config.mean, config.std)
        self.eval()
        features = self.backbone_forward(views, token_fraction=1.0)
        self.train(was_training)
        return features


class Trainer:
    """A `TrainingModel` with its optimizers. Call `prepare` once per phase, then `step`."""

    def __init__(
        self, config: Config, encoder: Encoder, class_count: int, context: DistributedContext
    ) -> None:
        torch.manual_seed(config.seed)
        if context.size > 1 and context.device.type == "cuda":
            encoder.backbone = convert_sync_batchnorm(encoder.backbone)
        self.model = TrainingModel(config, encoder, class_count, context).to(context.device)
        self._wrapped_model: nn.Module = self.model
        if context.size > 1:
            self._wrapped_model = nn.parallel.DistributedDataParallel(self.model)
        self.optimizers = build_optimizers(config, encoder, self.model.probe, self.model.loss)
        self.phase: Phase = ()
        self._forward_backward: Callable[..., tuple[Tensor, Tensor]] | None = None

    def prepare(self, phase: Phase, batch: BatchTensors, noise: Tensor) -> None:
        """Choose activation checkpointing, compile and capture for ``phase``. Updates nothing."""
        self.release_memory()
        model, backbone_forward = self.model, self.model.backbone_forward
        self.phase = phase
        self._forward_backward = partial(_compute_gradients, self._wrapped_model, model, phase)
        if (recompute := model.config.recompute) is None:
            model.train()
            # Ranks that chose differently would run different numbers of SyncBatchNorm collectives.
            free_bytes = activation_memory.get_free_bytes(model.context.device)
            free_bytes = min(model.context.all_gather_object(free_bytes))
            recompute = activation_memory.needs_recomputation(
                backbone_forward, phase, len(batch[0]), free_bytes
            )
        backbone_forward.set_recompute(recompute)
        if backbone_forward.use_compile:
            # A CUDA graph holds extra memory, and cannot replay a checkpointed block's RNG state.
            capture = model.context.size == 1 and model.loss.is_built_in and not recompute
            self.run_dry_step(batch, noise, capture=capture)

    def run_dry_step(self, batch: BatchTensors, noise: Tensor, *, capture: bool = False) -> None:
        """Run forward and backward with no update; with ``capture``, record a CUDA graph."""
        assert self._forward_backward is not None
        self.model.train()
        with preserve_buffers(self.model):
            if capture:
                self._forward_backward = CUDAGraphRunner(
                    self._forward_backward, noise, *batch, empty_cache=True
                )
            else:
                self._forward_backward(noise, *batch)
        hardware.synchronize(noise.device)

    def step(
        self, batch: BatchTensors, noise: Tensor, lr_factor: float, step: int
    ) -> tuple[Tensor, Tensor]:
        """Update the weights at ``lr_factor`` times the peak learning rate, after ``step`` steps.

        Returns:
            The values of `STEP_STATISTICS`, and the first view's embeddings (n, d).
        """
        assert self._forward_backward is not None
        statistics, z = self._forward_backward(noise, *batch)
        set_learning_rates(self.optimizers, self.model.config, lr_factor, step)
        for optimizer in self.optimizers:
            optimizer.step()
        return statistics.clone(), z

    def release_memory(self) -> None:
        """Free the gradients and any captured CUDA graph."""
        self.phase, self._forward_backward = (), None
        self.model.zero_grad()


def _compute_gradients(
    wrapped_model: nn.Module, model: TrainingModel, phase: Phase, noise: Tensor, *batch: Tensor
) -> tuple[Tensor, Tensor]:
    """Run forward and backward. Return `STEP_STATISTICS` and the first view's embeddings."""
    model.zero_grad()
    alignment, regularizer, probe_loss, z = wrapped_model(batch, noise, phase)
    # A recomputed batch norm must not update its running statistics twice.
    with preserve_buffers(model) if model.backbone_forward.recompute else nullcontext():
        (alignment + regularizer + probe_loss).backward()
    grads = [p.grad for p in model.encoder.parameters() if p.grad is not None]
    return torch.stack([alignment, regularizer, nn.utils.get_total_norm(grads)]).detach(), z
