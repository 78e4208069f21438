# %% [markdown]
# # Training an encoder
#
# *Paper: Section 5.*
#
# This notebook first writes out one training step in plain torch, and then runs the library's whole
# loop, the one behind `kerjepa train`. As it stands, it trains a tiny vision transformer (ViT) on
# scikit-learn's handwritten digits, which takes seconds on a CPU. The paper trains a far larger one
# on Imagenette. For that, on a GPU:
#
# ```sh
# mkdir -p out
# papermill notebooks/09_train.ipynb out/ksd-imq.ipynb \
#     -p preset paper -p data imagenette -p regularizer ksd-imq -p out out/ksd-imq
# ```
#
# Every setting in [the training manual](../docs/training.md) is a parameter. To use one that is not
# listed, add a line such as `lr = 0.002` to the cell below. Paths start from the directory in which the
# notebook runs; in JupyterLab that is `notebooks/`.

# %% tags=["parameters"]
# Parameters: None leaves one to the preset. Run all cells once. After a change, it is enough to run
# this cell, the training cell and those below it.
preset = "demo"
regularizer = None  # such as "mmd-analytic" or "lejepa"
data = None  # a directory of images, or "imagenette"
out = None  # where to keep the run; without it, the demo is not kept

# %%
import copy
import tempfile
import warnings

warnings.filterwarnings("ignore", "IProgress not found")

import matplotlib.pyplot as plt
import pandas as pd
import torch
from torch.nn import functional as F

import kerjepa_core as kj
from kerjepa_core.checks import agree, holds, skipped
from kerjepa_core.data import load_dataset
from kerjepa_core.data.batches import ImageLoader
from kerjepa_core.engine.distributed import DistributedContext
from kerjepa_core.parameters import read_parameters
from kerjepa_core.run.health import UnhealthyRun, format_health_message
from kerjepa_core.run.repeat import train_once
from kerjepa_core.run.request import PARAMETERS, TrainRequest
from kerjepa_core.storage.records import read_run
from kerjepa_core.style import use_style
from kerjepa_core.training.model import Encoder
from kerjepa_core.training.schedule import get_phase
from kerjepa_core.training.step import Trainer
from kerjepa_core.training.views import NOISE_WIDTH, center_views, random_views


def read_request():
    """Return the run that the parameters now describe. A misspelt or invalid one is an error."""
    listed = dict.fromkeys(["preset", "regularizer", "data", "out"], object)
    return TrainRequest.from_parameters(read_parameters(globals(), PARAMETERS, **listed))


read_request()
use_style()

# %% [markdown]
# ## Views
#
# A *view* is a random change of an image that should not change its meaning. For photos that is a
# crop, a flip and a shift of colour. For digits it is only a crop, since a mirrored 2 is no longer
# a 2. The views tell the encoder what to ignore.
#
# This section and the next always use the demo, whatever the parameters say.

# %%
demo = kj.Config(preset="demo", device="cpu")
digits = ImageLoader(load_dataset("digits", size=demo.stored_size).train, torch.device("cpu"))
indices = torch.randperm(len(digits), generator=torch.manual_seed(0))[:64]
batch = next(digits.batches(indices, 64))

phase = get_phase(demo, progress=1)
noise = torch.rand(4, 64, NOISE_WIDTH)  # the random numbers behind 4 views of 64 images
four_views = random_views(batch.images, batch.aspects, noise, phase[0].augmentation)
four_views = four_views.unflatten(0, (4, 64))

# %% tags=["hide-input"]
originals = center_views(batch.images, batch.aspects, demo.image_size)
tiles = torch.cat([originals[None], four_views])[:, :12].mean(2)
tiles = F.pad(tiles, (1, 1, 1, 1), value=tiles.min())
fig, ax = plt.subplots(figsize=(5, 2.2))
ax.imshow(tiles.permute(0, 2, 1, 3).flatten(0, 1).flatten(1), cmap="gray_r")
ax.set_axis_off()
plt.show()

