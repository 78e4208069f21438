import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from kerjepa_core.training.muon import Muon, orthogonalize

SHAPES = [(12, 20), (20, 12), (12, 20), (16, 16), (1, 9), (20, 12)]


def make_weights(shapes=SHAPES):
    generator = torch.manual_seed(0)
    return [nn.Parameter(torch.randn(shape, generator=generator)) for shape in shapes]


def make_torch_muon(params, **settings):
    return torch.optim.Muon(params, adjust_lr_fn="match_rms_adamw", **settings)


def compute_updates(optimizer, steps=range(3)):
    """How far each weight moves under seeded gradients, each of another scale."""
    params = optimizer.param_groups[0]["params"]
    before = [p.detach().clone() for p in params]
    for step in steps:
        generator = torch.manual_seed(100 + step)
        for index, p in enumerate(params):
            grad = 0.1**index * torch.randn(p.numel(), generator=generator)
            p.grad = torch.empty_like(p).copy_(grad.view(p.shape))
        optimizer.step()
    return [(p.detach() - start).flatten() for p, start in zip(params, before, strict=True)]


def assert_same_updates(actual, expected, tolerance):
    for update, reference in zip(actual, expected, strict=True):
        assert (update - reference).norm() <= tolerance * reference.norm()


@pytest.mark.parametrize(
    "settings", [{}, {"lr": 0.03, "weight_decay": 0.7, "momentum": 0.6, "ns_steps": 2}]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_update_matches_torch_muon(settings, dtype):
    actual, reference = (
        Muon(make_weights(), dtype=dtype, **settings),
        make_torch_muon(make_weights(), **settings),
    )
    # torch's iteration rounds to bf16's 8 bits, and then magnifies the error.
    assert_same_updates(compute_updates(actual), compute_updates(reference), tolerance=0.05)
    torch.testing.assert_close(actual.state_dict()["state"], reference.state_dict()["state"])


def test_it_resumes_from_torchs_state():
    reference = make_torch_muon(make_weights(), lr=0.02, momentum=0.8)
    compute_updates(reference)
    actual = Muon(copy.deepcopy(reference.param_groups[0]["params"]))
    actual.load_state_dict(copy.deepcopy(reference.state_dict()))
    assert_same_updates(
        compute_updates(actual, [3]), compute_updates(reference, [3]), tolerance=0.05
    )


@pytest.mark.parametrize("shape", [(3, 7, 30), (3, 30, 7)])
def test_the_iteration_is_a_polynomial_of_the_singular_values(shape):
    x = torch.randn(shape, dtype=torch.float64, generator=torch.manual_seed(0))
    u, s, v = torch.linalg.svd(x, full_matrices=False)
    s = s / s.norm(dim=1, keepdim=True)
    for _ in range(4):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    torch.testing.assert_close(orthogonalize(x, 4), u @ s.diag_embed() @ v)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolution_update_matches_its_flattened_matrix(layout):
    kernels = [p.detach() for p in make_weights([(8, 5, 3, 2), (8, 5, 3, 2), (40, 3, 1, 1)])]
    flat = [nn.Parameter(k.flatten(1).clone()) for k in kernels]
    shaped = [nn.Parameter(k.clone(memory_format=layout)) for k in kernels]
    actual, expected = (compute_updates(Muon(p, 0.05, dtype=torch.float32)) for p in (shaped, flat))
    assert_same_updates(actual, expected, tolerance=1e-4)


def test_tensor_lr_is_read_at_each_step():
    rate = torch.tensor(1.0)
    optimizer = Muon(make_weights(), rate)
    rate.fill_(0.05)
    assert_same_updates(
        compute_updates(optimizer), compute_updates(Muon(make_weights(), 0.05)), tolerance=1e-5
    )


def record_operations(layers):
    """The operations of one step, on a device that holds no values for the host to read."""
    names = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            names.extend([] if function.is_view else [str(function)])
            return function(*args, **(kwargs or {}))

    params = [nn.Parameter(torch.empty(8, 24, device="meta")) for _ in range(layers)]
    for p in params:
        p.grad = torch.empty_like(p)
    optimizer = Muon(params, torch.empty((), device="meta"))
    optimizer.step()
    with Recorder():
        optimizer.step()
    return names


def test_more_layers_of_one_shape_need_no_more_operations():
    assert record_operations(12) == record_operations(2)
    assert 15 < len(record_operations(12)) < 40


def test_a_zero_gradient_only_decays_and_a_missing_one_changes_nothing():
    zero_grad_weight, no_grad_weight = params = make_weights([(4, 6), (4, 6)])
    expected = [0.95 * zero_grad_weight.detach(), no_grad_weight.detach().clone()]
    zero_grad_weight.grad = torch.zeros_like(zero_grad_weight)
    Muon(params, 0.1, weight_decay=0.5).step()
    torch.testing.assert_close(params, expected)


def test_one_dimensional_parameter_is_rejected():
    with pytest.raises(ValueError, match=r"shape \(5,\). Give biases"):
        Muon(nn.Linear(3, 5).parameters())
