"""The result of a hypothesis test."""

from collections.abc import Callable, Iterator
from functools import cached_property

from torch import Tensor


class Result:
    """A statistic and its p-value, which unpack as SciPy's results do.

    Attributes:
        statistic: The value, as a float.
        tensor: The same value as a 0-d tensor, differentiable if the sample was.
        pvalue: Simulated when first read. At least ``1 / (draws + 1)``. Reading it raises
            ``NoPowerError`` if the statistic is constant to rounding error.
        draws: The number of null samples that ``pvalue`` is computed from.
    """

    def __init__(self, name: str, tensor: Tensor, draws: int, pvalue: Callable[[], float]) -> None:
        self.name, self.tensor, self.draws = name, tensor, draws
        self._compute_pvalue = pvalue
        self.statistic = float(tensor.detach())

    @cached_property
    def pvalue(self) -> float:
        return self._compute_pvalue()

    def __getitem__(self, index: int) -> float:
        return getattr(self, ("statistic", "pvalue")[index])

    def __iter__(self) -> Iterator[float]:
        yield self.statistic
        yield self.pvalue

    def __repr__(self) -> str:
        # Printing a result must not start a simulation.
        pvalue = f"{self.pvalue:.4g}" if "pvalue" in vars(self) else "<simulated when read>"
        return f"{self.name}(statistic={self.statistic:.7g}, pvalue={pvalue})"
