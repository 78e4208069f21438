import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from kerjepa_core.data import cache, load_dataset, load_images


@pytest.fixture
def decode_calls(monkeypatch):
    calls, decode = [], cache.decode_image
    monkeypatch.setattr(cache, "decode_image", lambda *a, **k: calls.append(1) or decode(*a, **k))
    return calls


def load_colours(root):
    split = load_dataset(root, size=8).train
    return dict(zip(split.names, map(tuple, split.images[:, :, 0, 0]), strict=True))


def start_loader_process(root, before="", after=""):
    code = (
        "import os, sys\nfrom kerjepa_core.data import cache, load_dataset\n"
        f"{before}\ndataset = load_dataset(sys.argv[1], size=160)\n{after}"
    )
    return subprocess.Popen([sys.executable, "-c", code, root], stdout=subprocess.PIPE, text=True)


def test_only_new_and_changed_files_are_decoded(
    write_tree, get_colour, decode_calls, cache_directory
):
    root = write_tree("x/")
    expected = load_colours(root)
    assert load_colours(root) == expected and len(decode_calls) == 10
    (root / "x/3.png").unlink()
    del expected["x/3.png"]
    assert load_colours(root) == expected and len(decode_calls) == 10
    write_tree("x/0a.png")
    assert (
        load_colours(root) == expected | {"x/0a.png": get_colour("x/0a.png")}
        and len(decode_calls) == 11
    )
    assert len(list(cache_directory.rglob("*.npy"))) == 1


def test_an_edit_with_equal_size_and_mtime_invalidates_only_new_loads(tmp_path):
    (root := tmp_path / "x").mkdir()
    Image.new("RGB", (8, 8), (1, 2, 3)).save(root / "a.bmp")
    running, before = load_dataset(root, size=8), (root / "a.bmp").stat()
    time.sleep(0.02)  # one tick of the file system's clock
    Image.new("RGB", (8, 8), (4, 5, 6)).save(root / "a.bmp")
    os.utime(root / "a.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load_colours(root) == {"a.bmp": (4, 5, 6)}
    assert tuple(running.train.read([0])[0, :, 0, 0]) == (1, 2, 3)
    assert tuple(running.train.images[0, :, 0, 0]) == (1, 2, 3)


@pytest.mark.slow
def test_worker_processes_and_threads_give_equal_pixels(
    write_tree, get_colour, decode_calls, monkeypatch
):
    monkeypatch.setattr(cache, "MIN_IMAGES_FOR_PROCESSES", 5)
    monkeypatch.setattr(cache.joblib, "cpu_count", lambda: 3)
    assert load_colours(write_tree("x/")) == {
        f"x/{i}.png": get_colour(f"x/{i}.png") for i in range(10)
    }
    assert not decode_calls  # none in this process


def test_embedding_and_training_share_one_cache(write_tree, decode_calls):
    root = write_tree("train/a/", "train/b/", "extra/")
    for _ in range(2):
        load_dataset(root, size=8)
        load_images(root, size=8)
    assert len(decode_calls) == 30


@pytest.mark.parametrize("length", [0, 5, 200, -3])
@pytest.mark.parametrize("pattern", ["*.npy", "*.json"])
def test_a_truncated_cache_is_rebuilt(write_tree, cache_directory, pattern, length):
    root = write_tree("x/")
    expected = load_colours(root)
    (file,) = cache_directory.rglob(pattern)
    file.write_bytes(file.read_bytes()[:length])
    assert load_colours(root) == expected


@pytest.mark.slow
def test_a_process_killed_while_decoding_leaves_no_cache(write_tree, cache_directory):
    root = write_tree("x/")
    process = start_loader_process(root, "os.fsync = lambda _: os.kill(os.getpid(), 9)")
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert [file.name[0] for file in cache_directory.rglob("*.npy")] == ["."]
    assert len(load_dataset(root, size=160).train) == 10
    assert not list(cache_directory.rglob(".*"))


def test_the_cache_is_a_numpy_array_with_a_json_index(write_tree, get_colour, cache_directory):
    load_dataset(write_tree("x/"), size=8)
    (index_path,) = cache_directory.rglob("*.json")
    index = json.loads(index_path.read_text())
    array = np.load(index_path.with_name(index["array"]))
    assert array.shape == (10, 3, 8, 8)
    for name, (array_index, *_) in index["entries"].items():
        assert tuple(array[array_index, :, 0, 0]) == get_colour(name)


def test_a_full_disk_keeps_the_previous_cache_and_marks_no_image_broken(
    write_tree, cache_directory, monkeypatch
):
    root = write_tree("x/")
    load_colours(root)
    before = {file: file.read_bytes() for file in cache_directory.rglob("*.npy")}
    write_tree("x/new.png")

    def raise_disk_full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache, "_write_pixels", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        load_dataset(root, size=8, skip_broken=True)
    assert {file: file.read_bytes() for file in cache_directory.rglob("*.npy")} == before
    usage = shutil.disk_usage(root)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="KERJEPA_CACHE"):
        load_dataset(root, size=8)


@pytest.mark.slow
def test_concurrent_processes_decode_each_image_once(write_tree):
    root = write_tree("x/")
    slow = (
        "import time; calls, decode = [], cache.decode_image\n"
        "cache.decode_image = lambda *a, **k: calls.append(time.sleep(0.05)) or decode(*a, **k)"
    )
    report = "print(len(calls), dataset.train.images.sum())"
    processes = [start_loader_process(root, slow, report) for _ in range(3)]
    results = np.array([process.communicate()[0].split() for process in processes], int)
    assert sorted(results[:, 0]) == [0, 0, 10]
    assert set(results[:, 1]) == {load_dataset(root, size=160).train.images.sum()}


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's peak memory")
def test_decoding_and_streaming_do_not_hold_the_set_in_memory(write_tree):
    root = write_tree("0.png")
    for i in range(1, 2000):  # 154 MB once decoded
        (root / f"{i}.png").hardlink_to(root / "0.png")
    before = (
        "cache.joblib.cpu_count = lambda: 2\n"
        "peak = lambda: int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])\n"
        "start = peak()"
    )
    after = (
        "for i in range(0, 2000, 50): dataset.train.read(range(i, i + 50))\nprint(peak() - start)"
    )
    assert int(start_loader_process(root, before, after).communicate()[0]) < 40_000  # kB
