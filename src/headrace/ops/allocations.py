"""Tracks the weight and KV cache allocations, so that their memory can be released and resumed."""

import ctypes
import mmap
from collections.abc import Iterator
from weakref import WeakValueDictionary

import torch
from torch import Tensor


class AllocationRegistry:
    """A weak set of tensors: it keeps none alive."""

    def __init__(self) -> None:
        self._tensors: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def __iter__(self) -> Iterator[Tensor]:
        return iter(list(self._tensors.values()))

    def add(self, *tensors: Tensor | None) -> None:
        """On a GPU, releasing a tensor frees all of its storage."""
        self._tensors.update({id(each): each for each in tensors if each is not None and each.numel()})


class DeviceBlock:
    """A tensor's storage. Its views stay valid, though its address changes."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._storage = tensor.untyped_storage()
        self._size = self._storage.nbytes()
        self._pinned: Tensor | None = None
        self._saved: Tensor | None = None

    def reserve_backup(self) -> None:
        """Pinning takes far longer than the copies that it speeds up, so it is done once."""
        self._pinned = torch.empty(self._size, dtype=torch.uint8, pin_memory=self._tensor.is_cuda)

    def release(self, keep: bool) -> None:
        if keep:
            self._saved = torch.empty(self._size, dtype=torch.uint8) if self._pinned is None else self._pinned
            self._saved.copy_(self._bytes())
        self._storage.resize_(0)

    def allocate(self) -> None:
        self._storage.resize_(self._size)

    def restore(self) -> None:
        saved, self._saved = self._saved, None
        if saved is None:
            self._bytes().zero_()
        else:
            self._bytes().copy_(saved)

    def _bytes(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self._tensor.device).set_(self._storage)


class HostBlock:
    """The whole pages within a tensor. Its address stays, and the system backs a page again when it is touched."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def reserve_backup(self) -> None:
        """Nothing to reserve: host memory that is kept is never released."""

    def release(self, keep: bool) -> None:
        start = self._tensor.data_ptr()
        first, end = start + -start % mmap.PAGESIZE, (start + self._tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        if not keep and first < end and self._tensor.is_contiguous():
            ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(end - first), mmap.MADV_DONTNEED)

    def allocate(self) -> None:
        pass

    def restore(self) -> None:
        pass
