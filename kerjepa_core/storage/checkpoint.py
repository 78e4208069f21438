"""Weights and optimizer state as safetensors files, which hold no code."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as serialize
from torch import Tensor, nn

from kerjepa_core.files import write_atomically
from kerjepa_core.storage.records import FORMAT_VERSION, check_format


class Checkpoint(NamedTuple):
    """Named tensors, and JSON-serializable state that is stored in the file's header."""

    tensors: dict[str, Tensor]
    state: dict[str, Any]


def save_checkpoint(path: Path, content: Checkpoint) -> None:
    """Write ``content`` atomically: a failure leaves an earlier file at ``path`` intact."""
    tensors = copy_contiguous_to_cpu(content.tensors)
    header = {"kerjepa": json.dumps({"format_version": FORMAT_VERSION, "state": content.state})}
    try:
        with write_atomically(path) as temporary:
            temporary.write_bytes(serialize(tensors, header))
    except OSError as error:
        raise OSError(
            f"Could not write {path}: {error.strerror or error}. Earlier checkpoints are intact: "
            "correct that, and repeat the command to resume."
        ) from error


def save_weights(path: Path, model: nn.Module) -> None:
    save_checkpoint(path, Checkpoint(model.state_dict(), {}))


def copy_contiguous_to_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous CPU copies: safetensors rejects shared and channels-last tensors."""
    return {k: v.cpu().clone(memory_format=torch.contiguous_format) for k, v in tensors.items()}


def load_checkpoint(path: Path) -> Checkpoint:
    """Read a file of any released format. Raise ValueError if it is damaged or newer."""
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("kerjepa", "{}"))
            check_format(header.get("format_version"), path)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return Checkpoint(tensors, header["state"])
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}.") from None


def flatten_state(model: nn.Module, optimizers: list[torch.optim.Optimizer]) -> dict[str, Tensor]:
    """Return the model's tensors as model/NAME, and the optimizers' as OPTIMIZER/INDEX/SLOT."""
    tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for optimizer_index, optimizer in enumerate(optimizers):
        for index, slots in optimizer.state_dict()["state"].items():
            tensors |= {
                f"{optimizer_index}/{index}/{slot}": tensor for slot, tensor in slots.items()
            }
    return tensors


def restore_state(
    tensors: dict[str, Tensor], model: nn.Module, optimizers: list[torch.optim.Optimizer]
) -> None:
    """Load the result of `flatten_state` into ``model`` and ``optimizers``."""
    model.load_state_dict(select_by_prefix("model/", tensors))
    for optimizer_index, optimizer in enumerate(optimizers):
        state: dict[int, dict[str, Tensor]] = {}
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        for name, tensor in select_by_prefix(f"{optimizer_index}/", tensors).items():
            index, slot = name.split("/")
            # Fused optimizers require the state to have its weight's memory layout.
            template = tensor if slot == "step" else weights[int(index)]
            state.setdefault(int(index), {})[slot] = torch.empty_like(template).copy_(tensor)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def select_by_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose names start with ``prefix``, without it."""
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
