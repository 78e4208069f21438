"""Mutation test of the notebooks' checks: `python tests/notebooks/mutations.py`.

Each mutation changes one sign or constant in a temporary copy of the library. The notebook that
derives the formula must then fail a check; a crash does not count. Prints a Markdown table, and
exits with status 1 if a mutation survives. It takes minutes, so pytest does not run it.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
LOSSES = Path("kerjepa_core/losses")


class Mutation(NamedTuple):
    notebook: str
    formula: str
    file: str  # relative to LOSSES
    old: str
    new: str


# fmt: off
MUTATIONS = [Mutation(*fields) for fields in [
    ("01", "IMQ profile", "kernels.py", "bandwidth).add_(1.0)", "bandwidth).add_(1.001)"),
    ("01", "Radial Laplace prior", "priors.py", "(d + 1) / 2, 1)", "d / 2, 1)"),
    ("01", "Student-t score", "priors.py", "float(self.nu + d)", "float(self.nu + 1)"),
    ("02", "MMD, attraction", "mmd.py", "constant - 2 * m,", "constant - m,"),
    ("02", "MMD, gradient", "mmd.py", "-2 * m_slope", "2 * m_slope"),
    ("02", "MMD, constant", "mmd.py", "(v[:, None] + v)", "(v[:, None] + 2 * v)"),
    ("02", "U-statistic", "../engine/distributed.py", "n * (n - 1) if", "n * n if"),
    ("03", "KSD, trace term", "ksd.py", "scores_along + float(d)", "scores_along - float(d)"),
    ("03", "KSD, gradient", "ksd.py", "bracket.add_(2.0)", "bracket.add_(1.0)"),
    ("03", "KSD, IMQ derivatives", "kernels.py", "(self.beta + j)", "(self.beta + 2 * j)"),
    ("03", "KSD, custom prior", "ksd.py", "- sx @ y.mT", "+ sx @ y.mT"),
    ("04", "Sliced MMD, kernel", "sliced.py", "(u, 1), 0.5, d / 2)", "(u, 1), 0.5, (d + 1) / 2)"),
    ("04", "Sliced MMD, constant", "sliced.py", "constant(kernel, mixing, 1),",
     "constant(kernel, mixing, d),"),
    ("04", "1F1", "special.py", "GaussianKernel(1.0)", "GaussianKernel(1.001)"),
    ("05", "Sliced KSD, a sign", "sliced.py", "(u), -c * u", "(u), c * u"),
    ("05", "Sliced KSD, power of sigma", "sliced.py", "c * c / (2 * d)", "c / (2 * d)"),
    ("06", "Alignment", "objective.py", "z[:anchors].mean(0)", "z[0]"),
    ("06", "Knot scaling", "sliced.py", "2 * math.sqrt(self.kernel_at(d).bandwidth) * xi", "xi"),
    ("06", "Finite MMD, sine term", "sliced.py", "- psi, mean.sin", "- psi, 0 * mean.sin"),
    ("06", "Finite KSD, a sign", "sliced.py", "mean.sin, value=-1", "mean.sin, value=1"),
    ("06", "Random frequencies", "sliced.py", "(2 * kernel.bandwidth * g)",
     "(kernel.bandwidth * g)"),
    ("06", "Spectral MMD", "spectral.py", "[ones, ones, psi]", "[ones, ones, psi * psi]"),
    ("06", "Spectral KSD", "spectral.py", "[-omega * sin", "[omega * sin"),
    ("07", "MMD, gradient", "mmd.py", "-2 * m_slope", "-m_slope"),
    ("08", "Sphere MMD, constant", "sphere.py", "self.kappa**2 / 4", "self.kappa**2 / 2"),
    ("08", "Sphere KSD, curvature", "sphere.py", "damping = (t + 1.0) * u * 0.5,",
     "damping = (t + 1.0) * u * 0.4,"),
    ("01", "Matérn profile", "kernels.py", "4 * self.nu * self", "4.01 * self.nu * self"),
    ("02", "Two-sample MMD", "two_sample.py", "task.count_pairs(m)]", "m * m]"),
    ("18", "Block weights", "../engine/random_blocks.py", "* (size / n)", "* (small_size / n)"),
]]
# fmt: on


def find_stale_mutations() -> list[Mutation]:
    """Return the mutations whose pattern does not occur exactly once in its file."""
    return [m for m in MUTATIONS if (ROOT / LOSSES / m.file).read_text().count(m.old) != 1]


def run_notebooks(copy_root: Path, *notebooks: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "kerjepa_core", "reproduce", "--jobs", "1", "--only"]
    # Without bytecode, so that a stale .pyc cannot hide a mutation.
    environment = os.environ | {"PYTHONPATH": str(copy_root), "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.run(
        [*command, *notebooks], cwd=copy_root, env=environment, capture_output=True, text=True
    )


def find_failed_check(copy_root: Path, mutation: Mutation) -> str | None:
    """Run the notebook with this mutation, and return the first failed check's claim, if any."""
    path = copy_root / LOSSES / mutation.file
    source = path.read_text()
    path.write_text(source.replace(mutation.old, mutation.new))
    failure = re.search(
        r"^CheckFailed: (.*)", run_notebooks(copy_root, mutation.notebook).stderr, re.M
    )
    path.write_text(source)
    return failure and failure[1]


def main() -> int:
    if stale := find_stale_mutations():
        sys.exit(f"These patterns must occur exactly once in their file: {stale}")
    survivor_count = 0
    with tempfile.TemporaryDirectory() as directory:
        copy_root = Path(directory)
        for name in ("kerjepa_core", "notebooks"):
            shutil.copytree(
                ROOT / name, copy_root / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        control = run_notebooks(copy_root, *{m.notebook for m in MUTATIONS})
        if control.returncode:
            sys.exit(f"The notebooks fail without any mutation:\n{control.stderr}")
        print("| Formula | File | Original | Mutated | Notebook | First failed check |")
        print("|---|---|---|---|---|---|")
        for m in MUTATIONS:
            claim = find_failed_check(copy_root, m)
            survivor_count += claim is None
            cells = m.formula, f"`{m.file}`", f"`{m.old}`", f"`{m.new}`", m.notebook
            print(f"| {' | '.join(cells)} | {claim or 'SURVIVED'} |", flush=True)
    print(f"\n{len(MUTATIONS) - survivor_count} of {len(MUTATIONS)} mutations were detected.")
    return 1 if survivor_count else 0


if __name__ == "__main__":
    sys.exit(main())
