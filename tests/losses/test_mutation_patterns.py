"""Each pattern in tests/notebooks/mutations.py still matches the source."""

import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_each_mutation_matches_the_code_once():
    script = runpy.run_path(str(ROOT / "tests/notebooks/mutations.py"))
    assert script["find_stale_mutations"]() == []
