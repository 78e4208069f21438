# %% [markdown]
# # A world model, with no images
#
# A *world model* embeds what an agent senses, and predicts the next embedding from the present one
# and an action. Prediction has the role of alignment, and the same failure mode: a constant is easy
# to predict. A discrepancy prevents that collapse, provided that it is computed along the right
# axis. [The manual](../docs/losses.md#Your-own-training-loop) has training loops to copy.

# %% tags=["parameters"]
# Parameters: change any, then run all cells. The next cell gives their ranges.
regularizer = "mmd-analytic"  # any name in kj.REGULARIZERS
batch = 32  # episodes in a batch
time = 32  # frames in an episode
speed = 0.05  # standard deviation of one move; that of the state is 1
steps = 400  # training steps of each model
seed = 0

# %%
import matplotlib.pyplot as plt
import torch
from torch import nn

import kerjepa_core as kj
from kerjepa_core.checks import holds, matches_mean
from kerjepa_core.parameters import read_parameters
from kerjepa_core.style import use_style

read_parameters(
    globals(),
    regularizer=kj.REGULARIZERS,
    batch=(32, 64),
    time=(16, 48),
    speed=(0.02, 0.08),
    steps=(400, 800),
    seed=int,
)
use_style()
torch.manual_seed(seed)
discrepancy = kj.regularizer(regularizer)

# %% [markdown]
# ## The world
#
# The hidden state $s_t$ is a point in the plane. It starts from $N(0, I)$, and a random action
# $a_t \sim N(0, I)$ moves it a little, at the speed $v$:
#
# $$s_{t+1} = \sqrt{1 - v^2}\; s_t + v\,a_t.$$
#
# The two variances add up to 1, so the state follows $N(0, I)$ at every time. The model never sees
# it. It sees 16 sensors, each the tanh of a linear mixture of the state and 4 distractors that are
# resampled in every frame.

# %%
sensor_matrix = nn.init.orthogonal_(torch.empty(6, 16))  # no direction is hidden from the sensors


def sample_episodes(n):
    """Return the frames, actions and states of n episodes, each with the axes (time, n, ...)."""
    actions, states = torch.randn(time - 1, n, 2), [torch.randn(n, 2)]
    for action in actions:
        states.append((1 - speed**2) ** 0.5 * states[-1] + speed * action)
    states = torch.stack(states)
    frames = torch.tanh(torch.cat([states, torch.randn(time, n, 4)], dim=-1) @ sensor_matrix)
    return frames, actions, states


# %% [markdown]
# ## The batch is the axis before the last
#
# **Claim.** From `(time, batch, d)`, a discrepancy finds the true state as good as a sample of the
# prior. From `(batch, time, d)`, it prefers pure noise.
#
# **Derivation.** A discrepancy takes `(..., n, d)`, compares each set of $n$ samples with the
# prior, and averages over the leading axes. In `(time, batch, d)` a set holds different episodes at
# one time. These are independent samples from $N(0, I)$, so the mean value is the
# [sampling floor](02_mmd.ipynb#U-against-V). In `(batch, time, d)` a set is one episode. Its states
# stay within about $v\sqrt{\text{time}}$ of where it began, which looks like a collapse. Noise that
# is resampled in every frame passes along either axis.
#
# **Check.** We score the true states both ways, and noise the second way.

# %%
mmd = kj.MMD()
states = sample_episodes(200 * batch)[2]
across_episodes = mmd.values(states[-1].view(200, batch, 2))
along_time = mmd.values(states[:, :200].transpose(0, 1))
noise_along_time = mmd.values(torch.randn(200, time, 2))
matches_mean("states across episodes", mmd.sampling_floor(batch, 2), across_episodes)
matches_mean("noise along time", mmd.sampling_floor(time, 2), noise_along_time)
holds(
    "states along time have over 5 times the loss", along_time.mean() > 5 * noise_along_time.mean()
)

