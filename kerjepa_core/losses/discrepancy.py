"""The base classes of all discrepancies: shared options, and the default kernel and prior."""

import copy
import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from kerjepa_core.engine.autograd import Estimate
from kerjepa_core.engine.distributed import EstimatorTask, Group
from kerjepa_core.engine.interpolation import Precision
from kerjepa_core.engine.pairs import PairFormula, reduce_pairs
from kerjepa_core.engine.private_torch import suspend_transforms
from kerjepa_core.engine.random_blocks import average_random_blocks, count_blocks
from kerjepa_core.engine.validation import check_count
from kerjepa_core.losses.bandwidth import BandwidthModule, compute_median_squared_distance
from kerjepa_core.losses.kernels import EnergyKernel, GaussianKernel, Kernel
from kerjepa_core.losses.priors import CustomPrior, GaussianPrior, Prior

Estimator = Literal["u", "v"]


class Discrepancy(BandwidthModule):
    """Base class of the squared discrepancies from a batch to a prior, with no factor n.

    Maps embeddings ``(..., n, d)`` and an optional mask ``(..., n)`` to a scalar, the mean over
    the leading dimensions. Options can be assigned after construction, and are validated then.

    Args:
        estimator: "v" averages over all n^2 pairs of samples and is never negative. "u" excludes
            the pairs of a sample with itself, so it is unbiased and can be negative.
        block_size: Split each batch at random into ceil(n / block_size) blocks of nearly equal
            sizes n_b, and return sum_b (n_b / n) D(block b), in O(n block_size d) time. "u" stays
            unbiased, and "v" has the bias of a batch of n_b. With n <= block_size it has no effect.
        generator: The random generator; by default torch's global one.
        local: Ignore torch.distributed. By default the batch consists of all ranks' samples,
            and every rank must make the call.
        group: The process group that shares the batch; by default all ranks.

    Example:
        >>> discrepancy = kj.MMD(estimator="u")
        >>> discrepancy.values(torch.randn(4, 256, 16)).shape
        torch.Size([4])
        >>> loss = kj.KSD(block_size=128)(torch.randn(4096, 16))
    """

    has_prior: ClassVar[bool] = True
    _initialized = False

    def __init__(
        self,
        *,
        estimator: Estimator = "v",
        block_size: int | None = None,
        generator: torch.Generator | None = None,
        local: bool = False,
        group: Group = None,
    ) -> None:
        super().__init__()
        self.estimator, self.local, self.group = estimator, local, group
        self.block_size, self.generator = block_size, generator

    def settings(self, d: int) -> dict[str, Any]:
        """Return every setting, resolved at dimension ``d``, as a JSON-serializable dict."""
        blocks = {"block_size": int(self.block_size)} if self.block_size else {}
        return {"discrepancy": type(self).__name__, "estimator": self.estimator} | blocks

    def sampling_floor(self, n: int, d: int) -> float:
        """Return the expected value on a batch that is sampled from the prior itself.

        Args:
            n: The batch size.
            d: The embedding dimension.

        Returns:
            0 for the U-statistic, and ``mean_diagonal(d) / n`` for the V-statistic. With
            ``block_size``, n is the mean size of a block.
        """
        if self.estimator == "u":
            return 0.0
        return self.mean_diagonal(d) * count_blocks(n, self.block_size) / n

    def mean_diagonal(self, d: int) -> float:
        """Return E h(Y, Y) under the prior, where the discrepancy is the pair mean of h."""
        raise NotImplementedError

    def spread_price(self, d: int) -> float:
        """Return the weight p of the norm penalty; 0 if the loss itself shrinks a wide batch."""
        return 0.0

    def space(self, z: Tensor) -> Tensor:
        """Map embeddings to the space in which they are compared with the prior.

        Args:
            z: Shape ``(..., n, d)``.

        Returns:
            ``z`` itself, or unit vectors for a spherical discrepancy. Pass these to ``alignment``.
        """
        return z

    def traits(self) -> dict[str, str]:
        """Return a short label for each choice that defines this loss, such as its kernel."""
        blocks = {"block_size": f"blocks-of-{self.block_size}"} if self.block_size else {}
        return {"estimator": f"{self.estimator}-statistic"} | blocks

    def extra_repr(self) -> str:
        blocks = f", block_size={self.block_size}" if self.block_size else ""
        return f"estimator={self.estimator!r}{blocks}"

    def has_option(self, name: str) -> bool:
        return name in vars(self) or name in self._modules

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy in which the options in ``changes`` are replaced."""
        other = copy.copy(self)
        other._modules, other._parameters = dict(self._modules), dict(self._parameters)
        other._assign_options(changes)
        other._validate_options()
        return other

    def _estimate(self, samples: Tensor, task: EstimatorTask) -> Estimate:
        def get_formula(precision: Precision) -> PairFormula:
            key = samples.shape[-1], precision
            return self._get_or_create_cached(key, lambda: self._build_pair_formula(*key))

        return self._average_blocks(partial(reduce_pairs, get_formula), samples, task)

    def _average_blocks(
        self,
        estimate: Callable[[Tensor, EstimatorTask], Estimate],
        samples: Tensor,
        task: EstimatorTask,
    ) -> Estimate:
        """Apply a pairwise estimator to random blocks, or to the whole batch if it fits in one."""
        block_count = count_blocks(samples.shape[1], self.block_size)
        if block_count == 1:
            return estimate(samples, task)
        return average_random_blocks(estimate, samples, block_count, task)

    def _build_pair_formula(self, d: int, precision: Precision) -> PairFormula:
        """Build the formula whose mean over pairs is this discrepancy."""
        raise NotImplementedError

    def _get_dimension(self, samples: Tensor) -> int:
        """Return the embedding dimension d, given the output of ``_prepare_samples``."""
        return samples.shape[-1]

    def _allocate_random_buffer(self, z: Tensor, *shape: int) -> Tensor:
        """Allocate on the generator's device, in float32 so that a seed is dtype-independent."""
        device = z.device if self.generator is None else self.generator.device
        return torch.empty(shape, dtype=torch.float32, device=device)

    def _validate_options(self) -> None:
        """Raise on invalid or incompatible options. Every constructor ends with this call."""
        if self.estimator not in ("u", "v"):
            raise ValueError(f"estimator must be 'u' or 'v', got {self.estimator!r}.")
        check_count("block_size", self.block_size, minimum=2, maximum=2**40)
        if self.block_size is not None and not self._is_pairwise():
            raise ValueError(
                "`block_size` requires a pairwise discrepancy. Finite slices and Fourier features "
                "already take time linear in n, so blocks would only add noise. Omit block_size, "
                "or use a closed form: the regularizers mmd, ksd, mmd-analytic or ksd-analytic."
            )
        self._initialized = True

    def _assign_options(self, changes: dict[str, Any]) -> None:
        for name, value in changes.items():
            if not self.has_option(name):
                raise AttributeError(f"{type(self).__name__} has no option {name!r}.")
            self._modules.pop(name, None)  # a CustomPrior is a submodule, and other priors are not
            super().__setattr__(name, value)
        self._cache = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if self._initialized and is_option(name) and name not in self._parameters:
            self.replace(**{name: value})  # validate on a copy, so an error changes nothing
            self._assign_options({name: value})
        else:
            super().__setattr__(name, value)