# %% [markdown]
# **Figure 9.1.** Twelve digits of 8 x 8 pixels (top row), and four views of each below it.
#
# ## The step
#
# The *encoder* has two parts. The *backbone* turns an image into features, and is what we keep. The
# *projector*, a small network on top, turns features into an embedding of $d$ numbers, and is thrown
# away after training. With $K$ views of $n$ images, the embeddings are
# $z \in \mathbb R^{K \times n \times d}$, and the loss is
#
# $$\underbrace{\frac{1}{Knd}\sum_{k,i} \lVert z_{ki} - \bar z_i \rVert^2}_{\text{alignment}}
# + \lambda\,\frac1K \sum_k \Omega(z_k),$$
#
# where $\bar z_i$ is the mean over the views of image $i$. Alignment alone would send every image to
# one point. The discrepancy $\Omega$ prevents that: it asks the $n$ embeddings of each view to spread
# like the prior. We take the paper's best, the [Stein discrepancy](03_ksd.ipynb#The-Stein-kernel) with
# the kernel $\varphi(u) = (1 + \gamma u)^{-1/2}$ and the prior $N(0, I)$. That prior's score is
# $s(x) = -x$, so the Stein kernel is
#
# $$h(x, y) = x^\top y\,\varphi - 2\,(d - u)\,\varphi' - 4u\,\varphi'', \qquad u = \|x - y\|^2 .$$
#
# The primes are derivatives with respect to $u$. Here is the whole step.

# %%
tuned = kj.regularizer("ksd-imq").settings(demo.dim)
gamma, weight = tuned["gamma"], tuned["weight"]


def compute_ksd(z):  # (K, n, d) -> one number
    u = (z[:, :, None] - z[:, None]).square().sum(-1)  # (K, n, n): every pair within a view
    base = 1 + gamma * u
    phi, phi1, phi2 = base**-0.5, -0.5 * gamma * base**-1.5, 0.75 * gamma**2 * base**-2.5
    h = (z @ z.mT) * phi - 2 * (z.shape[-1] - u) * phi1 - 4 * u * phi2
    return h.mean()


def train_step(encoder, probe, optimizer, views, labels):  # views is (K, n, 3, side, side)
    # 1. Embed all views together, so that the projector's batch norm sees them all.
    features = encoder.backbone(views.flatten(0, 1))
    z = encoder.projector(features).unflatten(0, views.shape[:2])

    # 2. Pull the views of an image together, and spread different images out.
    alignment = (z - z.mean(0)).square().mean()
    discrepancy = weight * compute_ksd(z)

    # 3. Train a linear probe on the features. It only monitors the progress:
    #    detach() keeps its gradient, and so the labels, away from the encoder.
    probe_loss = F.cross_entropy(probe(features.detach()), labels.repeat(len(views)))

    # 4. Take one optimizer step.
    optimizer.zero_grad()
    (alignment + discrepancy + probe_loss).backward()
    optimizer.step()
    return alignment.item(), discrepancy.item()


# %% [markdown]
# The library's step, in `kerjepa_core/training/step.py`, does the same with less work. It never holds
# all pairs at once, skips the parts of the ViT's last layer that nothing reads, and on a GPU compiles
# the rest.
#
# **Check.** From the same weights and views, both steps must give the same two terms, and the same
# gradient for every weight. Then, repeated on one batch, our step must lower the loss.

# %%
trainer = Trainer(demo, Encoder(demo), class_count=10, context=DistributedContext())
library_modules = torch.nn.ModuleList([trainer.model.encoder, trainer.model.probe])
plain_modules = copy.deepcopy(library_modules)
adam = torch.optim.AdamW(plain_modules.parameters(), lr=1e-3)

first = train_step(*plain_modules, adam, four_views, batch.labels)
trainer.prepare(phase, batch, noise)
statistics, _ = trainer.step(batch, noise, lr_factor=0.5, step=0)
agree("alignment", first[0], statistics[0], rtol=1e-4)  # float32 rounding
agree("the weighted discrepancy", first[1], statistics[1], rtol=1e-4)
actual, expected = (
    torch.cat([w.grad.flatten() for w in m.parameters()]) for m in (plain_modules, library_modules)
)
agree(
    "the gradient, over its largest entry",
    *(g / expected.max() for g in (actual, expected)),
    atol=1e-3,
)

