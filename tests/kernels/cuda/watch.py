"""Watch what a computation would do on an accelerator: its launches, its waits, and where its tensors are."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchlinear.kernels.cuda.launch import Kernel

aten = torch.ops.aten

NO_LAUNCH = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, aten._unsafe_view}
TRANSFERS = {aten._to_copy, aten.copy_}
# The result, or its shape, depends on values.
WAITS = {aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero, aten.masked_select, aten.bincount}
WAITS |= {aten._unique2, aten.unique_dim, aten.unique_consecutive}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def waits(operation, arguments, keywords):
    """Whether the host would wait for the device. A copy from ordinary host memory waits too."""
    packet = operation.overloadpacket
    if packet in TRANSFERS:
        devices = {tensor.device.type for tensor in tensors_in(arguments)}
        return len(devices | {(keywords.get("device") or arguments[0].device).type}) > 1
    if packet in INDEXING:
        return any(index is not None and (index.dtype == torch.bool or index.is_cpu) for index in arguments[1])
    return packet in WAITS or (operation is aten.repeat_interleave.Tensor and keywords.get("output_size") is None)


class Watch(TorchDispatchMode):
    """Lists the launches on the device, Triton's too, and fails at a wait or at tensors on different devices."""

    def __init__(self):
        super().__init__()
        self.launches = []

    def on_wait(self, operation):
        raise AssertionError(f"host sync in {operation}")

    def run(self, operation, arguments, keywords):
        return operation(*arguments, **keywords)

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords = keywords or {}
        tensors = tensors_in(arguments, keywords)
        if all(tensor.is_cpu for tensor in tensors) and (keywords.get("device") or torch.device("cpu")).type == "cpu":
            return operation(*arguments, **keywords)
        with self:  # inside an operator or under inference mode, `item` and `to` arrive whole
            if (result := operation.decompose(*arguments, **keywords)) is not NotImplemented:
                return result
        if waits(operation, arguments, keywords):
            self.on_wait(operation)
        else:
            # CUDA accepts a CPU tensor of no dimensions as a number.
            devices = {tensor.device.type for tensor in tensors if tensor.dim() or not tensor.is_cpu}
            assert len(devices) <= 1, f"{operation} mixes devices {sorted(devices)}"
        if not operation.is_view and operation.overloadpacket not in NO_LAUNCH:
            self.launches.append(operation.overloadpacket.__name__)
        return self.run(operation, arguments, keywords)


@contextlib.contextmanager
def watching(calls=None):
    """Watch work on meta tensors, and give the list of launches. Triton's are added to `calls`, with their sizes."""
    watch, calls = Watch(), [] if calls is None else calls

    def launch(kernel, grid, *arguments, constants, warps):
        tensors = tensors_in(arguments)
        assert all(tensor.is_meta for tensor in tensors)
        assert len(arguments) + len(constants) == len(kernel.function.arg_names)
        watch.launches.append(kernel.name)
        # Autograd would copy a gradient that is still held here.
        numbers = {name: value for name, value in zip(kernel.function.arg_names, arguments) if type(value) is int}
        calls.append((kernel, grid, numbers, constants, warps))

    with mock.patch.object(Kernel, "__call__", launch), watch:
        yield watch.launches
