"""Host-to-device transfer of batches, and the memory budget of the device cache."""

from collections.abc import Hashable

import torch

from distmc.models.batch import list_tensors, move_to_device


def get_free_bytes(device: torch.device) -> int:
    """Return a GPU's free memory, or 0 for the CPU, where the OS page cache holds the shards."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


class DeviceMemory:
    """Uploads on a separate CUDA stream, and admits uploads to a cache of up to `cache_bytes`.

    Nothing is evicted from the cache: access is cyclic, so the oldest entry is the next one needed.
    """

    def __init__(self, device: torch.device, cache_bytes: float) -> None:
        self._device, self._free_bytes, self._cached_keys = device, cache_bytes, set[Hashable]()
        self._copy_stream: torch.cuda.Stream | None = None
        if device.type == "cuda":
            self._copy_stream = torch.cuda.Stream(device)
            self._compute_stream = torch.cuda.current_stream(device)

    def upload_tensors[Value](self, value: Value) -> Value:
        """Copy the tensors of `value` through pinned memory. Blocks only the calling thread."""
        if self._copy_stream is None:
            return move_to_device(value, self._device)
        with torch.cuda.stream(self._copy_stream):
            value = move_to_device(value, self._device)
        self._copy_stream.synchronize()
        for tensor in list_tensors(value):
            tensor.record_stream(self._compute_stream)
        return value

    def reserve_cache(self, key: Hashable, value: object) -> bool:
        """Reserve cache space for `value`, once per `key`, and return whether it fits."""
        if key not in self._cached_keys:
            byte_count = sum(tensor.nbytes for tensor in list_tensors(value))
            if byte_count > self._free_bytes:
                return False
            self._cached_keys.add(key)
            self._free_bytes -= byte_count
        return True
