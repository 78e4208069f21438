"""Tests of multivariate normality and of fit to a prior, with Monte Carlo p-values."""

from kerjepa_core.normality.affine_invariant import (
    bhep,
    cf_mgf,
    cf_mgf_simplified,
    henze_visagie,
    henze_zirkler,
    mardia_kurtosis,
    mardia_skewness,
    mgf,
    mori_rohatgi_szekely_skewness,
)
from kerjepa_core.normality.montecarlo import NoPowerError
from kerjepa_core.normality.prior_fit import goodness_of_fit
from kerjepa_core.normality.result import Result

__all__ = [
    "NoPowerError",
    "Result",
    "bhep",
    "cf_mgf",
    "cf_mgf_simplified",
    "goodness_of_fit",
    "henze_visagie",
    "henze_zirkler",
    "mardia_kurtosis",
    "mardia_skewness",
    "mgf",
    "mori_rohatgi_szekely_skewness",
]
