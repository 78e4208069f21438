"""A run's settings, validated the same way from Python, the command line, papermill and TOML."""

import functools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    TypeAdapter,
    ValidationError,
)

from kerjepa_core.choices import check_choice
from kerjepa_core.training.presets import DEFAULT_BACKBONE, Settings
from kerjepa_core.training.resolution import REGULARIZER_OPTIONS, resolve_settings

if TYPE_CHECKING:
    from kerjepa_core.training.regularizer_factory import BuiltRegularizer

Probability = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]

_RUNTIME = "Marks a setting that changes how a run executes, and not what it computes."


def _parse_json(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError('expected JSON, such as {"name": 3} or [1, 2, 3]') from None


_JSON = BeforeValidator(_parse_json)
_VALUE_RULES = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


class Config(BaseModel):
    """Every setting of a run, as keyword arguments. A preset replaces some of these defaults.

    Example:
        >>> kj.Config(preset="demo", regularizer="mmd-analytic", epochs=5).dim
        16
    """

    model_config = _VALUE_RULES | ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True
    )

    preset: str = ""
    """The recipe that supplies every setting not given: cpu, cpu-vit, fast, fast-resnet, paper,
    small, finetune or demo. By default finetune with --init, else fast on a GPU, else cpu."""
    data: Annotated[str, _RUNTIME] = Field(min_length=1)
    """A directory of images, 'imagenette' (downloaded) or 'digits'."""
    labels: Annotated[str | None, _RUNTIME] = None
    """A table of file names and classes, as FILE or FILE:COLUMN, or 'none' for no labels."""
    holdout: bool = False
    """Score on a tenth of the training images and leave val unseen; for choosing settings."""
    skip_broken: bool = False
    """Leave out image files that cannot be read."""
    seed: int = Field(0, ge=0, lt=2**31)
    """Seeds the weights, the order of images, the views and the slices."""
    epochs: int = Field(800, ge=0, le=100_000)
    """Passes over the training images; 0 scores the untrained encoder."""
    steps: int | None = Field(None, ge=0, le=10**9)
    """Train for this many steps, in place of epochs."""
    minutes: Positive | None = None
    """Fit the schedule to this much training time, in place of epochs or steps."""

    regularizer: str = "ksd-imq"
    """A regularizer of Table 1 (such as ksd-imq, mmd-analytic or lejepa), a spectral or sphere loss
    (such as mmd-spectral or ksd-sphere), or a custom loss as FILE.py:NAME or MODULE:NAME."""
    regularizer_args: Annotated[dict[str, JsonValue], _JSON] = {}
    """Keyword arguments for a custom loss, as JSON."""
    kernel: str | None = None
    """Replaces the default kernel: gaussian, imq, matern, matern-0.5, matern-2.5 or energy."""
    prior: str | None = None
    """Replaces the regularizer's prior: gaussian, laplace, laplace-mixture or student-t."""
    estimator: Literal["u", "v"] | None = None
    """v averages over all pairs of images; u leaves out each image's pair with itself."""
    gamma_scale: Positive = 1.0
    """Multiplies the regularizer's tuned kernel bandwidth gamma."""
    weight_scale: float = Field(1.0, ge=0)
    """Multiplies the regularizer's tuned weight."""
    slices: int | None = Field(None, ge=1, le=65_536)
    """Number of directions of a finite-sliced regularizer; by default 1024."""
    knots: int | None = Field(None, ge=2)
    """Number of Gauss-Hermite knots of a finite-sliced regularizer; the paper uses 21."""
    block_size: int | None = Field(None, ge=2, le=65_536)
    """Average a pairwise regularizer over random blocks of this many images, in linear time."""

    init: str | None = Field(None, min_length=1)
    """Start from these weights: a timm name with its tag (resnet18.a1_in1k), hf-hub:ID,
    local-dir:DIR, or a run directory."""
    backbone: str = DEFAULT_BACKBONE
    """Any timm model name."""
    backbone_args: Annotated[dict[str, JsonValue], _JSON] = {}
    """Keyword arguments for timm.create_model, as JSON."""
    drop_path: float = Field(0.1, ge=0, lt=1)
    """Stochastic depth of the last block."""
    head_dim: int = Field(512, ge=0, le=65_536)
    """Width of the linear head on the backbone; 0 leaves it out."""
    projector_dim: int = Field(2048, ge=1, le=65_536)
    """Width of the projector's hidden layers."""
    projector_layers: int = Field(2, ge=1, le=8)
    """Number of hidden layers in the projector."""
    dim: int = Field(128, ge=1, le=65_536)
    """Dimension d of the embeddings that the losses see."""
    mean: Annotated[tuple[float, float, float], _JSON] = (0.485, 0.456, 0.406)
    """Subtracted from red, green and blue in 0 to 1, as a JSON list; --init brings its own."""
    std: Annotated[tuple[Positive, Positive, Positive], _JSON] = (0.229, 0.224, 0.225)
    """Divides red, green and blue after the mean is subtracted, as a JSON list."""

    image_size: int = Field(128, ge=8, le=1024)
    """Side of a view, in pixels."""
    eval_size: int = Field(0, ge=0, le=1024)
    """Side at which whole images are scored and embedded; 0 keeps image_size."""
    stored_size: int = Field(160, ge=8, le=1024)
    """Side at which decoded images are kept; it follows image_size unless given."""
    views: int = Field(4, ge=2, le=64)
    """Views of each image."""
    crop_scale: float = Field(0.08, gt=0, le=1)
    """Minimum fraction of an image's area in a view."""
    crop_limit: float = Field(1.0, gt=0, le=1)
    """Maximum fraction of an image's area in a view."""
    flip: Probability = 0.5
    """Probability of a horizontal flip."""
    turn: Probability = 0.0
    """Probability of a random quarter turn or mirroring, for images that have no 'up'."""
    jitter: Probability = 0.8
    """Probability of colour jitter."""
    jitter_strength: Probability = 0.8
    """Brightness, contrast and saturation change by up to this fraction; hue by a quarter of it."""
    grey: Probability = 0.2
    """Probability of greyscale."""
    blur: Probability = 0.5
    """Probability of a 7-tap Gaussian blur, sigma 0.1 to 2."""
    solarize: Probability = 0.2
    """Probability of solarizing."""

    cheap_views: bool = False
    """Use nearest-neighbour crops and an affine colour transform, which are faster on a CPU."""
    token_share: float = Field(1.0, gt=0, le=1)
    """Fraction of a view's patches that a ViT sees before the closing phase."""
    early_size: int = Field(0, ge=0, le=1024)
    """Side of a view before the closing phase; 0 keeps image_size."""
    closing: Probability = 0.0
    """Fraction of the run, at its end, on whole views of image_size."""
    local_views: int = Field(0, ge=0, le=64)
    """Extra small views of each image (multi-crop)."""
    local_size: int = Field(48, ge=8, le=1024)
    """Side of a local view."""
    align_to: Literal["global", "all"] = "global"
    """With local views: pull every view toward the mean of the global views, or of all."""

    batch_size: int = Field(256, ge=2, le=65_536)
    """Images in a step, over all processes."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """'muon' updates the backbone's matrices with Muon and the rest with AdamW."""
    lr: Positive = 5e-4
    """Peak learning rate."""
    muon_lr_scale: Positive = 1.0
    """Muon's learning rate, as a multiple of lr."""
    muon_momentum: float = Field(0.95, ge=0, lt=1)
    """Muon's momentum coefficient."""
    muon_iterations: int = Field(5, ge=1, le=20)
    """Newton-Schulz iterations with which Muon makes an update orthogonal."""
    muon_convolutions: bool = True
    """Give Muon the backbone's convolutions too, apart from a patch embedding."""
    weight_decay: float = Field(0.05, ge=0)
    """Decoupled decay of the weight matrices."""
    decay_all: bool = False
    """Also decay the biases, gains and embeddings."""
    warmup: float | None = Field(0.03, ge=0, lt=1)
    """Fraction of the run spent in linear warm-up. Preset paper has None, which is one epoch."""
    schedule: Literal["cosine", "linear"] = "cosine"
    """The shape of the learning rate's decay to 0."""
    head_start: int = Field(0, ge=0)
    """Steps with a frozen backbone; its learning rate then ramps up over three times as many."""
    frozen_statistics: bool = False
    """Freeze the running statistics of the backbone's batch norms."""
    probe_lr: Positive | None = None
    """A constant learning rate for the online probe; by default 3e-3, on the schedule."""
    probe_images: int = Field(0, ge=0)
    """Train the online probe on this many whole images of each batch; 0 trains it on the views."""
    curve_images: int = Field(10_000, ge=1)
    """Validation images, at most, on which the online probe is scored after each epoch."""
    curve_points: int = Field(0, ge=0, le=10_000)
    """Also score it this many times, evenly over the run, into OUT/curve.csv."""
    few_label_draws: int = Field(0, ge=0, le=1000)
    """Also score with 1, 5 and 10 labels a class, averaged over this many random subsets."""

    device: Annotated[str, _RUNTIME] = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """auto, cpu, cuda or cuda:N."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """'auto' is bf16 where the hardware has it. The losses are always float32."""
    compile: Annotated[bool, _RUNTIME] = True
    """On a GPU of compute capability 8.0 or higher, compile the step and use a CUDA graph."""
    recompute: Annotated[bool | None, _RUNTIME] = None
    """Recompute activations in the backward pass, to save memory; by default if they do not fit."""
    checkpoint_seconds: Annotated[float | None, _RUNTIME] = Field(None, ge=0)
    """Minimum time between checkpoints; by default 6 s per 100 MB of state, and at least 5 s."""
    tensorboard: Annotated[bool, _RUNTIME] = False
    """Also log the metrics to OUT/tensorboard."""

    def __init__(self, inherited: Settings | None = None, /, **settings: Any) -> None:
        """Resolve ``settings`` over those ``inherited`` from ``init``, and over the preset's."""
        explicit = _parse_explicit_settings(settings)
        defaults = {name: f.default for name, f in Config.model_fields.items() if name != "data"}
        with translate_validation_error():
            super().__init__(**resolve_settings(defaults, inherited or {}, explicit))
        if self.crop_scale > self.crop_limit:
            raise ValueError(f"crop_scale {self.crop_scale} exceeds crop_limit {self.crop_limit}.")
        self.model_fields_set.intersection_update(explicit)
        build_configured_regularizer(self)  # rejects an unknown name or an unsupported option

    @property
    def given(self) -> Settings:
        """The settings that were passed explicitly, without those that a preset supplied."""
        return self.model_dump(mode="json", exclude_unset=True)

    @property
    def scored_size(self) -> int:
        """The side, in pixels, at which whole images are scored and embedded."""
        return self.eval_size or self.image_size

    def total_steps(self, steps_per_epoch: int) -> int:
        """Return the number of steps in the run. It does not apply if ``minutes`` is set."""
        return self.epochs * steps_per_epoch if self.steps is None else self.steps


