"""Tiny models as they lie on disk: in a folder, and in the hub's cache."""

import json
import shutil

import huggingface_hub.constants
import tokenizers
import torch
import transformers

from tiny_models import tiny_model


def save_byte_model(folder, context=128, **saving):
    """A tiny model, and a tokenizer whose tokens are bytes. Returns the model."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    model = tiny_model(vocab_size=256, max_position_embeddings=context)
    model.save_pretrained(folder, **saving)
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | changes), "utf-8")


def put_in_hub_cache(folder, cache, monkeypatch):
    """Lays the folder out as a download, and goes offline. Returns the model's name, and its snapshot's folder."""
    repository, commit = cache / "models--tests--tiny", "0" * 40
    snapshot = repository / "snapshots" / commit
    for made in (snapshot, repository / "blobs", repository / "refs"):
        made.mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    for number, path in enumerate(sorted(folder.iterdir())):
        shutil.copyfile(path, repository / "blobs" / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return "tests/tiny", snapshot
