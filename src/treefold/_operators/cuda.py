"""What every GPU back end shares. Only a build with nvcc can import this."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from treefold._cuda import Family

FAMILY_VARIABLE = "TREEFOLD_KERNELS"
_HOPPER = (9, 0)


def family(device: torch.device, dtype: torch.dtype) -> Family:
    """Which kernels run."""
    return _family(device, dtype, os.environ.get(FAMILY_VARIABLE, ""))


@cache
def _family(device: torch.device, dtype: torch.dtype, forced: str) -> Family:
    capability = torch.cuda.get_device_capability(device)
    if forced not in ("", "sm80"):
        raise ValueError(f"{FAMILY_VARIABLE}: must be sm80 or unset, not {forced!r}")
    on_wgmma = capability == _HOPPER and dtype != torch.float32 and not forced
    return Family.sm90 if on_wgmma else Family.sm80


class Uploaded:
    """A native plan, which has `table_bytes` and `write_tables`, with its tables on a device."""

    def __init__(self, native: Any, stream: torch.cuda.Stream) -> None:
        self.native = native
        on_host = torch.empty(native.table_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        native.write_tables(on_host.data_ptr())
        self._tables = on_host.cuda(non_blocking=True)
        self._arrival = stream.record_event()
        self._streams = {stream.cuda_stream}

    def address(self, stream: torch.cuda.Stream) -> int:
        """Of the tables, which are made safe for `stream` to read."""
        # A capture may not wait for outside work, and starts only when all of that is done.
        if stream.cuda_stream not in self._streams and not torch.cuda.is_current_stream_capturing():
            stream.wait_event(self._arrival)
            self._tables.record_stream(stream)
            self._streams.add(stream.cuda_stream)
        return self._tables.data_ptr()


def uploaded(
    plans: dict[Any, Any], key: tuple[Any, ...], stream: torch.cuda.Stream, make: Callable[[], Any]
) -> Uploaded:
    """What `make()` returned for `key`, on the device of `stream`, which is the current one."""
    key = *key, stream.device_index
    if key not in plans:
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "forest: has no plan for this call yet, and a CUDA graph cannot upload one. "
                "Run the same call, and its backward pass, once before the capture."
            )
        plans[key] = Uploaded(make(), stream)
    plan: Uploaded = plans[key]
    return plan