# %% [markdown]
# ## Only that axis recovers the state
#
# **Claim.** Trained from `(time, batch, d)`, the encoder finds the state. Trained from
# `(batch, time, d)`, it loses the state.
#
# **Derivation.** The state is the only thing in a frame that can be predicted. With the right axis
# it satisfies both terms of the loss. With the wrong one, the encoder must distribute the frames of
# each episode over the prior, and only the distractors vary enough for that.
#
# **Check.** We train three models from one start, on the same episodes. Then we fit a linear map
# from embedding to state, and report the fraction $R^2$ of the state's variance that it explains in
# new episodes.


# %%
def train_encoder(compute_penalty):
    """Train an encoder and a predictor on the prediction error plus `compute_penalty(z)`."""
    torch.manual_seed(seed)
    encoder = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 2))
    predictor = nn.Linear(4, 2)  # from an embedding and an action to the embedding's change
    optimizer = torch.optim.Adam([*encoder.parameters(), *predictor.parameters()], lr=0.01)
    for _ in range(steps):
        frames, actions, _ = sample_episodes(batch)  # the states are never used
        z = encoder(frames)  # (time, batch, d)
        predicted = z[:-1] + predictor(torch.cat([z[:-1], actions], dim=-1))
        optimizer.zero_grad()
        (nn.functional.mse_loss(predicted, z[1:]) + compute_penalty(z)).backward()
        optimizer.step()
    return encoder


def compute_r_squared(z, states):
    """Fit a linear map on the first frames of half the episodes. Return its R² on the rest."""
    (x, new_x), (y, new_y) = nn.functional.pad(z[0], (0, 1), value=1).chunk(2), states[0].chunk(2)
    residuals = new_x @ torch.linalg.lstsq(x, y, driver="gelsd").solution - new_y
    return 1 - residuals.square().mean() / new_y.var(0).mean()


encoders = {
    "No discrepancy": train_encoder(lambda z: 0),
    "(batch, time, d)": train_encoder(lambda z: discrepancy(z.transpose(0, 1))),
    "(time, batch, d)": train_encoder(discrepancy),
}

frames, _, states = sample_episodes(2000)
embeddings = {name: encoder(frames).detach() for name, encoder in encoders.items()}
r_squared = {name: compute_r_squared(z, states) for name, z in embeddings.items()}
embedding_std = {name: z.std((0, 1)).mean() for name, z in embeddings.items()}
for name in encoders:
    print(f"{name}: R² {r_squared[name]:z.2f}, standard deviation {embedding_std[name]:.2f}")
holds("prediction alone collapses", embedding_std["No discrepancy"] < 0.1)
holds("(time, batch, d) recovers the state", r_squared["(time, batch, d)"] > 0.9)
holds("(batch, time, d) does not", r_squared["(batch, time, d)"] < 0.5)
holds("although it has not collapsed", embedding_std["(batch, time, d)"] > 0.3)

# %% tags=["hide-input"]
fig, axes = plt.subplots(1, 4, figsize=(9.6, 3), subplot_kw={"xticks": [], "yticks": []})
for ax, (name, z) in zip(axes, ({"The hidden state": states} | embeddings).items(), strict=True):
    ax.scatter(*z[0, :600].T, color="0.8", s=5, lw=0)
    ax.plot(*z[:, :4].unbind(-1), lw=0.8, marker=".", ms=3)
    ax.set(title=name, xlim=(-3.2, 3.2), ylim=(-3.2, 3.2), aspect=1)
    ax.set(xlabel=f"$R^2$ = {r_squared[name]:z.2f}" if name in r_squared else "")
    ax.spines[:].set_visible(False)
plt.show()

# %% [markdown]
# **Figure 15.1.** Grey points are the first frames of many episodes, and coloured lines follow four
# whole episodes. The right axis recovers the state, up to a rotation or reflection. The wrong one
# gives embeddings that look Gaussian, but every episode jumps across all of them. With no
# discrepancy they collapse to a point, and their $R^2$ comes from the residual variation that a
# linear map can magnify.
#
# **Takeaway.** Put independent examples on the axis before the last. Sequence models usually return
# `(batch, time, d)`, so pass `z.transpose(0, 1)`. No error can tell you: here both layouts even
# have the same shape.
