import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.nn import functional as F

from kerjepa_core.evaluation import imbalance, logistic, probes
from kerjepa_core.evaluation.logistic import fit_logistic
from kerjepa_core.evaluation.probes import few_label_probe, knn_probe, linear_probe

PROBES = [linear_probe, knn_probe, lambda *inputs: few_label_probe(*inputs, shots=3, draws=2)]


def make_clusters(n=300, d=12, classes=4, separation=0.6, seed=0):
    """Overlapping, unbalanced classes in correlated, shifted features: x and y, twice."""
    rng = np.random.default_rng(seed)
    labels = (rng.random(n + 400) ** 1.5 * classes).astype(int)
    mixing = rng.normal(size=(d, d)) / np.arange(1, d + 1)[:, None]
    x = (
        separation * rng.normal(size=(classes, d))[labels] + rng.normal(size=(n + 400, d))
    ) @ mixing + 1
    x, labels = torch.tensor(x, dtype=torch.float32), torch.tensor(labels)
    return x[:n], labels[:n], x[n:], labels[n:]


def make_reference_model(c=1.0):
    return LogisticRegression(C=c, solver="newton-cholesky", tol=1e-8)


@pytest.mark.parametrize("n, d, classes", [(300, 12, 4), (20, 50, 3), (300, 12, 2)])
def test_logistic_regression_matches_scikit_learn(n, d, classes):
    x, labels, val, _ = make_clusters(n, d, classes)
    # For two classes it fits the difference of our two rows, which halves the penalty.
    model = make_reference_model(2.0 if classes == 2 else 1.0).fit(x.double(), labels)
    actual = F.linear(val, *fit_logistic(x, labels)).softmax(1)
    assert np.abs(actual.numpy() - model.predict_proba(val.double())).max() < 5e-3


def compute_objective(x, labels, weights, biases):
    weights, biases = torch.as_tensor(weights).double(), torch.as_tensor(biases).double()
    logits = F.linear(x.double(), weights, biases)
    return float(F.cross_entropy(logits, labels, reduction="sum") + weights.square().sum() / 2)


@pytest.mark.slow
@pytest.mark.parametrize("separation", [0.3, 2.0])
def test_with_many_classes_the_objective_is_near_scikit_learns_minimum(separation):
    generator, labels = torch.Generator().manual_seed(0), torch.arange(2000) % 500
    means = separation * torch.randn(500, 24, generator=generator)
    x = means[labels] + torch.randn(2000, 24, generator=generator)
    model = LogisticRegression(tol=1e-6, max_iter=2000).fit(x.double(), labels)
    minimum = compute_objective(x, labels, model.coef_, model.intercept_)
    assert compute_objective(x, labels, *fit_logistic(x, labels)) < 1.002 * minimum


