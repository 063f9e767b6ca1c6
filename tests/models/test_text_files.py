"""Text files as people save them: those of a model, and those that factors are calibrated on."""

import codecs
import json
import re

import pytest

from model_folders import edit_json, put_in_hub_cache, save_byte_model
from samebits import Decoder
from samebits.factors.text import read_text
from samebits.models.chat import chat_ids
from samebits.models.checkpoint import load_tokenizer
from support import assert_same_bits

TEXT = "Grüße aus Köln,\nzweite Zeile.\n"
MARK = "\N{ZERO WIDTH NO-BREAK SPACE}"
MODEL_TEXTS = [
    "config.json", "generation_config.json", "model.safetensors.index.json", "tokenizer.json", "tokenizer_config.json",
    "special_tokens_map.json", "chat_template.jinja", "additional_chat_templates/brief.jinja",
]  # fmt: skip


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "marks"), [("utf-8", 0), ("utf-8", 1), ("utf-8", 2), ("utf-16-le", 1), ("utf-16-be", 1)]
)
def test_calibration_text_reads_like_a_clean_file(tmp_path, encoding, marks, line_end):
    (tmp_path / "text").write_bytes((MARK * marks + TEXT.replace("\n", line_end)).encode(encoding))
    assert read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("café 日本".encode()[:-1], "is not UTF-8 text: it ends inside a character"),
        ((MARK + "ab").encode("utf-16-le")[:-1], "is not UTF-16-LE text: it ends inside a character"),
        ("第一章".encode("utf-16-le"), "is not UTF-8 text: line 1 has the invalid byte 0xe0"),
        ("一个 test 一下".encode("utf-16-le"), "is not UTF-8 text: it holds zero bytes"),
        ((MARK + TEXT).encode("utf-32-le"), "is not UTF-8 text: it holds zero bytes"),
        (f"one\n{TEXT}".encode("cp1252"), "is not UTF-8 text: line 2 has the invalid byte 0xfc"),
        (b"PK\x03\x04\x14\x00\x00\x00", "is not UTF-8 text: it holds zero bytes"),
        (codecs.BOM_UTF8 + b" \r\n", "holds no text"),
    ],
)
def test_other_bytes_are_refused_with_the_file_and_the_cause(tmp_path, data, cause):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(ValueError, match=re.escape(f"{tmp_path / 'text'} {cause}")):
        read_text(tmp_path / "text")


@pytest.fixture
def folder(tmp_path):
    """Has every file of MODEL_TEXTS, each with an effect that `behaviour` shows."""
    folder = tmp_path / "model"
    save_byte_model(folder, max_shard_size="300KB")
    edit_json(folder / "generation_config.json", eos_token_id=[2, 9])
    edit_json(folder / "tokenizer_config.json", bos_token="B")
    (folder / "special_tokens_map.json").write_text('{"pad_token": "P"}')
    (folder / "chat_template.jinja").write_text("{{ bos_token }}é\n{{ messages[0].content }}\n", "utf-8")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/brief.jinja").write_text("{{ messages[0].content }}")
    return folder


def behaviour(name):
    decoder = Decoder.from_pretrained(name, "cpu")
    tokenizer, message = decoder.tokenizer, [{"role": "user", "content": "a"}]
    assert (set(decoder.eos_token_ids), tokenizer.pad_token) == ({2, 9}, "P")
    ids = chat_ids(tokenizer, "a")
    assert tokenizer.decode(ids) == "Bé\na"
    assert tokenizer.apply_chat_template(message, chat_template="brief", tokenize=False) == "a"
    return decoder.logits(ids)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
@pytest.mark.parametrize("file", MODEL_TEXTS)
def test_a_models_file_from_windows_reads_like_a_clean_one(folder, monkeypatch, file, encoding):
    want, path = behaviour(folder), folder / file
    path.write_bytes((MARK + path.read_text("utf-8").replace("\n", "\r\n")).encode(encoding))
    before = contents(folder)
    monkeypatch.chdir(folder.parent)
    assert_same_bits(behaviour(folder.name), want)
    assert contents(folder) == before


@pytest.mark.parametrize("file", MODEL_TEXTS)
def test_a_models_file_in_another_encoding_is_named(folder, file):
    (folder / file).write_bytes((folder / file).read_text("utf-8").encode("utf-16-be"))
    with pytest.raises(OSError, match=re.escape(f"of {folder}: {file} is not UTF-8 text")):
        Decoder.from_pretrained(folder, "cpu")


def test_files_that_are_no_part_of_the_model_are_not_read(folder):
    want = behaviour(folder)
    (folder / "notes.txt").write_bytes(TEXT.encode("cp1252"))
    (folder / "results.json").write_text("[")
    assert_same_bits(behaviour(folder), want)


def test_a_vocabulary_and_merges_with_marks(folder):
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    (folder / "vocab.json").write_text(json.dumps({"a": 0, "b": 1, "ab": 2}), "utf-8-sig")
    (folder / "merges.txt").write_text("#version: 0.2\na b\n", "utf-8-sig", newline="\r\n")
    assert load_tokenizer(folder).encode("aba") == [2, 0]


def test_an_error_names_the_users_folder_and_no_copy_of_it(folder):
    (folder / "config.json").write_text((folder / "config.json").read_text(), "utf-8-sig")
    shard = min(folder.glob("model-*.safetensors"))
    shard.unlink()
    with pytest.raises(OSError, match=re.escape(str(shard))):
        Decoder.from_pretrained(folder, "cpu")


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"])
def test_a_mark_in_a_download_is_named(tmp_path, monkeypatch, file):
    save_byte_model(tmp_path / "model")
    (tmp_path / "model/chat_template.jinja").write_text("{{ messages[0].content }}")
    name, snapshot = put_in_hub_cache(tmp_path / "model", tmp_path / "hub", monkeypatch)
    assert Decoder.from_pretrained(name, "cpu").tokenizer.chat_template
    (snapshot / file).write_bytes(codecs.BOM_UTF8 + (snapshot / file).read_bytes())
    with pytest.raises(OSError, match=f"{file} has a byte order mark"):
        Decoder.from_pretrained(name, "cpu")
