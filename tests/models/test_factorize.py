import argparse
import inspect
import re
import statistics
from pydoc_data.topics import topics

import pytest
import safetensors.torch
import torch

import samebits
from head_support import FORMS
from model_folders import save_byte_model
from samebits import CandidateHead, Factors, fit_factors, measure_recall
from samebits.cli import main
from samebits.factors.states import sampled_states, text_states
from samebits.models.checkpoint import load_tokenizer, load_transformers_model
from support import NAN, assert_same_bits, misaligned
from tiny_models import REAL_MODEL, tiny_model

TEXT = "Grüße aus Köln,\nzweite Zeile.\n"


def head_and_states(dtype=torch.float16):
    """A full-rank head, and states that vary in only 12 directions."""
    return torch.randn(700, 96).to(dtype) / 8, torch.randn(2000, 12) @ torch.randn(12, 96) / 3


@pytest.fixture
def saved(tmp_path):
    lm_head, states = head_and_states()
    fit_factors(lm_head, states, 16).save(tmp_path / "head.safetensors")
    return tmp_path / "head.safetensors", lm_head


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_byte_model(folder)
    return folder


@pytest.mark.parametrize(("rank", "form"), [(16, None), (16, "int8"), (80, "int4"), (None, "int8"), (None, "int4")])
def test_the_fit_finds_the_directions_that_states_take(device, rank, form):
    lm_head, states = head_and_states()
    factors = fit_factors(lm_head, states[:1500], rank, quantize=form)
    [few, many] = measure_recall(factors, lm_head, states[1500:], (8, 256))
    assert few.recall > 0.99
    assert few.mass < many.mass <= 1


def test_recall_counts_misses():
    lm_head = torch.eye(16).half() * 20
    up = torch.zeros_like(lm_head)  # every score ties, so the shortlist is the lowest ids
    factors = Factors(None, up, None, fit_factors(lm_head, lm_head, 16).fingerprint)
    assert [tuple(row) for row in measure_recall(factors, lm_head, torch.eye(16), (4, 99))] == [
        (4, 0.25, pytest.approx(0.25), 16),
        (16, 1, pytest.approx(1), 16),
    ]


@pytest.mark.parametrize("form", FORMS)
def test_the_module_runs_a_saved_file(device, tmp_path, form):
    lm_head, states = head_and_states(torch.bfloat16)
    factors, hidden = fit_factors(lm_head, states, 32, quantize=form), states[:70].bfloat16()
    factors.save(tmp_path / "head")
    want = samebits.candidate_head(hidden, factors.down, factors.up, lm_head, 20, up_scale=factors.up_scale)

    head = CandidateHead.from_file(tmp_path / "head", torch.nn.Parameter(lm_head), 20)
    assert_same_bits(head(hidden), want)
    assert head.lm_head.data_ptr() == lm_head.data_ptr()
    assert "lm_head" not in head.state_dict()
    assert_same_bits(CandidateHead(factors, misaligned(lm_head), 20)(hidden), want)
    least = head.plan.min_workspace_bytes
    moved = CandidateHead.from_file(tmp_path / "head", lm_head.float().cpu(), 20, workspace_limit=10 * least)
    assert_same_bits(moved.to(device, torch.bfloat16)(hidden), want)
    assert len(moved.workspace) == moved.plan.workspace_bytes <= 10 * least


@pytest.mark.slow
def test_the_module_compiles_without_a_break(saved):
    head, hidden = CandidateHead.from_file(*saved), torch.randn(3, 96).half()
    assert_same_bits(torch.compile(head, fullgraph=True, backend="aot_eager")(hidden), head(hidden))


def test_another_models_head_is_refused(saved):
    path, lm_head = saved
    tuned = lm_head.clone()
    tuned[699, 95] *= -1
    for other in (tuned, lm_head[:-1], lm_head.flip(0)):
        with pytest.raises(ValueError, match="made for another model's head"):
            CandidateHead.from_file(path, other)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_refused(saved, kept):
    path, _ = saved
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match="is truncated"):
        Factors.load(path)


