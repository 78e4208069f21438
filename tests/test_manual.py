"""Every command and example of the manual and the notebooks runs, in the order of its page.

Twenty small images replace the user's photos and Imagenette, and a local model replaces a download.
Training is limited to one step, and a sweep to its dry run. `reproduce` selects its notebooks and
leaves their execution to nbval. Make targets and benchmark scripts are only checked to exist.
"""

import re
import shlex
import subprocess
import sys
import tomllib

import numpy as np
import pytest
import timm
from PIL import Image

from kerjepa_core import notebooks, paths
from kerjepa_core.cli import main

ROOT = paths.get_paper_directory()
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES += notebooks.find_scripts()
PYTHON_TESTED_ELSEWHERE = {"losses.md"}  # tests/losses/test_recipes.py runs its Python

# A fenced block, or a whole command in running text: one with arguments and no PLACEHOLDER.
EXAMPLE = re.compile(
    r"```(\w*)\n(.*?)```|`((?:kerjepa \w+|papermill|make|python|mkdir) [^`]+)`", re.S
)
SHELL_ONLY = re.compile(r"(pip|source|export|trap|wait|first=\S+) ")


def extract_examples(page):
    """Yield (language, source) for each runnable example of a page or notebook."""
    text = page.read_text("utf-8")
    if page.suffix == ".py":
        cells = notebooks.read_script(page).cells
        text = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    for language, block, inline in EXAMPLE.findall(text):
        if inline and not re.search(r"\b[A-Z]{2,}\b|--help", inline):
            yield "sh", inline.replace("\n", " ")
        elif language in ("sh", "bash", "toml") or (
            language == "python" and page.name not in PYTHON_TESTED_ELSEWHERE
        ):
            yield language, block


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """Write the images, the dataset cache and the pretrained model that the examples read."""
    root, rng = tmp_path_factory.mktemp("home"), np.random.default_rng(0)
    for index in range(20):
        class_directory = root / "photos" / ("train" if index < 12 else "val") / "ab"[index % 2]
        class_directory.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize((32, 32))
        image.save(class_directory / f"{index}.png")
    image.save(root / "photo.jpg")
    (root / "cache").mkdir()
    (root / "cache/imagenette2-160").symlink_to(root / "photos")
    model = timm.create_model("test_resnet")
    timm.models._hub.save_for_hf(model, root / "model", safe_serialization=True)
    return root


@pytest.fixture
def run_shell_line(input_directory, tmp_path, monkeypatch):
    """Return a function that runs one shell line in a temporary copy of the repository's root."""
    for name in ("notebooks", "sweeps"):
        (tmp_path / name).symlink_to(ROOT / name)
    for name in ("photos", "photo.jpg"):
        (tmp_path / name).symlink_to(input_directory / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERJEPA_CACHE", str(input_directory / "cache"))
    monkeypatch.setenv("KERJEPA_FIGURES", str(tmp_path / "figures"))
    monkeypatch.setattr(
        notebooks, "execute_script", lambda s, *_: notebooks.ExecutionResult(s.stem, 0, None)
    )
    substitutions = {
        r"~/photos|/shared/(photos|imagenette2-160)|data/(imagenette|fashion)[\w-]+": "photos",
        r"/shared/": "shared/",
        r"--preset paper": "--preset paper --image-size 32",
        r"resnet18\.a1_in1k": f"local-dir:{input_directory / 'model'}",
        r"\$SLURM_ARRAY_TASK_ID/\$SLURM_ARRAY_TASK_COUNT": "0/8",
        r"^(srun \S+ )?torchrun .*-m kerjepa_core": "kerjepa",  # tests/training/test_torchrun.py
        r" &$": "",
    }

    def run_line(line):
        for pattern, replacement in substitutions.items():
            line = re.sub(pattern, replacement, line)
        words = shlex.split(line, comments=True)
        while words and re.fullmatch(r"[A-Z_0-9]+=.*", words[0]):
            name, _, value = words.pop(0).partition("=")
            if name.startswith("KERJEPA"):
                monkeypatch.setenv(name, value)
        if words and not SHELL_ONLY.match(line):
            run_command(words)

    return run_line


def run_command(words):
    match words:
        case ["kerjepa", "train", *rest]:
            length_limit = ["--minutes", "1e-5"] if "--minutes" in rest else ["--steps", "1"]
            assert main(["train", *rest, *length_limit]) == 0
        case ["kerjepa", "sweep", *rest]:
            assert main(["sweep", *rest, "--dry-run"]) == 0
        case ["kerjepa", *rest]:
            assert main(rest) == 0
        case ["papermill", notebook, *_]:
            if "09_" in notebook:
                words += ["-p", "steps", "1", "-p", "image_size", "32"]
            subprocess.run([sys.executable, "-m", *words], check=True, capture_output=True)
        case ["make", *_]:
            subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
        case ["python", script, *_]:
            assert (ROOT / script).is_file()
        case ["mkdir", *_]:
            subprocess.run(words, check=True)
        case _:
            pytest.fail(f"run_command has no case for {words}.")


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if any(extract_examples(p))], ids=lambda page: page.name
)
def test_page_examples_run(page, run_shell_line, tmp_path):
    namespace = {}
    for language, text in extract_examples(page):
        if file_header := re.match(r"# (\w[\w-]*\.(py|toml))\n", text):
            (tmp_path / file_header[1]).write_text(text)
        elif language == "toml":
            tomllib.loads(text)
        elif language != "python":
            subprocess.run(["bash", "-n"], input=text, text=True, check=True)
            for line in re.split(r"\n| && ", text.replace("\\\n", " ")):
                run_shell_line(line.strip())
        else:
            exec(text, namespace)
