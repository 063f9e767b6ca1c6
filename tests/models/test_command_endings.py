"""Whatever stops the `samebits` command, it ends with a status and at most one line, never with a traceback."""

import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import transformers

from model_folders import edit_json, save_byte_model
from samebits import Decoder
from samebits.cli import main
from samebits.cli.streaming import TextStream
from support import NAN
from tiny_models import factors_of

COMMAND = [sys.executable, "-m", "samebits"]
SHARD = "model-00002-of-00003.safetensors"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A model of three shards whose tokens are bytes, with its factors in `head`."""
    folder = tmp_path_factory.mktemp("model")
    model = save_byte_model(folder, 100_000, max_shard_size="300KB")
    factors_of(model.lm_head.weight.detach()).save(folder / "head")
    return folder


@pytest.fixture
def folder(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "model")


def generate(folder, *flags):
    return ["generate", str(folder), "Hi", "--device", "cpu", "--max-new-tokens", "3", *flags]


def factorize(folder):
    return ["factorize", str(folder), "-o", str(folder / "new"), "--rank", "16", "--positions", "1", "--device", "cpu"]


def error_of(capsys, arguments):
    assert main(arguments) == 2
    [line] = [line for line in capsys.readouterr().err.splitlines() if line and "Loading weights" not in line]
    assert line.startswith("samebits: error: ")
    return line


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def holding(contents):
    return lambda path: path.write_bytes(contents)


def setting(**changes):
    return lambda path: edit_json(path, **changes)


def with_tensors(**changes):
    def change(path):
        with safetensors.safe_open(path, "pt") as file:
            contents = safetensors.torch.save({"up": file.get_tensor("up")} | changes, file.metadata())
        path.write_bytes(contents)

    return change


DAMAGED_MODELS = [
    (SHARD, truncate, "cannot load the weights"),
    (SHARD, holding(b"version https://git-lfs.github.com/spec/v1\n"), "cannot load the weights"),
    (SHARD, os.remove, SHARD),
    ("model.safetensors.index.json", truncate, "model.safetensors.index.json is damaged"),
    ("model.safetensors.index.json", setting(weight_map=[]), "model.safetensors.index.json is damaged"),
    ("config.json", truncate, "config.json is damaged"),
    ("config.json", holding(b"null"), "config.json is damaged"),
    ("config.json", setting(hidden_size="wide"), "hidden_size"),
    ("config.json", setting(num_attention_heads=0), "cannot load the"),
    ("config.json", setting(vocab_size=255), "has the wrong shape for"),
    ("generation_config.json", truncate, "generation_config.json is damaged"),
    ("generation_config.json", setting(eos_token_id="</s>"), "eos_token_id"),
    ("tokenizer.json", truncate, "tokenizer.json is damaged"),
    ("tokenizer.json", holding(b"{}"), "cannot load the tokenizer"),
    ("tokenizer.json", setting(normalizer={"type": "Precompiled", "precompiled_charsmap": None}), "the tokenizer"),
    ("tokenizer_config.json", holding(b"\xff"), "tokenizer_config.json is not UTF-8 text"),
    ("tokenizer_config.json", setting(model_max_length="long"), "cannot load the tokenizer"),
]


@pytest.mark.parametrize("command", [generate, factorize])
@pytest.mark.parametrize(("file", "damage", "cause"), DAMAGED_MODELS, ids=[file for file, *_ in DAMAGED_MODELS])
def test_a_damaged_model(folder, capsys, command, file, damage, cause):
    damage(folder / file)
    assert cause in error_of(capsys, command(folder))


def test_a_damaged_chat_template(folder, capsys):
    (folder / "chat_template.jinja").write_text("{% if")
    assert "the model's chat template failed" in error_of(capsys, generate(folder))
    assert "the model's chat template failed" in error_of(capsys, factorize(folder))


def test_a_setting_of_the_wrong_type(folder, capsys):
    setting(architectures=5)(folder / "config.json")
    assert "the configuration of" in error_of(capsys, generate(folder))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (truncate, "is truncated"),
        (os.remove, "there is no file"),
        (with_tensors(down=torch.ones(())), "down needs to be a matrix"),
        (with_tensors(up=torch.full((256, 96), NAN)), "up holds NaN"),
        (with_tensors(up=torch.ones(255, 96)), "up needs shape [256, 96]"),
    ],
    ids=["truncated", "missing", "no matrix", "NaN", "short"],
)
def test_a_damaged_factor_file(folder, capsys, damage, cause):
    arguments = generate(folder, "--draft", str(folder), "--draft-head", str(folder / "head"))
    assert main(arguments) == 0
    damage(folder / "head")
    assert cause in error_of(capsys, arguments)


@pytest.mark.parametrize("stage", [(transformers.AutoModelForCausalLM, "from_pretrained"), (Decoder, "generate")])
@pytest.mark.parametrize("allocator", ["python", "torch"])
def test_too_little_memory(whole, device, capsys, monkeypatch, stage, allocator):
    def ask_too_much(*_, **__):
        return bytearray(1 << 60) if allocator == "python" else torch.empty(1 << 48, device=device)

    monkeypatch.setattr(*stage, ask_too_much)
    assert error_of(capsys, generate(whole)).startswith("samebits: error: too little memory: ")


def test_ctrl_c_while_loading(whole, capsys, monkeypatch):
    monkeypatch.setattr(
        transformers.AutoConfig, "from_pretrained", lambda *_, **__: signal.default_int_handler(2, None)
    )
    assert (main(generate(whole)), capsys.readouterr().err) == (130, "\n")


def start(arguments, **options):
    """A shell starts its background jobs with SIGINT ignored, and a child would inherit that."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
    finally:
        signal.signal(signal.SIGINT, handler)


