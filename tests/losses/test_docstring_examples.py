"""The examples in the API reference of the losses run, and print what they show."""

import doctest
import importlib
import pkgutil

import pytest
import torch

import kerjepa_core as kj
from kerjepa_core import losses


@pytest.mark.slow
def test_docstring_examples_run():
    results = [
        doctest.testmod(importlib.import_module(module.name), globs={"kj": kj, "torch": torch})
        for module in pkgutil.iter_modules(losses.__path__, "kerjepa_core.losses.")
    ]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
