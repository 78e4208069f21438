# %% [markdown]
# # A guide to KerJEPA
#
# These notebooks work through *KerJEPA: Kernel Discrepancies for Euclidean Self-Supervised
# Learning* (Zimmermann, Wiltzer, Szeto, Alvarez-Melis and Mackey, 2025,
# [arXiv 2512.19605](https://arxiv.org/abs/2512.19605)). They assume calculus, basic probability and
# a little PyTorch, and nothing about kernels.
#
# They are not by the paper's authors, and we had only a summary of the paper. The derivations are
# in our own words. [Departures from the paper](../docs/experiments.md#Departures-from-the-paper) lists each printed formula
# that we correct, and each detail that we had to choose.

# %% tags=["parameters"]
# Parameters: change any, then run all cells. The next cell gives their ranges.
regularizer = "mmd-analytic"  # any name in kj.REGULARIZERS
nuisance = 2.0  # standard deviation of the noise that an augmentation adds
steps = 400  # training steps of each encoder
seed = 0

# %%
import matplotlib.pyplot as plt
import torch
from matplotlib.collections import LineCollection
from torch import nn

import kerjepa_core as kj
from kerjepa_core import paths
from kerjepa_core.checks import holds
from kerjepa_core.parameters import read_parameters
from kerjepa_core.style import save_figure, use_style

read_parameters(
    globals(), regularizer=kj.REGULARIZERS, nuisance=(1.5, 2.5), steps=(400, 800), seed=int
)
use_style()

# %% [markdown]
# ## The idea in one figure
#
# We want an encoder that keeps what matters about an image, and we have no labels to say what that
# is. We do know what does *not* matter: cropping, colour, blur. So we make several random *views*
# of each image, and ask two things of their embeddings.
#
# 1. **Alignment.** Views of one image should have nearly the same embedding.
# 2. **A prior.** Different images, taken together, should follow a fixed distribution such as
#    $N(0, I)$.
#
# $$\mathcal L = \text{alignment} + \lambda \cdot \text{discrepancy}(\text{batch}, \text{prior}).$$
#
# Neither is of use alone. Here is the smallest experiment that shows it. An "image" is 4 numbers of
# content, from one of five hidden classes. A view appends 8 numbers of stronger noise, sampled
# independently. A small network maps the 12 numbers to the plane.

# %%
torch.manual_seed(seed)
class_centres = torch.cat(
    [2 * torch.eye(4), -0.62 * torch.ones(1, 4)]
)  # five points, equally far apart


def sample_two_views(n):
    """Return two views of n images, of shape (2, n, 12), and the images' classes."""
    classes = torch.arange(n) % 5
    content = class_centres[classes] + 0.25 * torch.randn(n, 4)
    return torch.cat([content.expand(2, n, 4), nuisance * torch.randn(2, n, 8)], dim=-1), classes


