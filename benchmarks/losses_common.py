"""Timing and result files shared by the loss benchmarks."""

import argparse
import json
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

RESULTS_DIRECTORY = Path(__file__).parent / "results"


def build_parser(description: str | None) -> argparse.ArgumentParser:
    argument_parser = argparse.ArgumentParser(description=description)
    argument_parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    argument_parser.add_argument(
        "--out", type=Path, default=RESULTS_DIRECTORY, help="output directory"
    )
    return argument_parser


def sample_embeddings(views: int, n: int, d: int, device: str) -> Tensor:
    generator = torch.Generator(device).manual_seed(n + d)
    return torch.randn(views, n, d, generator=generator, device=device, requires_grad=True)


def measure_ms(loss: Callable[[Tensor], Tensor], z: Tensor, calls: int = 1) -> float:
    """Return the ms per forward and backward pass: thread CPU time, or synchronized wall time."""

    def get_time() -> float:
        if z.is_cpu:
            return time.thread_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    start = get_time()
    for _ in range(calls):
        z.grad = None
        loss(z).backward()
    return 1e3 * (get_time() - start) / calls


def measure_interleaved(
    losses: dict[str, Callable], z: Tensor, rounds: int = 7
) -> dict[str, float]:
    """Return each loss's median ms. Measurements are interleaved, so load affects all equally."""
    calls = {}
    for name, loss in losses.items():
        calls[name] = max(1, min(20, int(20 / min(measure_ms(loss, z) for _ in range(3)))))
    timings = [{k: measure_ms(f, z, calls[k]) for k, f in losses.items()} for _ in range(rounds)]
    return {name: round(statistics.median(ms[name] for ms in timings), 3) for name in losses}


def describe_hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((x.split(": ")[1] for x in lines if "model name" in x), platform.processor())
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, one thread"


def save_record(
    name: str, args: argparse.Namespace, protocol: str, results: list[dict], **metadata: Any
) -> None:
    """Write ``losses_NAME_DEVICE.json``, with one measurement per line."""
    header = {"hardware": describe_hardware(args.device), "torch": torch.__version__, **metadata}
    head = json.dumps(header | {"protocol": " ".join(protocol.split())}, indent=1)[:-2]
    body = ",\n".join(f"  {json.dumps(row)}" for row in results)
    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / f"losses_{name}_{args.device}.json"
    path.write_text(f'{head},\n "rows": [\n{body}\n ]\n}}\n')
