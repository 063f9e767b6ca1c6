"""The commands give a chat model the ids of `apply_chat_template`."""

import shutil
from importlib.resources import files

import pytest
import transformers

from model_folders import save_byte_model
from samebits import Decoder
from samebits.cli import main
from samebits.factors.prompts import REQUESTS
from samebits.factors.states import prompt_ids
from samebits.models.checkpoint import load_tokenizer
from tiny_models import REAL_MODEL, tiny_model


@pytest.fixture
def prompt_of(monkeypatch):
    """Runs `samebits generate`, and returns the prompt that reached the decoder."""
    prompts, generate = [], Decoder.generate

    def spy(decoder, given, *arguments, **options):
        prompts.extend(given)
        return generate(decoder, given, *arguments, **options)

    def run(model, text):
        assert main(["generate", str(model), text, "--device", "cpu", "--max-new-tokens", "1"]) == 0
        return prompts.pop()

    monkeypatch.setattr(Decoder, "generate", spy)
    return run


def templated(tokenizer, text):
    turn = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=True)["input_ids"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_template_alone_gives_the_first_token(tmp_path, prompt_of, encoding):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    vocab, merges = {piece: i for i, piece in enumerate(pieces)}, [("▁", "a"), ("▁", "b")]
    transformers.LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True).save_pretrained(tmp_path)
    tiny_model(vocab_size=264).save_pretrained(tmp_path)
    assert prompt_of(tmp_path, "a") == [1, 262]
    assert prompt_of(tmp_path, "<s>a") == [1, 260]
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}", encoding)
    assert prompt_of(tmp_path, "a") == [1, 260]


@pytest.mark.slow
@pytest.mark.parametrize("with_tokenizer_json", [False, True], ids=["alone", "beside tokenizer.json"])
def test_mistrals_tekken_file(tmp_path, prompt_of, with_tokenizer_json):
    pytest.importorskip("mistral_common")
    if with_tokenizer_json:
        save_byte_model(tmp_path)
    tiny_model("mistral", vocab_size=131_072, hidden_size=24, num_hidden_layers=1).save_pretrained(tmp_path)
    shutil.copyfile(files("mistral_common") / "data/tekken_240718.json", tmp_path / "tekken.json")
    assert prompt_of(tmp_path, "Hi") == [1, 3, 37133, 4]

    # A special token's name in a message is text. Rendering the chat, and encoding that, would lose the difference.
    tokenizer = load_tokenizer(tmp_path)
    assert prompt_of(tmp_path, "Say [/INST]") == templated(tokenizer, "Say [/INST]")
    assert templated(tokenizer, REQUESTS[0]) in prompt_ids(tokenizer)  # what factorize calibrates on


@pytest.mark.real_model
def test_a_real_template(prompt_of):
    text = " Two lines,\nand <|im_end|> "
    assert prompt_of(REAL_MODEL, text) == templated(transformers.AutoTokenizer.from_pretrained(REAL_MODEL), text)