RUNTIME_SETTINGS = frozenset(
    name for name, field in Config.model_fields.items() if _RUNTIME in field.metadata
)
# The first setting of each group in `kerjepa train --help`, and the group's title.
GROUP_TITLES = {
    "preset": "recipe and data",
    "seed": "seed and length",
    "regularizer": "loss",
    "init": "model",
    "image_size": "views",
    "cheap_views": "cheaper views",
    "batch_size": "optimizer",
    "probe_lr": "evaluation",
    "device": "hardware and output",
}


def is_boolean_setting(name: str) -> bool:
    return Config.model_fields[name].annotation in (bool, bool | None)


def build_configured_regularizer(config: Config) -> "BuiltRegularizer":
    """Build the built-in regularizer or import the custom loss that ``config`` names."""
    from kerjepa_core.training.regularizer_factory import build_regularizer  # imports torch

    options = {
        name: value
        for name in REGULARIZER_OPTIONS
        if (value := getattr(config, name)) != Config.model_fields[name].default
    }
    return build_regularizer(
        config.regularizer, options, config.regularizer_args, config.weight_scale
    )


@contextmanager
def translate_validation_error(setting: str | None = None) -> Iterator[None]:
    """Re-raise pydantic's ValidationError as a one-line ValueError that names the settings."""
    try:
        yield
    except ValidationError as error:
        messages = (_format_error(details, setting) for details in error.errors())
        raise ValueError("; ".join(messages)) from None


def _parse_explicit_settings(settings: Settings) -> Settings:
    """Convert each value to its field's type, so that "0.5" and 0.5 resolve alike. Drop None."""
    parsed = {}
    for name, value in settings.items():
        check_choice("parameter", name, Config.model_fields)
        if isinstance(value, bool) and not is_boolean_setting(name):
            raise ValueError(f"{name}: Input should not be true or false, got {value}")
        if value is not None:
            value = os.fspath(value) if isinstance(value, os.PathLike) else value
            with translate_validation_error(name):
                parsed[name] = _get_field_adapter(name).validate_python(value)
    return parsed


@functools.cache
def _get_field_adapter(name: str) -> TypeAdapter[Any]:
    return TypeAdapter(Config.model_fields[name].rebuild_annotation(), config=_VALUE_RULES)


def _format_error(details: Any, setting: str | None) -> str:
    name = ".".join(str(part) for part in (setting, *details["loc"]) if part is not None)
    if details["type"] == "missing" and name in Config.model_fields:
        return f"{name} is required. {Config.model_fields[name].description}"
    return f"{name}: {details['msg'].removeprefix('Value error, ')}, got {details['input']!r}"