def test_logistic_regression_is_independent_of_the_block_size(monkeypatch):
    x, labels, val, _ = make_clusters(n=700)
    expected = F.linear(val, *fit_logistic(x, labels)).softmax(1)
    monkeypatch.setitem(logistic._LOGITS_PER_BLOCK, "cpu", 1)
    actual = F.linear(val, *fit_logistic(x, labels)).softmax(1)
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("seed", range(4))
def test_balanced_accuracy_and_majority_baseline_match_their_definitions(seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice([1, 4, 9], size=200, p=[0.8, 0.15, 0.05])
    predictions = np.where(rng.random(200) < 0.6, labels, 1)
    correct, label_tensor = torch.tensor(predictions == labels), torch.tensor(labels)
    expected = 100 * balanced_accuracy_score(labels, predictions)
    assert imbalance.compute_balanced_accuracy(correct, label_tensor) == pytest.approx(expected)
    majority = 100 * np.mean(labels == 1)
    assert imbalance.compute_majority_baseline(label_tensor) == pytest.approx(majority)
    assert imbalance.is_imbalanced(label_tensor) and imbalance.is_imbalanced(0 * label_tensor)
    assert not imbalance.is_imbalanced(torch.arange(200) % 3)


@pytest.mark.parametrize("seed", range(12))
def test_the_gradient_vanishes_on_separable_and_heavy_tailed_features(seed):
    x, labels, *_ = make_clusters(120, 3 + 4 * seed, 5, separation=seed % 4 * 5, seed=seed)
    x = x / torch.rand(120, 1, generator=torch.Generator().manual_seed(seed)) ** (seed % 3)
    x = (x - x.mean(0)) / x.std(0)
    w, b = (tensor.double().requires_grad_() for tensor in fit_logistic(x, labels))
    loss = F.cross_entropy(F.linear(x.double(), w, b), labels, reduction="sum") + (w**2).sum() / 2
    assert max(g.abs().max() for g in torch.autograd.grad(loss, (w, b))) / len(x) < 5e-4


def test_the_linear_probe_is_scikit_learns_pipeline():
    x, y, val, val_labels = make_clusters()
    expected = (
        make_pipeline(StandardScaler(), make_reference_model())
        .fit(x.double(), y)
        .score(val, val_labels)
    )
    assert linear_probe(x, y, val, val_labels) == pytest.approx(
        100 * expected, abs=0.26
    )  # one image


@pytest.mark.parametrize("block_size", [2**24, 3000])
def test_knn_is_scikit_learns_weighted_vote_in_blocks_of_any_size(block_size, monkeypatch):
    monkeypatch.setattr(probes, "_SIMILARITIES_PER_BLOCK", block_size)
    x, y, val, val_labels = make_clusters()
    model = KNeighborsClassifier(20, metric="cosine", weights=lambda d: np.exp((1 - d) / 0.07))
    expected = 100 * model.fit(x, y).score(val, val_labels)
    assert knn_probe(x, y, val, val_labels) == pytest.approx(expected)


def test_few_label_subsets_are_balanced_and_differ():
    labels = torch.tensor([0] * 8 + [1] * 8 + [2] * 8 + [3] * 2)
    assert len(set(few_label_probe(*make_clusters(), shots=2, draws=4))) > 1
    for seed in range(3):
        subset = probes._sample_per_class(labels, 3, seed)
        assert labels[subset.unique()].bincount().tolist() == [3, 3, 3, 2]


def test_few_labels_score_below_all_labels_and_equal_them_in_the_limit():
    inputs = make_clusters()
    all_labels_accuracy = linear_probe(*inputs)
    assert np.mean(few_label_probe(*inputs, shots=1)) < all_labels_accuracy - 10
    assert few_label_probe(*inputs, shots=300, draws=1) == [
        pytest.approx(all_labels_accuracy, abs=0.26)
    ]


@pytest.mark.parametrize("probe", PROBES)
def test_a_probe_ignores_label_values_autocast_and_the_global_seed(probe):
    x, y, val, val_labels = make_clusters()
    expected, state = probe(x, y, val, val_labels), torch.get_rng_state()
    with torch.autocast("cpu"), torch.inference_mode():
        assert probe(x, 7 * y + 2, val, 7 * val_labels + 2) == expected
    assert torch.equal(state, torch.get_rng_state())


def test_collapsed_features_score_the_majority_baseline():
    x, y, val, val_labels = make_clusters()
    majority = 100 * (val_labels == y.mode().values).double().mean().item()
    assert linear_probe(0 * x + 0.3, y, 0 * val + 0.3, val_labels) == pytest.approx(majority)


@pytest.mark.parametrize("probe", PROBES)
def test_minimal_inputs_are_scored_and_invalid_ones_rejected(probe):
    x, y = torch.eye(2), torch.arange(2)
    assert np.all(np.array(probe(x, y, x, y)) == 100)
    assert np.all(np.array(probe(x[:1], y[:1], x, y)) == 50)
    with pytest.raises(ValueError, match="NaN"):
        probe(x, y, x / 0, y)
    with pytest.raises(ValueError, match=r"labels \(n,\)"):
        probe(x, y[:1], x, y)
    with pytest.raises(ValueError, match="2 features and val 1"):
        probe(x, y, x[:, :1], y)


@pytest.mark.gpu
@pytest.mark.parametrize("probe", PROBES)
def test_a_gpu_gives_the_cpus_score(probe):
    x, y, val, val_labels = make_clusters()
    expected = probe(x, y, val, val_labels)
    assert probe(x.cuda(), y, val.cuda(), val_labels) == pytest.approx(expected, abs=0.51)
