"""Two gloo ranks on loopback, started by the real torchrun, against one process."""

import os
import subprocess
import sys

import pytest
import torch

import kerjepa_core as kj
from kerjepa_core.data import load_dataset
from kerjepa_core.data.batches import ImageLoader
from kerjepa_core.run import fit
from kerjepa_core.run.sampler import EpochSampler
from kerjepa_core.storage import records
from kerjepa_core.training import activation_memory
from kerjepa_core.training.launch import init_distributed
from kerjepa_core.training.model import Encoder
from kerjepa_core.training.schedule import get_phase
from kerjepa_core.training.step import Trainer

pytestmark = pytest.mark.slow
CONFIG = kj.Config(
    preset="demo", epochs=2, views=2, optimizer="adamw", lr=1e-3, device="cpu", checkpoint_seconds=0
)
REGULARIZER_NAMES = ["ksd-imq", "lejepa", f"{__file__}:Decorrelation"]


class Decorrelation(torch.nn.Module):
    """A loss that knows nothing of ranks, and has a weight of its own."""

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, z):
        return ((self.scale * z[0]).T.cov() - torch.eye(z.shape[-1])).square().mean()


def run_one_step(name, context):
    config = CONFIG.model_copy(update={"regularizer": name})
    sampler = EpochSampler(
        config, ImageLoader(load_dataset("digits", size=16).train, context.device), context
    )
    trainer = Trainer(config, Encoder(config), 10, context)
    example = next(sampler.start_epoch(1))
    trainer.prepare(get_phase(config, 0), *example)
    statistics, _ = trainer.step(*example, 0.5, step=0)
    model = trainer.model
    grads = {name: p.grad for name, p in model.named_parameters()}
    return {
        "statistics": context.all_reduce(statistics) / context.size,
        **grads,
        **dict(model.encoder.named_buffers()),
    }


def run_on_each_rank(out):
    with init_distributed("cpu") as context:
        torch.save(
            [run_one_step(name, context) for name in REGULARIZER_NAMES],
            f"{out}/steps{context.rank}.pt",
        )
        fit.SEGMENT_SECONDS = 0  # a checkpoint after every step
        step, calls = (
            Trainer.step,
            iter(range(15, -1, -1)),
        )  # fails in the middle of the second epoch
        Trainer.step = lambda *args: (1 / next(calls), step(*args))[1]
        with pytest.raises(ZeroDivisionError):
            kj.train(CONFIG, f"{out}/run")
        Trainer.step = step
        kj.train(CONFIG, f"{out}/run")
        with pytest.raises(ValueError, match="Ranks 0 and 1 find different images"):
            kj.train(CONFIG.model_copy(update={"holdout": context.is_primary}), f"{out}/other")
        # Only rank 1 is short of memory: 85% of it is needed without recomputation.
        sizes = {False: 85, True: 10}
        activation_memory.get_free_bytes = lambda device: 100 if context.rank else 10**9
        estimate = activation_memory.estimate_activation_bytes
        activation_memory.estimate_activation_bytes = lambda *args, recompute: (
            estimate(*args, recompute=recompute) and sizes[recompute]
        )
        kj.train(CONFIG.model_copy(update={"steps": 1}), f"{out}/recomputed", progress=False)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    out = tmp_path_factory.mktemp("ranks")
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    torchrun += " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(
        [sys.executable, *torchrun.split(), __file__, out],
        env=os.environ | loopback,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return out, done.stdout


@pytest.mark.parametrize("rank", [0, 1])
def test_each_rank_matches_single_process_losses_gradients_and_buffers(two_ranks, rank):
    with init_distributed("cpu") as alone:
        expected = [run_one_step(name, alone) for name in REGULARIZER_NAMES]
    actual = torch.load(two_ranks[0] / f"steps{rank}.pt")
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-5)


def test_resumed_two_rank_run_has_one_writer_and_single_process_metrics(two_ranks, tmp_path):
    out, printed = two_ranks
    assert printed.count("Resuming after step 15, in epoch 2.") == printed.count("Saved in") == 1
    kj.train(CONFIG, tmp_path, progress=False)
    both, alone = records.read_run(out / "run"), records.read_run(tmp_path)
    assert both.config["world_size"] == 2
    for row, expected in zip(both.metrics, alone.metrics, strict=True):
        for column in ("alignment", "regularizer", "embedding_std", "effective_rank"):
            assert row[column] == pytest.approx(expected[column], rel=0.01)


def test_all_ranks_recompute_if_one_is_short_of_memory(two_ranks):
    assert records.read_run(two_ranks[0] / "recomputed").summary["recomputed"]


if __name__ == "__main__":
    run_on_each_rank(sys.argv[1])
