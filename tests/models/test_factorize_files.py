"""`samebits factorize` harms no file that it reads, and no later change to a file reaches what was loaded from it."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import samebits
from model_folders import put_in_hub_cache, save_byte_model
from samebits import CandidateHead, Factors
from samebits.cli import main
from support import assert_same_bits

TENSORS = ("down", "up", "up_scale")
SHARD = "model-00002-of-00003.safetensors"
VERSION_1 = Path(__file__).parent / "data/head-version-1"


@pytest.fixture
def folder(tmp_path):
    save_byte_model(tmp_path / "model")
    return tmp_path / "model"


def factorize(model, output, *flags):
    options = ["--rank", "16", "--positions", "1", "--device", "cpu", *map(str, flags)]
    return main(["factorize", str(model), "-o", str(output), *options])


@pytest.fixture
def assert_refused(tmp_path, capsys):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def check(model, output, *flags, cause="would take the place of the model's file"):
        before, _ = contents(), capsys.readouterr()
        assert factorize(model, output, *flags) == 2
        [line] = capsys.readouterr().err.splitlines()  # so no progress was shown
        assert cause in line
        assert contents() == before

    return check


def names_for(path, elsewhere):
    """The file's own name, and four others."""
    elsewhere.mkdir()
    (elsewhere / "symbolic").symlink_to(path)
    (elsewhere / "hard").hardlink_to(path.resolve())
    (elsewhere / "folder").symlink_to(path.parent)
    return path, os.path.relpath(path), elsewhere / "symbolic", elsewhere / "hard", elsewhere / "folder" / path.name


def test_no_file_of_the_model_is_replaced(folder, tmp_path, assert_refused):
    paths = list(folder.iterdir())
    assert {"model.safetensors", "config.json", "tokenizer.json"} <= {path.name for path in paths}
    for path in paths:
        for output in names_for(path, tmp_path / f"links to {path.name}"):
            assert_refused(folder, output)


def test_no_text_file_is_replaced(folder, tmp_path, assert_refused):
    (tmp_path / "text").write_text("words")
    for name in names_for(tmp_path / "text", tmp_path / "links"):
        assert_refused(folder, name, "--text", tmp_path / "text", cause="is also a --text file")
        assert_refused(folder, tmp_path / "text", "--text", name, cause="is also a --text file")


def test_no_file_that_the_model_links_to_is_replaced(folder, tmp_path, assert_refused):
    (folder / "model.safetensors").rename(tmp_path / "weights")
    (folder / "model.safetensors").symlink_to(tmp_path / "weights")
    assert_refused(folder, tmp_path / "weights")


@pytest.mark.parametrize("file", [SHARD, "model.safetensors", "chat_template.jinja"])
def test_no_file_is_made_that_the_next_load_would_read(tmp_path, assert_refused, file):
    save_byte_model(tmp_path, max_shard_size="300KB")
    assert (tmp_path / file).exists() == (file == SHARD)
    assert_refused(tmp_path, tmp_path / file)


def test_no_file_of_a_download_is_replaced(folder, tmp_path, monkeypatch, assert_refused):
    name, snapshot = put_in_hub_cache(folder, tmp_path / "hub", monkeypatch)
    weights = snapshot / "model.safetensors"
    others = weights.resolve(), snapshot / "chat_template.jinja", snapshot.parents[1] / "refs/main"
    for output in (*names_for(weights, tmp_path / "links"), *others):
        assert_refused(name, output)
    assert factorize(name, tmp_path / "head") == 0


def test_factors_beside_the_model_can_be_made_again(folder):
    assert factorize(folder, folder / "head.safetensors") == 0
    assert factorize(folder, folder / "head.safetensors", "--rank", 32) == 0
    assert len(Factors.load(folder / "head.safetensors").down) == 32


def zero_in_place(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
def test_weights_that_change_on_disk_during_a_fit(tmp_path, stored):
    save_byte_model(tmp_path).to(stored).save_pretrained(tmp_path)

    def fit(progress):
        factors, _ = samebits.factorize(tmp_path, 16, positions=1, device="cpu", progress=progress)
        return factors

    want, got = fit(None), fit(lambda *_: zero_in_place(tmp_path / "model.safetensors"))
    assert got.fingerprint == want.fingerprint
    assert_same_bits((got.down, got.up), (want.down, want.up))


def head_of_version_1():
    """The head that samebits 0.1.0 fitted the files to, with itself as the states. Never write those files again."""
    i, j = torch.arange(48)[:, None], torch.arange(32)
    return ((7 * i * i + 3 * j * j + 5 * i * j + i) % 53 - 26).half() / 32


@pytest.mark.parametrize(
    ("form", "names"),
    [("rank-float16", "down up"), ("rank-int8", "down up up_scale"), ("rank-int4", "down up up_scale"),
     ("whole-int4", "up up_scale")],
)  # fmt: skip
def test_a_file_of_version_1_opens_whole(device, form, names):
    path, lm_head = VERSION_1 / f"{form}.safetensors", head_of_version_1()
    factors, stored = Factors.load(path), load_file(path)
    assert sorted(stored) == names.split() == [name for name in TENSORS if getattr(factors, name) is not None]
    for name, tensor in stored.items():
        assert_same_bits(getattr(factors, name), tensor.cpu())

    # With one candidate, the factors alone choose the token, so this fails if their values are read in another way.
    ids, _ = CandidateHead.from_file(path, lm_head, num_candidates=1)(lm_head)
    assert ids[:, 0].tolist() == (lm_head.double() @ lm_head.double().T).argmax(1).tolist() == list(range(48))


def test_a_head_file_that_changes_after_loading(tmp_path):
    path = VERSION_1 / "rank-int4.safetensors"
    got, want = Factors.load(shutil.copyfile(path, tmp_path / "head")), Factors.load(path)
    zero_in_place(tmp_path / "head")
    assert_same_bits((got.down, got.up, got.up_scale), (want.down, want.up, want.up_scale))
