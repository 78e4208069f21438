"""Reading sweep files, and the files that the project ships."""

import re
from pathlib import Path

import pytest

import kerjepa_core as kj
from kerjepa_core.storage.collection import FinishedRun, find_runs
from kerjepa_core.sweep import devices
from kerjepa_core.sweep.cost import estimate_training_times
from kerjepa_core.sweep.plan import read_sweeps, select_shard

ROOT = Path(__file__).parents[2]
HEADER = 'preset = "demo"\n'


@pytest.fixture
def read_jobs(tmp_path):
    def read(text, encoding="utf-8", **options):
        (tmp_path / "s.toml").write_bytes(text.encode(encoding))
        return read_sweeps([tmp_path / "s.toml"], Path("out"), **options)

    return read


def read_project_sweep(name):
    return read_sweeps([ROOT / "sweeps" / f"{name}.toml"], Path("out"))


def test_lists_are_axes_and_the_seed_is_the_outermost_loop(read_jobs):
    jobs = read_jobs(HEADER + 'regularizer = ["mmd", "ksd"]\nseed = [0, 1]')
    names = ["mmd_seed-0", "ksd_seed-0", "mmd_seed-1", "ksd_seed-1"]
    assert [job.directory for job in jobs] == [Path("out/s", name) for name in names]
    assert [job.config.regularizer for job in jobs] == ["mmd", "ksd"] * 2


def test_grids_and_named_runs_replace_common_settings(read_jobs):
    text = (
        "lr = 0.1\n[[grid]]\ndim = [4, 8]\n[[grid]]\nlr = 5e-4\n[run.baseline]\n[run.hot]\nlr = 1"
    )
    assert {job.directory.name: job.config.lr for job in read_jobs(HEADER + text)} == {
        "dim-4": 0.1,
        "dim-8": 0.1,
        "lr-0.0005": 5e-4,
        "baseline": 0.1,
        "hot": 1,
    }


def test_extending_a_list_renames_no_run(read_jobs):
    before = read_jobs(HEADER + "seed = [0]\nlr = [1]")
    assert before[0] in read_jobs(HEADER + "lr = [2, 1.0]\nseed = [0, 1]")


def test_overlapping_grids_train_a_run_once(read_jobs):
    assert len(read_jobs(HEADER + "[[grid]]\ndim = [4, 8]\n[[grid]]\ndim = [8, 16]")) == 3


def test_data_is_replaced_everywhere(read_jobs):
    jobs = read_jobs(HEADER + '[run.a]\ndata = "x"\n[run.b]', data="mine")
    assert [job.config.data for job in jobs] == ["mine", "mine"]


def test_a_value_cannot_escape_the_sweep_directory(read_jobs):
    (job,) = read_jobs(HEADER + 'data = ["../../photos"]')
    assert job.directory.parent == Path("out/s")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_bom_crlf_and_quoted_values_give_the_same_jobs(read_jobs, encoding):
    clean = read_jobs(HEADER + 'data = "données"\n[run."été"]\nlr = 0.0005\nholdout = false')
    typed = "# Expérience\r\npreset='demo'  # vite\r\n\r\n\tdata = 'données'\r\n[run.'été']\r\n"
    assert read_jobs(typed + 'lr = "5e-4"\r\nholdout = "false"\r\n', encoding) == clean


