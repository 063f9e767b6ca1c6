"""From a call of a wrapper to the call of `torch.ops` that it makes, so that a spec gives each call once."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def written_names(op):
    return {each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write}


class _Intercept(TorchDispatchMode):
    """Keeps the call of one of our ops, and does not run it."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "samebits":
            return op(*args, **(kwargs or {}))
        self.op = op
        self.arguments = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | (kwargs or {})


def for_op(spec, arguments):
    """The op's arguments by name. They hold the very tensors that were given, and `unwritten` ones for the others."""
    if not spec.is_public:
        return arguments
    with _Intercept() as seen:
        spec.wrapper(**arguments)
    assert seen.op is spec.op
    given = set(map(id, tensors_in(arguments)))
    allocated = {name for name in written_names(spec.op) if id(seen.arguments.get(name)) not in given}
    return {
        name: value.to("meta") if name in allocated and value is not None else value
        for name, value in seen.arguments.items()
    }
