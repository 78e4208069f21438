"""The batches and view noise of an epoch, as a function of the seed and the epoch's number."""

import os
import zlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from kerjepa_core.data.batches import Batch, ImageLoader
from kerjepa_core.engine.distributed import DistributedContext
from kerjepa_core.training.config import Config
from kerjepa_core.training.views import NOISE_WIDTH


class EpochSampler:
    """Yields this rank's shard of each batch, with the uniform noise that determines its views."""

    def __init__(self, config: Config, images: ImageLoader, context: DistributedContext) -> None:
        if config.batch_size % context.size:
            raise ValueError(
                f"batch_size {config.batch_size} does not divide among {context.size} processes."
            )
        self.config, self.images, self.context = config, images, context
        self.batch_size = min(config.batch_size, len(images) // context.size * context.size)
        if self.batch_size < 2:
            raise ValueError(
                f"Training needs at least {max(2, context.size)} images, found {len(images)}."
            )
        self.steps_per_epoch = len(images) // self.batch_size

    def start_epoch(self, epoch: int, skipped_steps: int = 0) -> Iterator[tuple[Batch, Tensor]]:
        """Seed torch's global RNG for ``epoch``, and return its batches after ``skipped_steps``.

        The global RNG serves stochastic depth, token dropping and slices.
        """
        config, context = self.config, self.context
        # A run that continues another one must get different views.
        init_hash = [zlib.crc32(os.fsencode(config.init))] if config.init else []
        seed_sequence = np.random.SeedSequence([config.seed, epoch, *init_hash])
        order_seed, noise_seed, *rank_seeds = seed_sequence.generate_state(
            2 + context.size
        ).tolist()
        torch.manual_seed(rank_seeds[context.rank])

        generator = torch.Generator().manual_seed(order_seed)
        order = torch.randperm(len(self.images), generator=generator)
        order = order[: self.steps_per_epoch * self.batch_size].view(self.steps_per_epoch, -1)
        indices = context.get_local_shard(order, dim=1)[skipped_steps:]
        noise_generator = torch.Generator(context.device).manual_seed(noise_seed)

        def sample_noise() -> Tensor:
            shape = config.views + config.local_views, self.batch_size, NOISE_WIDTH
            noise = torch.rand(shape, generator=noise_generator, device=context.device)
            return context.get_local_shard(noise, dim=1)

        for _ in range(skipped_steps):
            sample_noise()
        batches = self.images.batches(indices.flatten(), indices.shape[1])
        return ((batch, sample_noise()) for batch in batches)