@pytest.mark.parametrize(
    "text, message",
    [
        ("epoch = 3", "'epoch'. Did you mean 'epochs'"),
        ("[grids]\nlr = [1]", "'grids'. Did you mean 'grid'"),
        ("[[grid]]\nsed = [1]", "'sed'. Did you mean 'seed'"),
        ("lr = [0.1, -1]", "lr: .* got -1"),
        ("lr = []", "lr: an empty list"),
        ("lr = 0,1", "line 2.*lr = 0,1"),
        ("lr = 1\nlr = 2", "lr = 2"),
        ("regularizer = ksd", "regularizer = ksd"),
        ('regularizer = ["mmd", "ksd_imq"]', "Did you mean 'ksd-imq'"),
        ('regularizer = "mmd"\nslices = [16]', "slices"),
        pytest.param('backbone = "vit_smal_patch8_224"', "backbone", marks=pytest.mark.slow),
        ('device = "cuda:1"', "--gpus"),
        ("grid = 3", "grid: "),
        ("[run]\nlr = 1", "run: "),
        ('[run."../up"]', "run.../up"),
        ("[run.a]\n[run.A]\nlr = 1", "both named"),
        (
            "\n".join(f"{key} = {list(range(1, 99))}" for key in ("seed", "dim", "lr")),
            "941,192 runs",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_an_error_names_the_file_and_key(read_jobs, text, message):
    with pytest.raises(ValueError, match=rf"s\.toml: .*{message}"):
        read_jobs(HEADER + text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_an_encoding_other_than_utf8_is_rejected(read_jobs, encoding):
    with pytest.raises(ValueError, match="must be UTF-8"):
        read_jobs(HEADER + "# été", encoding)


@pytest.mark.parametrize("count", [1, 4, 40])
def test_shards_cover_each_run_once(count):
    jobs = read_project_sweep("small-table")
    shards = [select_shard(jobs, f"{index}/{count}") for index in range(count)]
    assert sorted(job.name for shard in shards for job in shard) == sorted(j.name for j in jobs)
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


@pytest.mark.parametrize("shard", ["4/4", "0/0", "-1/4", "2", "/4"])
def test_a_shard_out_of_range_is_rejected(shard):
    with pytest.raises(ValueError, match="--shard"):
        select_shard([], shard)


def test_workers_are_distributed_over_the_visible_gpus(monkeypatch):
    monkeypatch.setattr(devices.torch.cuda, "device_count", lambda: 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    assert [env["CUDA_VISIBLE_DEVICES"] for env in devices.get_worker_environments(2)] == list(
        "457457"
    )
    assert [
        env["CUDA_VISIBLE_DEVICES"] for env in devices.get_worker_environments(1, "2, 0")
    ] == list("74")
    with pytest.raises(ValueError, match="visible GPUs are 0, 1, 2"):
        devices.get_worker_environments(1, "3")


def test_the_estimate_scales_a_measured_epoch_or_is_unknown(read_jobs):
    jobs = read_jobs(HEADER + "[run.a]\nepochs = 7\n[run.b]\nminutes = 2\n[run.c]\nimage_size = 16")
    config = jobs[0].config.model_dump() | {"dataset": {"train": 1000}}
    summary = {"epochs": 4, "train_seconds": 10, "device": "GPU"}
    finished_run = FinishedRun("old", config, [], summary, [], {})
    assert [seconds for seconds, _ in estimate_training_times(jobs, [finished_run])] == [
        17.5,
        120,
        None,
    ]


@pytest.mark.parametrize("file", sorted((ROOT / "sweeps").glob("*.toml")), ids=lambda f: f.stem)
@pytest.mark.slow
def test_every_project_sweep_is_valid_and_searches_use_the_holdout(file):
    jobs = read_project_sweep(file.stem)
    assert all(job.config.holdout for job in jobs) or not re.search("search|levers", file.stem)
    assert jobs


@pytest.mark.parametrize("preset, horizons", [("paper", (100, 300, 800)), ("small", (3, 9, 24))])
@pytest.mark.slow
def test_the_project_sweeps_match_the_papers_experiments(preset, horizons):
    table = [job.config.regularizer for job in read_project_sweep(f"{preset}-table")]
    assert table[:11] == list(kj.REGULARIZERS)
    losses = [(name, r) for name in ("lejepa", "ksd-finite") for r in (16, 128, 1024)]
    losses += [("mmd-analytic", None), ("ksd-analytic", None)]
    configs = [job.config for job in read_project_sweep(f"{preset}-stability")]
    assert {(c.regularizer, c.slices, c.dim, c.epochs) for c in configs} == {
        (*loss, dim, epochs) for loss in losses for dim in (16, 128, 1024) for epochs in horizons
    }


@pytest.mark.parametrize("name", ["paper-table", "paper-stability", "paper-search"])
@pytest.mark.slow
def test_the_stated_gpu_hours_follow_from_the_committed_runs(name):
    seconds = [
        cost
        for cost, _ in estimate_training_times(
            read_project_sweep(name), find_runs(ROOT / "runs")[0]
        )
    ]
    stated = re.search(r"about (\d+) GPU hours", (ROOT / "sweeps" / f"{name}.toml").read_text())
    assert int(stated[1]) == pytest.approx(sum(seconds) / 3600, rel=0.15)