@pytest.mark.slow
def test_ctrl_c_while_generating(whole):
    with start([*COMMAND, *generate(whole, "--max-new-tokens", "99000")]) as process:
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate()
    assert (process.returncode, errors) == (130, b"\n")


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        yield pipe


@pytest.mark.slow
@pytest.mark.parametrize(("arguments", "status"), [(["check"], 141), (["--help"], 0)])
def test_a_closed_pipe(closed_pipe, arguments, status):
    result = subprocess.run([*COMMAND, *arguments], stdout=closed_pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (status, b"")


def test_a_pipe_that_closes_on_a_models_text(whole, capsys, closed_pipe, monkeypatch):
    monkeypatch.setattr(sys, "stdout", closed_pipe)
    assert main(generate(whole)) == 141
    assert "samebits" not in capsys.readouterr().err


def test_a_full_disk_and_no_output_at_all(capsys, monkeypatch):
    with open("/dev/full", "w") as full:  # closing it would raise if anything were left to write
        monkeypatch.setattr(sys, "stdout", full)
        assert "No space left" in error_of(capsys, ["info"])
    monkeypatch.setattr(sys, "stdout", None)
    assert main(["check", "--op", "embed", "--device", "cpu"]) == 0
    sys.stdout.close()


def test_control_characters_are_shown_as_text(whole, capsys):
    tokenizer = transformers.AutoTokenizer.from_pretrained(whole)
    stream = TextStream(tokenizer)
    for token in tokenizer.encode("a\tb\n\x1b]0;title\x07\r\x00\x08\x7f\x85\x9b2J \u202eexe\u202c\u2066\u2069 é 🦀"):
        stream.add(token)
    stream.finish()
    shown = r"\x1b]0;title\x07\x0d\x00\x08\x7f\x85\x9b2J \u202eexe\u202c\u2066\u2069"
    assert capsys.readouterr().out == f"a\tb\n{shown} é 🦀\n"


def test_a_model_that_emits_random_bytes_cannot_drive_the_terminal(whole, capsys):
    assert main(generate(whole, "--max-new-tokens", "200", "--temperature", "100")) == 0
    text = capsys.readouterr().out
    assert len(set(re.findall(r"\\x[01][0-9a-f]", text))) > 5
    assert {character for character in text if character < " " or "\x7f" <= character <= "\x9f"} <= {"\n", "\t"}


def test_errors_that_quote_a_models_files_are_escaped_too(folder, capsys):
    setting(hidden_act="\x1b[2J")(folder / "config.json")
    assert r"hidden_act=\x1b[2J is not supported" in error_of(capsys, generate(folder))
