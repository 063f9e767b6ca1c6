"""Runs a call whose tensors were made on the CPU on either backend.

Tensors travel as copies of their whole storage. So strides and alignment arrive as they were, the bytes round a view
serve as canaries, and the only kernels that a GPU runs are ours.
"""

import torch
from torch.utils._pytree import tree_map_only

import samebits
from op_routes import tensors_in, written_names
from support import bits

CPU = torch.device("cpu")


def unwritten(shape, dtype=torch.float32):
    """Stands for an output that is allocated on the device and never initialised."""
    return torch.empty(shape, dtype=dtype, device="meta")


def surrounded(tensor, shape, strides, offset):
    """The same values under these strides, in a buffer whose other bytes are 0xFF: NaN, or -1."""
    span = offset + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True)) + 1 + offset
    buffer = torch.full((span * tensor.element_size(),), 0xFF, dtype=torch.uint8)
    view = buffer.view(tensor.dtype).as_strided(shape, strides, offset)
    if not tensor.is_meta:
        bits(view).copy_(bits(tensor))
    return view


def _storage_bytes(tensor):
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _copied(tensor, device):
    if tensor.is_meta:
        return torch.empty_like(tensor, device=device)
    storage = _storage_bytes(tensor).to(device, copy=True, non_blocking=device.type == "cuda").untyped_storage()
    view = torch.empty(0, dtype=tensor.dtype, device=device)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _function_and_written(op):
    if isinstance(op, str):
        return getattr(samebits, op), written_names(getattr(torch.ops.samebits, op).default) | {"out"}
    return op, written_names(op)


def run_on(device, op, arguments, watch_inputs=False, workspace_canary=0):
    """Returns what the op wrote, less its workspace, in the arguments' order. `arguments` stay as they are.

    `op` is a wrapper's name, or an overload in `torch.ops`.

    Asserts that the op changed no byte round a tensor that it writes, and with `watch_inputs` no byte of an input.
    A workspace is too large to copy, so with `workspace_canary` it is made on the device, between that many bytes.
    """
    function, written = _function_and_written(op)
    there = tree_map_only(torch.Tensor, lambda tensor: _copied(tensor, device), arguments)
    guards_workspace = workspace_canary > 0 and arguments.get("workspace") is not None
    if guards_workspace:
        buffer = torch.full((len(there["workspace"]) + 2 * workspace_canary,), 0xFF, dtype=torch.uint8, device=device)
        before, there["workspace"], after = buffer.tensor_split([workspace_canary, -workspace_canary])
    function(**there)
    if guards_workspace:
        assert (torch.cat([before, after]) == 0xFF).all(), f"{op} made a stray write near workspace"
    results = []
    for name, value in arguments.items():
        if name == "workspace" and guards_workspace:
            continue
        if name not in written and not watch_inputs:
            continue
        for before, used in zip(tensors_in(value), tensors_in(there[name]), strict=True):
            after = _copied(used, CPU)
            if name in written and name != "workspace":
                results.append(after.clone())
            if before.is_meta:
                continue
            if name in written:
                bits(after).copy_(bits(before))
            assert torch.equal(_storage_bytes(after), _storage_bytes(before)), f"{op} made a stray write near {name}"
    return results