@pytest.mark.parametrize(
    ("metadata", "names", "message"),
    [
        ({"version": "2"}, ["down", "up"], "has format version 2, and this samebits reads 1"),
        ({"format": "pt"}, ["down", "up"], "holds no candidate head factors"),
        ({}, ["down"], "is damaged"),
        ({}, ["up"], r"up needs shape \[700, 96\]"),
    ],
)
def test_a_file_of_another_kind_is_refused(saved, metadata, names, message):
    path, lm_head = saved
    with safetensors.safe_open(path, "pt") as file:
        assert (file.metadata()["format"], file.metadata()["version"]) == ("samebits-candidate-head", "1")
        contents = safetensors.torch.save({name: file.get_tensor(name) for name in names}, file.metadata() | metadata)
    path.write_bytes(contents)
    with pytest.raises((ValueError, RuntimeError), match=message):
        CandidateHead.from_file(path, lm_head)


def test_a_failed_write_leaves_the_old_file(saved, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    path, _ = saved
    before = path.read_bytes()
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        fit_factors(*head_and_states(), 32).save(path)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


def test_the_fit_refuses_bad_input():
    lm_head, states = head_and_states()
    for arguments, message in [
        ((states, None), "give a rank, a quantization or both"),
        ((states, 20), "the rank needs to be a multiple of 16"),
        ((states[:0], 16), "hidden_states needs shape"),
        ((states * NAN, 16), ".* need to be finite"),
    ]:
        with pytest.raises(ValueError, match=f"fit_factors: {message}"):
            fit_factors(lm_head, *arguments)


@pytest.mark.parametrize("options", [["--rank", "48"], ["--quantize", "int4"]])
def test_the_command_writes_factors_and_reports_recall(device, model_folder, tmp_path, capsys, options):
    (tmp_path / "text").write_text(TEXT * 200, "utf-16")
    command = ["factorize", str(model_folder), "--positions", "600", "--device", str(device), *options]
    for name in ("one", "two"):
        assert main([*command, "-o", str(tmp_path / name), "--text", str(tmp_path / "text")]) == 0
    printed = capsys.readouterr()
    assert "sampling: 100%" in printed.err
    assert "held-out positions of your text" in printed.out
    assert len(re.findall(r"^ +256 +100.0% +100.0%$", printed.out, re.MULTILINE)) == 4
    lm_head = load_transformers_model(model_folder).lm_head.weight
    one, two = (CandidateHead.from_file(tmp_path / name, lm_head) for name in ("one", "two"))
    assert_same_bits(one.up, two.up)


@pytest.mark.parametrize(
    ("options", "contents", "message"),
    [
        ([], None, "give --rank, --quantize or both"),
        (["--rank", "100"], None, "rank needs to be a multiple of 16 from 16 to the hidden size 96, got 100"),
        (["--rank", "16", "-o", "missing/head"], None, "cannot write missing/head"),
        (["--rank", "16", "-o", "."], None, "not a regular file"),
        (["--rank", "16", "--text", "text"], None, "cannot read text"),
        (["--rank", "16", "--text", "text"], b"caf\xe9 au lait", "text is not UTF-8 text: line 1"),
    ],
)
def test_the_command_explains_bad_input(model_folder, tmp_path, monkeypatch, capsys, options, contents, message):
    monkeypatch.chdir(tmp_path)
    if contents is not None:
        (tmp_path / "text").write_bytes(contents)
    assert main(["factorize", str(model_folder), "-o", "head", *options]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "head").exists()


def test_a_head_with_a_bias_is_refused(model_folder):
    model = tiny_model()
    model.lm_head = torch.nn.Linear(96, 97)
    with pytest.raises(ValueError, match="one matrix with no bias"):
        samebits.factorize(model, 16, tokenizer=load_tokenizer(model_folder))


@pytest.mark.real_model
def test_recall_on_a_real_model():
    """Fitted on sampled text alone, with fewer positions than the default, and measured on text that people wrote."""
    model, tokenizer = load_transformers_model(REAL_MODEL), load_tokenizer(REAL_MODEL)
    lm_head = model.lm_head.weight.detach()
    model.float()
    sampled = sampled_states(model, tokenizer, 6000, 0, lambda *_: None)
    fitted = torch.cat([states for uses in sampled for states in uses])
    texts = [*(topics[name] for name in sorted(topics)), *map(inspect.getsource, (argparse, statistics))]
    held_out = torch.cat(text_states(model, tokenizer, texts, 2048, lambda *_: None))

    for rank, form, candidates, least in [(lm_head.shape[1] // 4, None, 256, 0.97), (None, "int4", 64, 0.995)]:
        [result] = measure_recall(fit_factors(lm_head, fitted, rank, quantize=form), lm_head, held_out, [candidates])
        assert result.recall >= least, result
