"""The GPU and the thread count of each worker."""

import os

import torch

MAX_WORKERS = 256


def get_worker_environments(workers: int, gpus: str | None = None) -> list[dict[str, str]]:
    """Assign each worker a GPU and an equal fraction of the CPU threads.

    Args:
        workers: The number of workers on each GPU or, without a GPU, in total.
        gpus: Indices among the visible GPUs, as in ``"0,2"``. The default is all of them.

    Returns:
        For each worker, its ``OMP_NUM_THREADS`` and, with GPUs, ``CUDA_VISIBLE_DEVICES``.
    """
    if not 1 <= workers <= MAX_WORKERS:
        raise ValueError(f"--workers must be from 1 to {MAX_WORKERS}, got {workers}.")
    indices = [str(index) for index in range(torch.cuda.device_count())]
    # A scheduler may have restricted the visible GPUs already, by index or by UUID.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(indices)).split(",")
    selected = indices if gpus is None else list(dict.fromkeys(map(str.strip, gpus.split(","))))
    if not set(selected) <= set(indices):
        raise ValueError(f"--gpus {gpus}: the visible GPUs are {', '.join(indices) or 'none'}.")
    devices = [{"CUDA_VISIBLE_DEVICES": visible[int(index)].strip()} for index in selected] or [{}]
    thread_count = max(1, torch.get_num_threads() // (workers * len(devices)))
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(thread_count))}
    return [device | threads for device in devices * workers]