def train_encoder(loss):
    """Train a new encoder to minimise `loss`, a function of embeddings of shape (2, n, 2)."""
    encoder = nn.Sequential(nn.Linear(12, 64), nn.GELU(), nn.Linear(64, 2))
    optimizer = torch.optim.Adam(encoder.parameters(), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(encoder(sample_two_views(256)[0])).backward()  # the classes are never used
        optimizer.step()
    return encoder


discrepancy = kj.regularizer(regularizer)
encoders = {
    "Alignment alone": train_encoder(kj.alignment),
    "The prior alone": train_encoder(discrepancy),
    "Both": train_encoder(lambda z: kj.alignment(z) + discrepancy(z)),
}

views, classes = sample_two_views(500)
embeddings, embedding_std, accuracy = {}, {}, {}
for name, encoder in encoders.items():
    z = embeddings[name] = encoder(views).detach()
    neighbours = torch.cdist(z[0], z[1]).fill_diagonal_(torch.inf).argmin(1)  # another image
    embedding_std[name] = z.std((0, 1)).mean()
    accuracy[name] = (classes[neighbours] == classes).float().mean()
holds("alignment alone collapses", embedding_std["Alignment alone"] < 0.05)
holds("the prior alone prevents collapse", embedding_std["The prior alone"] > 0.6)
holds("but its views are far apart", kj.alignment(embeddings["The prior alone"]) > 0.1)
holds("together they prevent collapse", embedding_std["Both"] > 0.5)
holds("and recover the classes", accuracy["Both"] > max(0.5, accuracy["The prior alone"]))

# %% tags=["hide-input"]
fig, axes = plt.subplots(1, 3, figsize=(8.4, 3.3), subplot_kw={"xticks": [], "yticks": []})
for ax, (name, z) in zip(axes, embeddings.items(), strict=True):
    for radius in (1, 2):
        ax.add_patch(plt.Circle((0, 0), radius, fill=False, color="0.6", ls=":"))
    ax.add_collection(LineCollection(z[:, :25].transpose(0, 1).numpy(), colors="0.2", lw=0.7))
    ax.scatter(*z[0].T, c=[f"C{label}" for label in classes], s=9, lw=0)
    ax.set(title=name, xlim=(-3.2, 3.2), ylim=(-3.2, 3.2), aspect=1)
    ax.set(
        xlabel=f"standard deviation {embedding_std[name]:.2f}\nnearest-neighbour accuracy {accuracy[name]:.0%}"
    )
    ax.spines[:].set_visible(False)
save_figure(fig, paths.get_figures_directory() / "idea")
plt.show()

# %% [markdown]
# **Figure 0.1.** A toy encoder, trained with each term alone and with both. Colours are the hidden
# classes, and black lines join the two views of some images. Dotted circles mark one and two
# standard deviations of the prior.
#
# With alignment alone, the encoder shrinks everything to one point. With the prior alone, it can
# fill the Gaussian with noise, and the views are far apart. With both, it must fill the Gaussian
# with something that the views share, and that is the content.
#
# ## What the paper adds
#
# The recipe above is LeJEPA's. LeJEPA measures the discrepancy with a normality test on random
# one-dimensional projections. KerJEPA builds on that in three steps.
#
# 1. **That test is a kernel discrepancy.** So the kernel and the prior become choices, and the
#    maximum mean discrepancy (MMD) can be replaced by the kernel Stein discrepancy (KSD).
# 2. **The random projections can be averaged exactly.** The result is a sum over pairs of
#    embeddings, free of noise, and cheaper at usual batch sizes.
# 3. **That matters for training.** The paper finds similar final accuracies for eleven variants,
#    and steadier learning without the projections' noise.
#
# | | In the full space | On random slices | On all slices, in closed form |
# |---|---|---|---|
# | **MMD** | `kj.MMD` | `kj.SlicedMMD(slices=1024)`: LeJEPA | `kj.SlicedMMD()` |
# | **KSD** | `kj.KSD` | `kj.SlicedKSD(slices=1024)` | `kj.SlicedKSD()` |
#
# ## How to read the notebooks
#
# Each result comes as a claim, a derivation, a check, a figure and a takeaway. A check computes the
# value by an independent method and compares the library with it. It prints a line that starts with
# `ok`, or it stops the notebook. Every notebook runs alone, and its first cell holds parameters
# that you can change. See [working with the notebooks](../docs/notebooks.md).
#
# Every figure is plotted by the code above it, from our own calculations or runs. Where one also
# shows the paper's numbers, its caption says so.
#
# For the main theorem alone, read [2](02_mmd.ipynb) and [4](04_sliced_mmd.ipynb). Before you train
# with these losses, read [6](06_objective.ipynb) and [7](07_flows.ipynb). If you know SimCLR or
# VICReg, [16](16_related_work.ipynb) compares KerJEPA with them. For batches of thousands, read
# [18](18_large_batches.ipynb).
#
# | Term | Meaning |
# |---|---|
# | embedding | The $d$ numbers that the encoder gives an image |
# | prior | The probability distribution that the embeddings should follow |
# | discrepancy | A number that is 0 if two distributions are equal, and positive otherwise. Times a weight, it is the *regularizer* |
# | kernel | A measure of how alike two points are: 1 if they are equal, and less as they move apart |
# | IMQ | The inverse multiquadric, a kernel that decays slowly with the distance |
# | score | The direction in which a distribution's density rises fastest, as the gradient of its logarithm |
# | characteristic function | A distribution's Fourier transform: the mean of $e^{i\omega^\top x}$ over its samples |
# | SIGReg | LeJEPA's regularizer |
# | slice | The projection of all embeddings onto one direction, which turns $d$ numbers into one |
# | collapse | The encoder gives every image nearly the same embedding |
# | rank | How many directions the embeddings use. Points on a line have rank 1, whatever $d$ is |
# | probe | A simple classifier on the frozen features. Its accuracy is how we score an encoder |
# | sample | One embedding in a batch, or one random value from a distribution |
#
# | Symbol | Meaning |
# |---|---|
# | $z_1, \dots, z_n \in \mathbb R^d$ | a batch of embeddings, from the distribution $P$ |
# | $Q$, $\sigma$, $s$ | the prior, its scale, and its score $\nabla \log q$ |
# | $k(x, y) = \varphi(u)$ | the kernel, as a function of $u = \lVert x - y\rVert^2$ |
# | $\gamma$ | the kernel's bandwidth; larger is narrower |
# | $\omega$, $\psi$ | a frequency, and a characteristic function |
# | $\theta$, $r$ | a unit direction, and the number of slices |
# | $h(x, y)$ | a pair function whose mean is a squared discrepancy |
# | $U$, $V$ | its mean over a batch, without and with the pairs $i = j$ |
#
# ## Every claim
#
# Each claim links to the section that derives and checks it. The last column names the pytest test,
# if there is one, that also covers the code behind it; run it with `pytest -k NAME`. Figure 3.2 is
# the second figure of notebook 3.
#
# | Claim | Paper | Figure | Test |
# |---|---|---|---|
# | [Kernels are averages of sinusoids](01_kernels_and_priors.ipynb#A-kernel-is-an-average-of-sinusoids) | 3.1, A | 1.1 | `test_fourier_features_are_unbiased_for_the_pairwise_form` |
# | [IMQ is a mixture of Gaussian kernels](01_kernels_and_priors.ipynb#The-IMQ-kernel-is-a-mixture-of-Gaussian-kernels) | A | 1.2 | `test_closed_forms` |
# | [The bandwidth must scale as $1/d$](01_kernels_and_priors.ipynb#The-bandwidth-must-follow-the-dimension) | ours | 1.3 | `test_prior_has_lower_objective_than_collapse_at_any_d` |
# | [Priors are mixtures of Gaussians](01_kernels_and_priors.ipynb#Every-prior-is-a-mixture-of-Gaussians) | B | 1.4 | `test_samples_follow_the_prior` |
# | [The priors' scores](01_kernels_and_priors.ipynb#The-score-points-to-the-origin) | B | 1.5 | `test_a_custom_prior_equals_the_built_in_one` |
# | [The two Laplace distributions differ](01_kernels_and_priors.ipynb#There-are-two-Laplace-distributions) | ours | 1.6 | `test_invalid_options_raise_with_an_alternative` |
# | [Matérn kernels tend to the Gaussian kernel](01_kernels_and_priors.ipynb#Matern-kernels-tend-to-the-Gaussian-kernel) | ours | 1.7 | `test_profile_matches_bessel_form_and_its_derivatives` |
# | [The energy kernel has no bandwidth](01_kernels_and_priors.ipynb#The-energy-kernel-has-no-bandwidth) | ours | | `test_mmd_matches_quadrature_over_distances_to_gaussian_prior` |
# | [The median heuristic](01_kernels_and_priors.ipynb#The-median-heuristic) | ours | | `test_median_is_a_constant_gamma_from_the_unmasked_distances` |
# | [The MMD in pairs and in frequencies](02_mmd.ipynb#Three-forms-of-one-distance) | 3.2 | 2.1 | `test_fourier_features_are_unbiased_for_the_pairwise_form` |
# | [The MMD to each prior, without sampling it](02_mmd.ipynb#The-prior-can-be-integrated-exactly) | C | 2.2 | `test_closed_forms` |
# | [Epps-Pulley is an MMD](02_mmd.ipynb#Epps-Pulley-is-an-MMD) | 3.2.1 | 2.3 | `test_values_recorded_from_lightly` |
# | [The MMD's V-statistic has a $1/n$ bias](02_mmd.ipynb#U-against-V) | 3.2.1 | 2.4 | `test_mean_under_the_prior_equals_sampling_floor` |
# | [The MMD between two samples](02_mmd.ipynb#Two-samples) | ours | | `test_value_and_gradients_match_kernel_matrices` |
# | [The energy distance is an MMD](02_mmd.ipynb#The-energy-distance) | ours | | `test_energy_kernel_gives_scipy_energy_distance` |
# | [The gradient in the bandwidth](02_mmd.ipynb#The-gradient-in-the-bandwidth) | ours | | `test_parameter_gets_gradient_and_leaves_value_unchanged` |
# | [Stein's identity](03_ksd.ipynb#The-Stein-identity) | 3.3 | 3.1 | `test_mean_under_the_prior_equals_sampling_floor` |
# | [The Stein kernels](03_ksd.ipynb#The-Stein-kernel) | 3.3, D | 3.2 | `test_ksd_matches_its_definition_on_edge_cases` |
# | [The KSD's V-statistic has a $1/n$ bias](03_ksd.ipynb#The-bias-of-the-V-statistic) | 3.3.1 | 3.3 | `test_mean_under_the_prior_equals_sampling_floor` |
# | [The KSD's two spectral forms](03_ksd.ipynb#Two-spectral-forms) | 3.3.1, D.1 | 3.4 | `test_fourier_features_are_unbiased_for_the_pairwise_form` |
# | [The KSD has a gradient at any distance](03_ksd.ipynb#The-KSD-has-a-gradient-far-from-the-prior) | ours | 3.5 | |
# | [Which kernels are smooth enough for the KSD](03_ksd.ipynb#Which-kernels-are-smooth-enough) | ours | | `test_ksd_matches_stein_operator_by_autograd` |
# | [SIGReg is an MMD with a ${}_1F_1$ kernel](04_sliced_mmd.ipynb#SIGReg-is-an-MMD) | 3.4, E | 4.1 | `test_random_slices_are_unbiased_for_the_closed_form` |
# | [The hypergeometric integrals](04_sliced_mmd.ipynb#The-hypergeometric-integrals) | G | 4.2 | `test_hypergeometric_functions` |
# | [That kernel is heavy-tailed and depends on $d$](04_sliced_mmd.ipynb#Slicing-gives-the-Gaussian-kernel-a-heavy-tail) | 3.4 | 4.3 | `test_sliced_kernel_approximation_matches_mpmath` |
# | [An unbiased SIGReg without directions](04_sliced_mmd.ipynb#An-unbiased-estimator-without-directions) | 3.4, E | 4.4 | `test_closed_forms` |
# | [What slicing costs and saves](04_sliced_mmd.ipynb#What-slicing-costs-and-saves) | 3.5 | 4.5 | `test_no_tensor_grows_with_pairs_or_slices` |
# | [Slicing only rescales the energy kernel](04_sliced_mmd.ipynb#Slicing-only-rescales-the-energy-kernel) | ours | 4.6 | `test_slicing_only_rescales_the_energy_distance` |
# | [The sliced KSD in closed form](05_sliced_ksd.ipynb#The-closed-form) | 3.6, F | 5.1 | `test_closed_forms` |
# | [One printed sign must change](05_sliced_ksd.ipynb#The-printed-sign) | ours | 5.2 | `test_closed_forms` |
# | [The same without division](05_sliced_ksd.ipynb#A-form-without-division) | ours | 5.3 | `test_float32_matches_float64_on_edge_cases` |
# | [Finite slices converge to it](05_sliced_ksd.ipynb#Finite-slices-converge-to-it) | 3.6 | 5.4 | `test_slicing_error_decays_as_inverse_square_root` |
# | [The objective](06_objective.ipynb#Alignment-plus-a-discrepancy) | 4 | 6.1 | `test_alignment_is_a_multiple_of_the_mean_over_positive_pairs` |
# | [The finite-sliced algorithm and its knots](06_objective.ipynb#The-finite-sliced-algorithm) | 4.1 | 6.2 | `test_finite_slices` |
# | [It needs the sine term](06_objective.ipynb#The-missing-sine-term) | ours | 6.3 | `test_finite_slices` |
# | [Knots alias on wide batches](06_objective.ipynb#Quadrature-error-and-aliasing) | ours | 6.4 | `test_random_slices_are_unbiased_for_the_closed_form` |
# | [The Laplace score hides a gradient](06_objective.ipynb#The-Laplace-score-hides-part-of-the-gradient) | ours | 6.5 | `test_jump_width_recovers_gradient_of_laplace_score` |
# | [Gradient noise grows as $d/r$](06_objective.ipynb#Gradient-noise-grows-with-the-dimension) | 5; the rate is ours | 6.6 | |
# | [Random features are linear in $n$](06_objective.ipynb#Random-features-for-large-batches) | 3.3.1 | 6.7 | `test_fourier_features_are_unbiased_for_the_pairwise_form` |
# | [Particles flow to each prior](07_flows.ipynb#Particles-flow-to-each-prior) | ours | 7.1, 7.2 | `test_gradients_match_finite_differences` |
# | [A weak score lets them escape](07_flows.ipynb#A-weak-score-lets-particles-escape) | ours | 7.3 | |
# | [A KSD can prefer collapse](07_flows.ipynb#Why-a-KSD-can-prefer-collapse) | ours | 7.4 | `test_prior_has_lower_objective_than_collapse_at_any_d` |
# | [Its U-statistic has no lower bound](07_flows.ipynb#The-U-statistic-can-run-away) | ours | 7.5 | `test_v_statistic_is_positive_and_permutation_invariant` |
# | [The MMD on the sphere](08_hypersphere.ipynb#The-MMD-is-the-uniformity-loss) | H.1 | 8.1 | `test_closed_forms` |
# | [The KSD on the sphere](08_hypersphere.ipynb#A-Stein-kernel-for-the-sphere) | H.2 | 8.2 | `test_closed_forms` |
# | [Both distribute points evenly](08_hypersphere.ipynb#Both-distribute-points-evenly) | ours | 8.3 | |
# | [The block U-statistic is unbiased](18_large_batches.ipynb#The-bias-of-the-block-estimator) | ours | | `test_u_statistic_is_unbiased_on_sorted_batch_of_indivisible_size` |
# | [The variance of the block estimator](18_large_batches.ipynb#Its-variance) | ours | | |
# | [Its noise cancels in the weights](18_large_batches.ipynb#The-noise-cancels-in-the-weights) | ours | | |
# | [Blocks against slices, Fourier features and a coreset](18_large_batches.ipynb#Gradient-error-against-time) | 3.3.1, 3.5, 7 | 18.1 | |
#
# The claims about training are tested on our own runs, and need not come out as in the paper. Their
# tables and figures are computed from the records in `runs/`.
#
# | Claim | Paper | Figure | Test |
# |---|---|---|---|
# | [An encoder learns with these losses](09_train.ipynb) | 5 | 9.1, 9.2 | `test_the_demo_beats_its_start_which_is_the_same_encoder_untrained` |
# | [Eleven regularizers reach similar accuracy](10_table.ipynb) | 5 | 10.1, 10.2 | `test_any_runs_are_tabulated_and_their_names_stay_text` |
# | [Analytic slicing trains more steadily](11_stability.ipynb) | 5 | 11.1, 11.2 | `test_verdicts_follow_the_runs` |
# | [Accuracy against training time](12_fast.ipynb) | ours | 12.1 | `test_the_other_chapters_recover_the_simulated_effects` |
# | [What the experiments do and do not show](13_discussion.ipynb) | 6, 7 | 13.1 | `test_interval_covers_the_true_difference_with_unequal_variances` |
# | [Tests of normality for embeddings](14_normality.ipynb) | LeJEPA | 14.1, 14.2, 14.3, 14.4 | `test_reference_values` |
# | [A world model needs the batch on the right axis](15_world_model.ipynb) | ours | 15.1 | |
# | [Related work](16_related_work.ipynb) | 2 | 16.1, 16.2 | |
# | [The prior, few labels and the batch size](17_open_questions.ipynb) | 7 | 17.1, 17.2, 17.3 | `test_the_committed_figures_are_those_of_the_committed_runs` |
# | [Blocks and slices in training at batch 1,024](18_large_batches.ipynb#A-training-run-at-batch-1024) | ours | 18.2 | |
