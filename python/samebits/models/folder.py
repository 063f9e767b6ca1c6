"""The files of a model: which ones transformers reads, where they lie, and whether they agree with each other."""

import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from samebits._extras import import_extra
from samebits._text import decode_text, read_bytes

ModelName = str | os.PathLike[str]
"""A folder, or the name of a model on the Hugging Face Hub."""

# Each format's whole file and its index of shards, in the order in which transformers looks for them.
_WEIGHTS = {"model.safetensors": "model.safetensors.index.json", "pytorch_model.bin": "pytorch_model.bin.index.json"}
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json")
ADAPTER = "adapter_config.json"

# Glob patterns for the text files that each step of loading reads.
CONFIG_TEXTS = ("config.json",)
WEIGHTS_TEXTS = (*CONFIG_TEXTS, "generation_config.json", *_WEIGHTS.values())
TOKENIZER_TEXTS = (
    *CONFIG_TEXTS, "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "vocab.txt", "merges.txt", "tekken.json", "chat_template.jinja", "additional_chat_templates/*.jinja",
)  # fmt: skip


def _json_object(text: str, file: str) -> dict[str, Any]:
    try:
        settings = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{file} is damaged: {error}") from error
    if not isinstance(settings, dict):
        raise ValueError(f"{file} is damaged: it holds no JSON object")
    return settings


def _marked_texts(folder: Path, patterns: Sequence[str]) -> dict[str, bytes]:
    """Checks every text file, and returns as plain UTF-8 those that have a byte order mark.

    Left to itself, transformers would not say which file is damaged, would skip a generation_config.json that it
    cannot read, and would put a chat template's mark into every prompt.
    """
    marked = {}
    for path in (path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file()):
        file, data = str(path.relative_to(folder)), read_bytes(path)
        text = decode_text(data, file)
        if path.suffix == ".json":
            _json_object(text, file)
        if (plain := text.encode()) != data:
            marked[file] = plain
    return marked


def _mirror(folder: Path, mirror: Path, replaced: dict[Path, bytes]) -> None:
    """Fills `mirror` with links to what `folder` holds, apart from the files that get new contents."""
    for path in folder.iterdir():
        if path in replaced:
            (mirror / path.name).write_bytes(replaced[path])
        elif any(path in file.parents for file in replaced):
            (mirror / path.name).mkdir()
            _mirror(path, mirror / path.name, replaced)
        else:
            (mirror / path.name).symlink_to(path.absolute())


def _cached_repository(name: ModelName) -> Path:
    """Where the hub's cache keeps a model, whether or not it has been downloaded."""
    cache = import_extra("huggingface_hub.constants").HF_HUB_CACHE
    return Path(cache, "--".join(["models", *os.fspath(name).split("/")]))


def downloaded_commit(name: ModelName, revision: str | None) -> str | None:
    """The commit that the hub's cache holds for a branch, tag or commit. `None` for a folder, or with no download."""
    if Path(name).is_dir():
        return None
    repository, revision = _cached_repository(name), revision or "main"
    reference = repository / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    return commit if (repository / "snapshots" / commit).is_dir() else None


def _check_download(name: ModelName, patterns: Sequence[str], revision: str | None) -> None:
    if (commit := downloaded_commit(name, revision)) is None:
        return
    if marked := _marked_texts(_cached_repository(name) / "snapshots" / commit, patterns):
        raise ValueError(
            f"{min(marked)} has a byte order mark, which samebits can skip only in a folder: download the model with "
            f"`hf download {name} --local-dir FOLDER`"
        )


@contextmanager
def readable(name: ModelName, patterns: Sequence[str], revision: str | None) -> Iterator[str]:
    """What to give transformers in place of `name`, so that it reads these text files rightly. Changes no file."""
    folder = Path(name)
    if not folder.is_dir():
        try:
            yield os.fspath(name)
        except Exception:
            _check_download(name, patterns, revision)  # transformers chooses what to download, so this follows it
            raise
        _check_download(name, patterns, revision)
    elif marked := _marked_texts(folder, patterns):
        with tempfile.TemporaryDirectory(prefix="samebits-") as mirror:
            _mirror(folder, Path(mirror), {folder / file: plain for file, plain in marked.items()})
            yield mirror
    else:
        yield os.fspath(name)


def _shards(index: Path) -> set[str]:
    if not index.is_file():
        return set()
    files = _json_object(decode_text(read_bytes(index), index.name), index.name).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise ValueError(f"{index.name} is damaged: it needs a weight_map from tensors to files")
    return set(files.values())


def safetensors_files(name: str, revision: str | None) -> Iterator[str]:
    """The paths of a model's weights, each downloaded as it is asked for."""
    find = partial(import_extra("transformers").utils.cached_file, name, revision=revision)
    whole, index = next(iter(_WEIGHTS.items()))
    if found := find(whole, _raise_exceptions_for_missing_entries=False):
        yield found
    else:
        yield from map(find, sorted(_shards(Path(find(index)))))


def require_one_model(folder: Path) -> None:
    """Refuses a folder of whose weights transformers would load one part, and ignore another."""
    if (folder / ADAPTER).is_file():
        raise ValueError(f"{ADAPTER} is not supported beside a whole model: keep each in a folder of its own")
    for whole, index in _WEIGHTS.items():
        has_shards = any((folder / shard).is_file() for shard in _shards(folder / index) - {whole})
        if has_shards and (folder / whole).is_file():
            raise ValueError(f"it holds two checkpoints, {whole} and the shards of {index}: remove the one not wanted")
        if has_shards or (folder / whole).is_file():
            return


def is_adapter_folder(name: ModelName) -> bool:
    return Path(name, ADAPTER).is_file() and not Path(name, "config.json").is_file()


def lacks_tokenizer(name: ModelName) -> bool:
    return Path(name).is_dir() and not any(Path(name, file).is_file() for file in _VOCABULARIES)


def model_paths(name: ModelName) -> Iterator[Path]:
    """Every path that loading the model may read, those where it finds no file today included. Downloads nothing.

    Each kind of tokenizer has files of its own, so this errs on the safe side, and counts all the files beside them.
    """
    folders = [Path(name)]
    if not Path(name).is_dir():
        yield from _cached_repository(name).rglob("*")
        folders = list(_cached_repository(name).glob("snapshots/*/"))
    for folder in folders:
        yield from folder.iterdir()
        for pattern in (*WEIGHTS_TEXTS, *TOKENIZER_TEXTS, *_WEIGHTS, *_VOCABULARIES, ADAPTER):
            yield from folder.glob(pattern) if "*" in pattern else [folder / pattern]
        for index in _WEIGHTS.values():
            yield from (folder / shard for shard in _shards(folder / index))
