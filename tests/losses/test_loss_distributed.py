"""Two gloo processes on loopback match one process on the global batch."""

import copy
import datetime
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
from loss_cases import (
    ALL_DISCREPANCIES,
    OTHER_DISCREPANCIES,
    assert_all_close,
    sample_normal,
    value_and_grad,
)

import kerjepa_core as kj

NAMES = ["mmd-gaussian-student", "mmd-finite-imq-mixture", "ksd-finite-gaussian-student"]


def run_step(model, loss, x, seed):
    torch.manual_seed(seed)
    model.zero_grad()
    z = model(x)
    value = kj.alignment(z) + loss(z)
    value.backward()
    return [value.detach(), *(p.grad.clone() for p in model.parameters())]


def run_worker(rank, store):
    # The losses are built, and even called, before the process group exists.
    losses = [kj.regularizer(name) for name in kj.REGULARIZERS]
    losses += [ALL_DISCREPANCIES[name](estimator="u") for name in [*NAMES, *OTHER_DISCREPANCIES]]
    losses += [kj.regularizer(name, block_size=4) for name in ("ksd-imq", "mmd-analytic")]
    losses += [kj.KSD(kernel=kj.IMQKernel("median"), block_size=3, estimator="u")]
    torch.manual_seed(0)
    model, x = torch.nn.Linear(5, 3).double(), sample_normal(2, 9, 5, dtype=torch.float64)
    expected = [run_step(model, loss, x, seed=0) for loss in losses]
    local_value = kj.regularizer("ksd-imq")(x) + kj.alignment(x)

    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    for split in 4, 1, 9:  # the last leaves rank 1 with no samples
        shard = x[:, :split] if rank == 0 else x[:, split:]
        for loss, expected_result in zip(losses, expected, strict=True):
            assert_all_close(run_step(parallel, loss, shard, seed=rank), expected_result, rtol=1e-9)

    torch.testing.assert_close(kj.KSD()(x.tensor_split([4], dim=1)[rank]), kj.KSD(local=True)(x))
    if rank == 1:  # would hang if it waited for rank 0
        assert kj.regularizer("ksd-imq", local=True)(x) + kj.alignment(x, local=True) == local_value
    with pytest.raises(ValueError, match="only in their number of samples"):
        kj.MMD()(sample_normal(4, 3 + rank))

    mask = sample_normal(2, 9, seed=3) > -0.5
    local_slice = slice(0, 4) if rank == 0 else slice(4, 9)
    for loss in kj.alignment, kj.regularizer("ksd-finite"), kj.KSD(), kj.MMD(block_size=3):
        local_loss = partial(loss, local=True) if loss is kj.alignment else copy.deepcopy(loss)
        local_loss.local = True
        value, grad = value_and_grad(partial(local_loss, mask=mask), 5 * x)
        actual = value_and_grad(
            partial(loss, mask=mask[:, local_slice]), 5 * x[:, local_slice], seed=rank
        )
        assert_all_close(actual, (value, 2 * grad[:, local_slice]), rtol=1e-9)

    # The second derivative, gamma's gradient and a second sample also use all ranks' samples.
    shard = x[:, local_slice]
    expected = torch.autograd.functional.vhp(kj.KSD(local=True), x, x.cos())[1][:, local_slice]
    actual = torch.autograd.functional.vhp(kj.KSD(), shard, shard.cos())[1]
    torch.testing.assert_close(actual, 2 * expected)
    gamma = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    sharded, whole = (kj.TwoSampleMMD(kernel=kj.IMQKernel(gamma), local=b) for b in (False, True))
    values = sharded(shard, shard[:, : 3 * rank].cos()), whole(x, x[:, 4:7].cos())
    torch.testing.assert_close(*[(value, *torch.autograd.grad(value, gamma)) for value in values])

    # Each rank is a separate group, like the stages of a pipeline.
    groups = [dist.new_group([0]), dist.new_group([1])]
    if rank == 1:
        assert (
            kj.regularizer("ksd-imq", group=groups[1])(x) + kj.alignment(x, group=groups[1])
            == local_value
        )
        with pytest.raises(ValueError, match="not in `group`"):
            kj.MMD(group=groups[0])(x)
    both = kj.regularizer("lejepa", group=dist.new_group([0, 1]))
    expected = value_and_grad(kj.regularizer("lejepa", local=True), x)[:1]
    assert_all_close(value_and_grad(both, x[:, local_slice], seed=rank)[:1], expected, rtol=1e-9)
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_match_single_process_values_and_gradients(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = [[sys.executable, __file__, rank, tmp_path / "store"] for rank in "01"]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    assert [process.wait() for process in processes] == [0, 0]


if __name__ == "__main__":
    run_worker(int(sys.argv[1]), sys.argv[2])
