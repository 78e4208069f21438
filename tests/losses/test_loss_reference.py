"""Values computed from the definitions in float64, and values recorded from other libraries."""

import json
import math
from pathlib import Path

import pytest
import torch

import kerjepa_core as kj

REFERENCE = json.loads((Path(__file__).parents[1] / "reference_values.json").read_text())
DISCREPANCY_CLASSES = {
    "mmd": kj.MMD,
    "ksd": kj.KSD,
    "sliced_mmd_analytic": kj.SlicedMMD,
    "sliced_ksd_analytic": kj.SlicedKSD,
    "sphere_mmd": kj.SphereMMD,
    "sphere_ksd": kj.SphereKSD,
}


def build_components(args):
    if "kappa" in args:
        return dict(args)
    kernels = {
        "gaussian": kj.GaussianKernel(args["gamma"]),
        "imq": kj.IMQKernel(args["gamma"], args["beta"]),
    }
    priors = {
        "gaussian": kj.GaussianPrior(args["sigma"]),
        "laplace": kj.LaplacePrior(args["sigma"]),
        "laplace_mixture": kj.LaplaceMixturePrior(args["sigma"]),
        "student_t": kj.StudentTPrior(args["sigma"], args["nu"]),
    }
    return {"kernel": kernels[args["kernel"]], "prior": priors[args["prior"]]}


def select_cases(predicate):
    return [
        pytest.param(
            case, id="-".join(map(str, [case["function"], case["input"], *case["args"].values()]))
        )
        for case in REFERENCE["discrepancies"]
        if predicate(case["function"], case["args"].get("prior"))
    ]


def load_embeddings(case):
    return torch.tensor(REFERENCE["inputs"][case["input"]], dtype=torch.float64)


def lacks_closed_form(function, prior):
    return function == "sliced_ksd_analytic" and prior != "gaussian"


@pytest.mark.parametrize(
    "case",
    select_cases(lambda f, prior: f in DISCREPANCY_CLASSES and not lacks_closed_form(f, prior)),
)
def test_closed_forms(case):
    for estimator in "uv":
        loss = DISCREPANCY_CLASSES[case["function"]](
            **build_components(case["args"]), estimator=estimator
        )
        assert loss(load_embeddings(case)).item() == pytest.approx(
            case[estimator], rel=1e-8, abs=1e-10
        )


DIRECTIONS = torch.tensor(REFERENCE["directions"], dtype=torch.float64)


def compute_per_direction(directions, z, function, args, estimator):
    """Return the exact 1-d discrepancy per direction. At d = 1 the Laplace priors agree."""
    projected_args = args | {"prior": args["prior"].removesuffix("_mixture")}
    discrepancy_class = kj.KSD if "ksd" in function else kj.MMD
    return discrepancy_class(**build_components(projected_args), estimator=estimator).values(
        (directions @ z.T)[..., None]
    )


@pytest.mark.parametrize("case", select_cases(lambda function, _: "finite" in function))
def test_finite_slices(case):
    z, args = load_embeddings(case), case["args"]
    discrepancy_class = kj.SlicedKSD if "ksd" in case["function"] else kj.SlicedMMD
    for estimator in "uv":
        exact = (
            compute_per_direction(DIRECTIONS, z, case["function"], args, estimator).mean().item()
        )
        assert exact == pytest.approx(case[estimator], rel=1e-8, abs=1e-10)
        if args["kernel"] == "gaussian":
            # The Student-t's psi has a kink at 0, which Gauss-Hermite resolves slowly.
            kinked = args["prior"] == "student_t" and discrepancy_class is kj.SlicedMMD
            options, tolerance = {"knots": 300, "directions": DIRECTIONS}, 1e-5 if kinked else 1e-9
        else:
            options = {"frequencies": 64, "directions": DIRECTIONS.repeat(100, 1)}
            tolerance = 0.04 * case["v"]  # four standard errors of 19,200 samples
        torch.manual_seed(0)
        actual = discrepancy_class(**build_components(args), **options, estimator=estimator)(
            z
        ).item()
        assert actual == pytest.approx(case[estimator], abs=tolerance)


