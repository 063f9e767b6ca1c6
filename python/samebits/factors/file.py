"""A head's factors, and the safetensors file that holds them."""

import hashlib
import os
import secrets
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from samebits._extras import import_extra
from samebits._text import FileName

_FORMAT, _VERSION = "samebits-candidate-head", 1


def head_fingerprint(lm_head: Tensor) -> str:
    """A digest of the shape and of every weight's sign, which no change of dtype or device alters."""
    columns = torch.arange(1, lm_head.shape[-1] + 1, device=lm_head.device)
    sums = torch.cat([(rows.signbit() * columns).sum(-1) for rows in lm_head.detach().split(2048)])
    return hashlib.sha256(",".join(map(str, [*lm_head.shape, *sums.tolist()])).encode()).hexdigest()


def require_writable(path: FileName) -> None:
    target = Path(path)
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise OSError(f"cannot write {path}: {target.parent} is not a folder that can be written to")


def holds_factors(path: FileName) -> bool:
    safetensors = import_extra("safetensors")
    try:
        with safetensors.safe_open(os.fspath(path), "pt") as file:
            return (file.metadata() or {}).get("format") == _FORMAT
    except (OSError, safetensors.SafetensorError):
        return False


@dataclass(frozen=True, eq=False)
class Factors:
    """The `down`, `up` and `up_scale` of `candidate_head`, and the fingerprint of the `lm_head` that they stand for."""

    down: Tensor | None
    up: Tensor
    up_scale: Tensor | None
    fingerprint: str

    def save(self, path: FileName) -> None:
        """Writes the file whole or not at all."""
        require_writable(path)
        named = {"down": self.down, "up": self.up, "up_scale": self.up_scale}
        tensors = {name: tensor.cpu().contiguous() for name, tensor in named.items() if tensor is not None}
        metadata = {"format": _FORMAT, "version": str(_VERSION), "head_fingerprint": self.fingerprint}
        contents = import_extra("safetensors.torch").save(tensors, metadata)
        target = Path(path).resolve()
        partial = target.with_name(f".samebits-{secrets.token_hex(8)}.partial")
        try:
            with partial.open("xb") as file:
                file.write(contents)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: FileName) -> "Factors":
        """Reads a file that `save` or `samebits factorize` wrote, onto the CPU."""
        safetensors = import_extra("safetensors")
        if not Path(path).is_file():
            raise FileNotFoundError(f"there is no file {path}")
        try:
            with safetensors.safe_open(os.fspath(path), "pt") as file, torch.device("cpu"):
                metadata, names = file.metadata() or {}, file.keys()
                _check_header(path, metadata, set(names))
                tensors = {name: file.get_tensor(name).clone() for name in names}  # not a mapping, which can change
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is truncated, or is not a safetensors file ({error})") from error
        _check_tensors(path, tensors)
        return cls(tensors.get("down"), tensors["up"], tensors.get("up_scale"), metadata["head_fingerprint"])


def _check_header(path: FileName, metadata: dict[str, str], names: set[str]) -> None:
    if metadata.get("format") != _FORMAT:
        raise ValueError(f"{path} holds no candidate head factors: make them with `samebits factorize`")
    if (version := metadata.get("version")) != str(_VERSION):
        raise ValueError(f"{path} has format version {version}, and this samebits reads {_VERSION}: upgrade samebits")
    if "head_fingerprint" not in metadata or not {"up"} <= names <= {"down", "up", "up_scale"}:
        raise ValueError(f"{path} is damaged: it needs a fingerprint and the tensor up, with at most down and up_scale")


def _check_tensors(path: FileName, tensors: dict[str, Tensor]) -> None:
    """`candidate_head` checks the sizes. A NaN would pass there, and only make every draft wrong."""
    for name, tensor in tensors.items():
        if name != "up_scale" and tensor.ndim != 2:
            raise ValueError(f"{path} is damaged: {name} needs to be a matrix, got shape {list(tensor.shape)}")
        if tensor.dtype in (torch.float16, torch.bfloat16, torch.float32) and tensor.isnan().any():
            raise ValueError(f"{path} is damaged: {name} holds NaN")
