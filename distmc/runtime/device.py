"""Resolves `--device auto|cpu|cuda` to a local device."""

import torch

from distmc.errors import DistmcError


def should_use_gpu(device: str, gpu_count: int) -> bool:
    if device not in ("auto", "cpu", "cuda"):
        raise DistmcError(f"--device {device}: expected auto, cpu or cuda")
    if device == "cuda" and not gpu_count:
        raise DistmcError("--device cuda: no GPU was found")
    return device != "cpu" and gpu_count > 0


def select_device(device: str) -> torch.device:
    """Return the CPU or the current GPU, with its index: each thread has its own current GPU."""
    if not should_use_gpu(device, torch.cuda.device_count()):
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