@pytest.mark.parametrize("case", select_cases(lacks_closed_form))
def test_finite_slices_converge_to_reference_without_closed_form(case):
    z = load_embeddings(case)
    directions = torch.randn(20_000, z.shape[1], generator=torch.Generator().manual_seed(0))
    directions = torch.nn.functional.normalize(directions.double(), dim=1)
    values = compute_per_direction(directions, z, case["function"], case["args"], "v")
    assert abs(values.mean() - case["v"]) < 4 * values.std() / len(values) ** 0.5


def make_fixed_values(*shape):
    """Return irregular values that do not depend on a random generator."""
    index = torch.arange(math.prod(shape), dtype=torch.float64)
    return (index * index * 0.37).sin().view(shape)


Z, THETA = 1.6 * make_fixed_values(3, 40, 6) + 0.3, make_fixed_values(6, 9).T + 0.1


@pytest.mark.parametrize(
    "prior, gamma, beta, root",
    [
        (kj.GaussianPrior(1.3), 1.0, 0.5, 0.5626819219578625),
        (kj.GaussianPrior(1.3), 0.4, 0.8, 0.5021232664195789),
        (kj.StudentTPrior(1.2, 4.5), 1.0, 0.5, 0.5840457577728463),
        (kj.StudentTPrior(1.2, 4.5), 0.4, 0.8, 0.5272918166478997),
        (kj.CustomPrior(score=lambda x: 1 - x**3), 1.0, 0.5, 1.4695896479030304),
        (kj.CustomPrior(score=lambda x: 1 - x**3), 0.4, 0.8, 1.4787192075253524),
    ],
)
def test_values_recorded_from_stein_thinning(prior, gamma, beta, root):
    """stein-thinning 0.2.0: the last entry of stein.ksd, with vfk0_imq and gamma I."""
    actual = kj.KSD(kernel=kj.IMQKernel(gamma, beta), prior=prior)(Z[0])
    assert actual.sqrt().item() == pytest.approx(root, rel=1e-12)


@pytest.mark.parametrize(
    "value, gradient, tolerance",
    [
        (3.3327727589377925, [0.0574167086149279, -0.0048273193464475, 0.0452596302344995], 1e-6),
        (3.3220040993772275, [0.0570196596423098, -0.0050394382338739, 0.0452609803337862], 1e-2),
    ],
    ids=["401 knots to 8", "its default 17 knots to 3"],
)
def test_values_recorded_from_lightly(value, gradient, tolerance):
    """lightly 1.6.0: SIGReg with THETA for its random vectors."""
    z = Z.clone().requires_grad_()
    sigreg = 40 * math.sqrt(2 * math.pi) * kj.SlicedMMD(directions=THETA, knots=64)(z)
    assert sigreg.item() == pytest.approx(value, rel=tolerance)
    actual = torch.autograd.grad(sigreg, z)[0][0, 0, :3].tolist()
    assert actual == pytest.approx(gradient, abs=tolerance * max(gradient))


@pytest.mark.parametrize("source", ["lejepa", "lightly"])
def test_converted_lambda_reproduces_lightly_loss(source):
    recorded = 0.8806677711792317  # 0.02 SIGReg + 0.98 invariance, both from lightly 1.6.0
    weight = kj.weight_from_lambda(0.02, batch_size=40, source=source)
    actual = kj.alignment(Z) + kj.Regularizer(kj.SlicedMMD(directions=THETA, knots=64), weight)(Z)
    assert 0.98 * actual.item() == pytest.approx(recorded, rel=1e-6)


def test_a_converted_lambda_gives_the_epps_pulley_statistic_of_pooled_views():
    t = torch.linspace(-8, 8, 401, dtype=torch.float64)
    projections = Z.flatten(0, 1) @ torch.nn.functional.normalize(THETA, dim=1).T
    error = (1j * projections[..., None] * t).exp().mean(0) - (-t * t / 2).exp()
    statistic = 120 * torch.trapezoid(error.abs() ** 2 * (-t * t / 2).exp(), t).mean()
    weight = kj.weight_from_lambda(0.09, batch_size=40, source="stable-pretraining", views=3)
    actual = weight * kj.SlicedMMD(directions=THETA, knots=64)(Z.flatten(0, 1))
    assert actual.item() == pytest.approx(0.09 * statistic.item(), rel=1e-8)
