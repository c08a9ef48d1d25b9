"""The memory of one call's results, where they stay on the device."""

from collections.abc import Sequence
from typing import Any

from tilewright_runtime import tensors
from tilewright_runtime.backends.cuda.arena import holds_any
from tilewright_runtime.backends.cuda.memory import CudaMemory, View
from tilewright_runtime.dtypes import DType
from tilewright_runtime.gpus import torch_tensors
from tilewright_runtime.gpus.tensor import DeviceTensor


class Results:
    """Allocates PyTorch's tensors from PyTorch's allocator, and ours from the pool."""

    def __init__(self, memory: CudaMemory, is_torchs: bool) -> None:
        self._memory, self._is_torchs = memory, is_torchs
        self._blocks: list[tuple[int, int, Any]] = []
        """The address, the size and the owner of each block that the call has allocated."""

    def allocate(self, size: int, live: Sequence[int]) -> int:
        """Returns a block's address.

        A loop asks in each round, and may get an earlier, dead block.
        """
        for address, room, _ in self._blocks:
            if size <= room <= 2 * size and not holds_any(address, room, live):
                return address
        if self._is_torchs:
            address = (owner := torch_tensors.allocate(size, self._memory.gpu)).data_ptr()
        else:
            address = (owner := self._memory.allocate(size)).address
        self._blocks.append((address, size, owner))
        return address

    def suits(self, argument: Any) -> bool:
        """Tells whether `tensor` makes tensors of this argument's kind."""
        if self._is_torchs:
            return tensors.is_on_cuda(argument)
        return isinstance(argument, DeviceTensor) and argument.memory is self._memory

    def tensor(self, view: View, dtype: DType, is_torch: bool) -> Any:
        """Makes the caller's tensor of a result, which lies in a block unless it is empty."""
        owner, offset = None, 0
        for address, size, each in self._blocks:
            if address <= view.address < address + size:
                owner, offset = each, view.address - address
        assert owner is not None or not view.byte_length
        if self._is_torchs:
            return torch_tensors.tensor_in(owner, offset, view.shape, dtype, self._memory.gpu)
        return DeviceTensor(self._memory, View(owner, *view[1:]), dtype, is_torch)
