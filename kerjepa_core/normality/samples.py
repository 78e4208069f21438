"""Convert and validate input samples, and standardize them."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor


def to_sample(x: Any) -> Tensor:
    """Convert a test's input to a validated tensor.

    Args:
        x: An array, tensor, data frame or nested list of shape ``(n, d)``, with n >= 2.

    Returns:
        A finite float32 or float64 tensor of shape ``(n, d)``.
    """
    x = to_float_tensor(x)
    check_shape(tuple(x.shape))
    check_finite(x)
    return x


def to_float_tensor(x: Any) -> Tensor:
    """Convert real numbers to a floating-point tensor.

    Args:
        x: An array, tensor, data frame or nested list.

    Returns:
        A tensor of the same shape: float32 for floats of up to 32 bits, and otherwise float64.
    """
    if not isinstance(x, Tensor):
        return torch.from_numpy(_to_float_array(x))
    if x.is_mps:  # MPS has no float64
        x = x.cpu()
    if x.is_complex():
        raise ValueError(f"Expected real numbers, got {x.dtype}.")
    return x if x.dtype == torch.float64 else x.float() if x.is_floating_point() else x.double()


def check_shape(shape: tuple[int, ...]) -> None:
    """Raise unless ``shape`` is ``(n, d)`` with n >= 2 and d >= 1."""
    if len(shape) != 2 or shape[0] < 2 or shape[1] < 1:
        advice = {
            1: " For a single variable, pass x[:, None].",
            3: " Pass one view, x[0]: views of an image are not independent samples.",
        }
        raise ValueError(
            f"Expected a sample of shape (n, d) with n >= 2, got {shape}."
            + advice.get(len(shape), "")
        )


def check_finite(x: Tensor, row_offset: int = 0) -> None:
    """Raise on the first non-finite entry of ``(n, d)``, adding ``row_offset`` to its row index."""
    if not torch.stack(x.aminmax()).isfinite().all():  # NaN propagates through min and max
        row, column = (~x.isfinite()).nonzero()[0].tolist()
        problem = "NaN (a missing value)" if x[row, column].isnan() else "an infinite value"
        raise ValueError(
            f"The sample holds {problem} at row {row_offset + row}, column {column}, counting "
            "from 0. Drop or repair the rows that are not finite."
        )


def _to_float_array(x: Any) -> np.ndarray:
    if hasattr(x, "select_dtypes"):  # pandas
        non_numeric = x.select_dtypes(exclude=["number", "bool"]).columns.tolist()
        if non_numeric:
            raise ValueError(f"The columns {non_numeric} are not numeric. Drop them first.")
        x = x.to_numpy(np.float32 if (x.dtypes == np.float32).all() else float, na_value=np.nan)
    array = np.ma.asanyarray(x)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"Expected real numbers, got an array of {array.dtype}.")
    # Keep float32, because `check_covariance` takes its tolerance from the dtype.
    is_single = array.dtype.kind == "f" and array.dtype.itemsize <= 4
    array = array.astype(np.float32 if is_single else np.float64, copy=False).filled(np.nan)
    return np.require(array, requirements=["C", "W", "E"])


def compute_residuals(x: Tensor) -> Tensor:
    """Whiten a sample: Y = S^(-1/2) (X - mean), up to a rotation, with the covariance S over n.

    QR never forms S, so columns in very different units lose no precision.

    Args:
        x: Samples of shape ``(..., n, d)``, with n > d.

    Returns:
        The float64 residuals Y, of the same shape.
    """
    x = x.double()
    return math.sqrt(x.shape[-2]) * torch.linalg.qr(x - x.mean(-2, keepdim=True)).Q


def check_covariance(x: Tensor) -> None:
    """Raise if the covariance of an ``(n, d)`` sample is singular to within rounding error."""
    n, d = x.shape
    if n <= d:
        raise ValueError(
            f"Standardizing needs more rows than columns (n > d), got n = {n}, d = {d}. "
            "kj.diagnose and kj.normality.goodness_of_fit work with n <= d."
        )
    eps = torch.finfo(x.dtype).eps
    x = x.detach().double()
    r = torch.linalg.qr(x - x.mean(0), mode="r").R.abs()
    # |R_jj| is the residual norm of column j given the earlier columns. The tolerance covers the
    # rounding error of the input (scaled by its median, which is robust to outliers) and of QR.
    median_magnitude = x[:: max(1, n // 64)].abs().median(0).values
    tolerance = eps * math.sqrt(n) * median_magnitude + torch.finfo(r.dtype).eps * r.amax(0)
    dependent = (r.diagonal() <= 16 * math.sqrt(d) * tolerance).nonzero()
    if len(dependent):
        raise ValueError(
            f"The covariance is singular: to within rounding, column {int(dependent[0])} (counting "
            "from 0) is constant or a linear function of the columns before it. Drop it, or "
            "use kj.diagnose, which accepts low rank."
        )