class KernelDiscrepancy(Discrepancy):
    """Base class of the discrepancies in R^d. The kernel defaults to Gaussian."""

    stein: ClassVar[bool] = False
    sliced: ClassVar[bool] = False

    def __init__(self, *, kernel: Kernel | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.kernel = GaussianKernel() if kernel is None else kernel
        self._register_gamma()

    def kernel_at(self, d: int) -> Kernel:
        """Return the kernel with its gamma resolved to a float for dimension ``d``.

        Squared distances are about 2 d times the prior's variance, or 2 times on a slice, so the
        default gamma is inversely proportional to that. It also stands in for "median".
        """
        kernel, gamma = self.kernel, self._get_tensor_gamma()
        if gamma is not None:
            kernel = dataclasses.replace(kernel, gamma=gamma)
        unit_gamma = 0.5 if self.sliced else kernel.ksd_gamma(d) if self.stein else 1 / d
        return kernel.with_gamma(unit_gamma, self._get_typical_square(d))

    def settings(self, d: int) -> dict[str, Any]:
        settings = super().settings(d) | self.kernel_at(d).settings()
        if self._uses_median():
            settings |= {"gamma": "median", "gamma_factor": self.kernel.factor}
        return settings

    def traits(self) -> dict[str, str]:
        return {"kernel": _format_component(self.kernel, "kernel")} | super().traits()

    def extra_repr(self) -> str:
        return f"kernel={self.kernel}, {super().extra_repr()}"

    def _get_typical_square(self, d: int) -> float:
        return 1.0

    def _uses_median(self) -> bool:
        return isinstance(self.kernel.gamma, str)

    def _get_tensor_gamma(self) -> Tensor | None:
        # torch.func.functional_call replaces the module's parameter, but not the kernel's.
        gamma = self._parameters.get("gamma", self.kernel.gamma)
        return gamma if isinstance(gamma, Tensor) else None

    def _register_gamma(self) -> None:
        """List the kernel's gamma in ``parameters()``, if it is a parameter."""
        self._parameters.pop("gamma", None)
        if isinstance(gamma := getattr(self.kernel, "gamma", None), nn.Parameter):
            self._parameters["gamma"] = gamma

    def _replace_gamma(self, gamma: float | None, d: int) -> Self:
        return self.replace(kernel=dataclasses.replace(self.kernel, gamma=gamma))

    def _can_replay(self) -> bool:
        return super()._can_replay() and not self._uses_median()

    def _estimate_batches(self, samples: Tensor, task: EstimatorTask) -> Estimate:
        if not self._uses_median():
            return self._estimate(samples, task)
        d, estimates = self._get_dimension(samples), []
        for index, batch in enumerate(samples.split(1)):
            median = compute_median_squared_distance(batch[0, :, :d])
            # On a slice, squared distances are d times smaller. A collapsed batch has no scale.
            gamma = (d if self.sliced else 1) / median if 1e-30 < median < math.inf else None
            sort_keys = None if task.sort_keys is None else task.sort_keys[index, None]
            batch_task = task._replace(sort_keys=sort_keys)
            estimates.append(self._replace_gamma(gamma, d)._estimate(batch, batch_task))
        values, grads = zip(*estimates, strict=True)
        return torch.cat(values), torch.cat(grads)

    def _assign_options(self, changes: dict[str, Any]) -> None:
        super()._assign_options(changes)
        if "kernel" in changes:
            self._register_gamma()

    def _validate_options(self) -> None:
        if not isinstance(self.kernel, Kernel):
            raise TypeError(
                f"kernel must be a kernel such as IMQKernel(0.5), got {self.kernel!r}. "
                "Wrap a custom function in CustomKernel(...)."
            )
        if self.stein and self.kernel.smoothness < 1:
            raise ValueError(
                f"A KSD needs phi'(0), which is infinite for {self.kernel}: the kernel is not "
                "differentiable at x = y. Use MaternKernel with nu >= 1.5, or an MMD: the "
                "regularizers mmd or mmd-analytic."
            )
        super()._validate_options()


class Euclidean(KernelDiscrepancy):
    """Base class of the discrepancies to a prior in R^d, which defaults to Gaussian."""

    prior: Any  # a Prior, or for an unsliced KSD also a CustomPrior

    def __init__(
        self,
        *,
        kernel: Kernel | None = None,
        prior: Prior | CustomPrior | None = None,
        **options: Any,
    ) -> None:
        super().__init__(kernel=kernel, **options)
        self.prior = GaussianPrior() if prior is None else prior
        self._validate_options()

    def settings(self, d: int) -> dict[str, Any]:
        return super().settings(d) | self.prior.settings(d)

    def traits(self) -> dict[str, str]:
        traits = super().traits()
        return {
            "kernel": traits["kernel"],
            "prior": _format_component(self.prior, "prior"),
        } | traits

    def extra_repr(self) -> str:
        return f"kernel={self.kernel}, prior={self.prior}, {Discrepancy.extra_repr(self)}"

    def _get_typical_square(self, d: int) -> float:
        return self.prior.typical_square(d)

    def _validate_options(self) -> None:
        super()._validate_options()
        if not isinstance(self.prior, Prior | CustomPrior):
            raise TypeError(
                f"prior must be a prior such as GaussianPrior(1.0), got {self.prior!r}. "
                "Wrap a custom function in CustomPrior(score=...)."
            )
        self.prior.check_use(stein=self.stein, sliced=self.sliced)
        prior: Any = self.prior
        if isinstance(self.kernel, EnergyKernel) and not prior.mixing(1).has_finite_mean():
            raise ValueError(f"EnergyKernel requires a prior with a finite mean, got {prior}.")

    def _check_spectrum(self) -> None:
        """Raise at construction, not at the first call, if the spectrum cannot be sampled."""
        with suspend_transforms():  # vmap rejects even an empty random sample
            self.kernel.mixing_sample(torch.empty(0, device="cpu"), None)


def is_option(name: str) -> bool:
    """Return whether attribute ``name`` is a loss option, as opposed to nn.Module state."""
    return not name.startswith("_") and name not in ("training", "forward")


def _format_component(component: Any, kind: str) -> str:
    """Format a kernel or prior as "imq" or "student-t(nu=3)", omitting factor and floor."""
    name = vars(type(component)).get("name", type(component).__name__)
    fields = dataclasses.fields(component) if dataclasses.is_dataclass(component) else ()
    arguments = [
        f"{field.name}={'tensor' if isinstance(value, Tensor) else value}"
        for field in fields
        if field.repr
        and field.name not in ("factor", "floor")
        and (isinstance(value := getattr(component, field.name), Tensor) or value != field.default)
    ]
    name = f"{name}-{kind}" if name == "gaussian" else name
    return f"{name}({','.join(arguments)})" if arguments else name