for _ in range(10):
    last = train_step(*plain_modules, adam, four_views, batch.labels)
holds("ten more steps lower the loss", sum(last) < 0.9 * sum(first))

# %% [markdown]
# **Takeaway.** That is all of KerJEPA: embed views, add two terms, descend. In code the two terms are
# `kj.alignment(z) + kj.regularizer(name)(z)`, and another name swaps $\Omega$.
#
# ## The run
#
# The loop around the step adds new batches, a learning rate that rises and then falls, checkpoints
# and scores. This is the *training cell*. It reads the parameters afresh, and shows its progress.
#
# A run with a directory resumes there if it was interrupted, and is not trained twice; to replace it, add
# the parameter `overwrite = True`. Without `out`, the demo gets a temporary directory, which is then
# deleted, and any other preset gets one under `out/`.

# %% tags=["remove-output"]
request = read_request()
with tempfile.TemporaryDirectory() as temporary_directory:
    if request.config.preset == "demo" and request.out is None:
        request = request.model_copy(update={"out": temporary_directory})
    run = read_run(train_once(request))
if request.out == temporary_directory:
    print("That directory was temporary, and is now deleted. Set `out` to keep the run.")

# %% tags=["hide-input"]
metrics, summary = pd.DataFrame(run.metrics, dtype=float), run.summary
panels = {
    "alignment": "alignment",
    "regularizer": "weighted discrepancy",
    "effective_rank": "effective rank of $z$",
    "top1_online": "online probe, top-1 (%)",
}
if len(metrics):
    fig, axes = plt.subplots(2, 2, sharex=True, figsize=(5.5, 3.8))
    for ax, (column, label) in zip(axes.flat, panels.items(), strict=True):
        ax.plot(metrics.set_index("epoch")[column].dropna())
        ax.set(title=label)
        ax.xaxis.get_major_locator().set_params(integer=True)
    fig.suptitle(f"{summary['regularizer']}, preset {summary['preset']}", parse_math=False)
    fig.supxlabel("epoch", fontsize="medium")
    plt.show()

# %% [markdown]
# **Figure 9.2.** The run that was just trained, after each pass over the images (an *epoch*). The
# *effective rank* counts how many of their $d$ directions the embeddings really use. The online probe is
# the classifier under comment 3 in `train_step`, scored on images that training never saw.
#
# ## Did it learn?
#
# Even random features separate simple images, so an accuracy means little alone. Every run therefore
# scores its starting weights too. The *linear* probe fits a logistic regression to the frozen
# features, and the *kNN* probe lets the 20 most similar training images vote.
#
# **Check.** With its own settings, the demo must beat its start. A run that has collapsed or exploded
# stops the notebook here.

# %% tags=["trained"]
if summary["health"] != "ok":
    raise UnhealthyRun(format_health_message(summary))
scores = pd.DataFrame(
    [[summary[f"{when}_{probe}"] for when in ("start", "top1")] for probe in ("linear", "knn")],
    index=pd.Index(["linear probe", "kNN probe"], name=f"Top-1 (%) with {summary['regularizer']}"),
    columns=["start", "end"],
    dtype=float,
)
plain_demo = request.config.given | {"regularizer": None} == {"preset": "demo", "regularizer": None}
if plain_demo and summary["regularizer"] in kj.REGULARIZERS:
    holds("training beats the start by both probes", scores["end"] > scores["start"] + 2)
else:
    skipped(
        "training beats the start",
        "it is promised only for the unchanged demo, with any regularizer of Table 1",
    )
scores.round(1)

# %% [markdown]
# **Takeaway.** Two terms and no labels improve the backbone's features. The
# [next notebook](10_table.ipynb) compares the eleven choices of $\Omega$ on Imagenette.
