"""The GPU's properties that kernel launchers need."""

from typing import Any, NamedTuple

import torch

from headrace.ops.cuda.hopper import nvrtc

SMALLEST_DOT = 16  # tl.dot takes no smaller side


class Gpu(NamedTuple):
    device: torch.device
    num_sms: int
    shared_bytes: int  # the most that a program may have
    hopper: bool  # or later: PDL, and tensor cores that read shared memory directly
    tma: bool  # it copies whole tiles by descriptor, and has the shared memory for large ones
    name: str = "interpreter"
    wgmma: bool = False  # it is an sm_90, and the kernels in `hopper` can be compiled for it
    amd: bool = False
    blackwell: bool = False  # or later

    @property
    def most_warps(self) -> int:
        """A program has at most 1,024 threads, and AMD's warps may have 64."""
        return 16 if self.amd else 32

    @property
    def pdl(self) -> dict[str, Any]:
        """The launch options of a kernel that calls `pdl_wait`."""
        return {"USE_PDL": True, "launch_pdl": True} if self.hopper else {"USE_PDL": False}


def describe(device: torch.device) -> Gpu:
    if device.type != "cuda":  # Triton's interpreter
        return Gpu(device, num_sms=8, shared_bytes=96 << 10, hopper=False, tma=True)
    properties = torch.cuda.get_device_properties(device)
    shared_bytes = getattr(properties, "shared_memory_per_block_optin", properties.shared_memory_per_block)
    amd = torch.version.hip is not None
    hopper = not amd and properties.major >= 9
    tma = hopper and shared_bytes >= 227 << 10
    wgmma = hopper and properties.major == 9 and nvrtc.is_available()
    num_sms, blackwell = properties.multi_processor_count, hopper and properties.major >= 10
    return Gpu(device, num_sms, shared_bytes, hopper, tma, properties.name, wgmma, amd, blackwell)


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
