"""From a prompt's text to its tokens, and from new tokens to text, whole or streamed."""

import random

import numpy
import pytest
import tokenizers
import torch
import transformers

from samebits import Decoder
from samebits.cli.streaming import TextStream
from samebits.decoder.text import continuation
from support import assert_same_bits
from tiny_models import forced_model, sentencepiece_tokenizer, tiny_model

START, END, SPACE, A, SPACE_B = 1, 2, 259, 260, 263
CUT = "\N{REPLACEMENT CHARACTER}"


def byte_tokens(data):
    return [3 + byte for byte in data]


def byte_level_tokenizer():
    """GPT-2's kind, with one merged token that ends inside a character."""
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "aÃ", "<|endoftext|>"]
    return transformers.GPT2Tokenizer(vocab={piece: i for i, piece in enumerate(pieces)}, merges=[("a", "Ã")])


def streamed(capsys, tokenizer, prompt, tokens):
    stream = TextStream(tokenizer, prompt)
    for token in tokens:
        stream.add(token)
    stream.finish()
    return capsys.readouterr().out.removesuffix("\n")


@pytest.mark.parametrize("add_eos_token", [False, True])
def test_a_prompt_gets_one_start_token_and_no_end_token(add_eos_token):
    tokenizer = sentencepiece_tokenizer(add_eos_token=add_eos_token)
    decoder = Decoder.from_transformers(tiny_model(vocab_size=264), tokenizer=tokenizer)
    rendered = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    for text, ids in ((rendered, [START, A]), ("b", [START, SPACE_B]), ("<s><s>a</s>", [START, START, A, END])):
        assert_same_bits(decoder.logits(text), decoder.logits(ids), text)
    with pytest.raises(ValueError, match="prompt 0 is not valid text"):
        decoder.generate(["a\udcff"])


@pytest.mark.parametrize("pad", ["<unk>", "<s>", "</s>"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_tensor_is_refused(pad, side):
    tokenizer = sentencepiece_tokenizer(pad_token=pad, padding_side=side)
    decoder = Decoder.from_transformers(tiny_model(vocab_size=264), tokenizer=tokenizer)
    for kind in ("pt", "np"):
        by_one = tokenizer(["a b", "a"], padding=True, return_tensors=kind).input_ids
        alike = tokenizer(["b", "a"], padding="max_length", max_length=4, return_tensors=kind).input_ids
        for ids, row in ((by_one, 1), (alike, 0)):
            with pytest.raises(ValueError, match=f"prompt {row} .* padding .* pass strings, or lists"):
                decoder.generate(ids, 1)
            assert len(decoder.generate(ids.tolist(), 1)) == 2
    whole = [[START, A, tokenizer.pad_token_id, A, END], [START, A, A, A, END]]
    assert decoder.generate(torch.tensor(whole), 2) == decoder.generate(whole, 2)


@pytest.mark.parametrize("setting", ["pad_token_id", "eos_token_id"])
def test_padding_is_found_without_a_tokenizer(tmp_path, setting):
    model = tiny_model(**{setting: 9})
    model.save_pretrained(tmp_path)
    for decoder in (Decoder.from_transformers(model), Decoder.from_pretrained(tmp_path, "cpu")):
        with pytest.raises(ValueError, match=r"prompt 1 begins with what looks like padding \(id 9\)"):
            decoder.generate(numpy.array([[5, 6, 7], [9, 6, 7]]), 1)


@pytest.mark.parametrize(
    ("prompt", "tokens", "text"),
    [
        ([START, A], [SPACE_B], " b"),
        ([START], [SPACE_B], "b"),
        ([START, A, *[END] * 20], [SPACE_B], " b"),
        ([START, A], byte_tokens("é日".encode()[:3]), "é" + CUT),
        ([START, A], byte_tokens("é日".encode()[:4]), "é" + CUT),
        ([START, A], [*byte_tokens(b"\xff\xc3\xa9"), SPACE_B], CUT + "é b"),
        ([START, *byte_tokens("語".encode() * 4)], byte_tokens(b"\xc3"), CUT),
        ([START, *byte_tokens(b"\xc3")], byte_tokens(b"\xa9!"), "é!"),
        ([START, *byte_tokens(CUT.encode())], [A], "a"),
        ([START, A], [SPACE, *byte_tokens(b".")], " ."),
    ],
)
def test_text_is_what_the_tokens_add_to_the_prompt(capsys, prompt, tokens, text):
    tokenizer = sentencepiece_tokenizer(clean_up_tokenization_spaces=True)
    decoder = Decoder.from_transformers(forced_model([prompt[-1], *tokens]), tokenizer=tokenizer)
    [result] = decoder.generate([prompt], len(tokens))
    assert (result.tokens, result.text) == (tokens, text)
    assert streamed(capsys, tokenizer, prompt, tokens) == text


@pytest.mark.parametrize("make", [sentencepiece_tokenizer, byte_level_tokenizer])
def test_any_tokens_read_as_their_bytes_do(capsys, make):
    tokenizer, draw = make(), random.Random(0)
    if make is sentencepiece_tokenizer:
        meanings = {3 + byte: bytes([byte]) for byte in "é日🦀".encode()} | {SPACE: b" ", SPACE_B: b" b"}
    else:
        data = "é日🦀 ".encode()
        meanings = {token: bytes([byte]) for token, byte in zip(tokenizer.encode(data.decode()), data, strict=True)}
        meanings[256] = b"a\xc3"
    in_order = list(meanings)
    meanings[tokenizer.eos_token_id] = b""
    prompt = tokenizer.encode("a日")
    for _ in range(150):
        tokens = [t for token in in_order for t in ([token] if draw.random() < 0.7 else draw.sample(list(meanings), 2))]
        tokens = tokens[: draw.randrange(len(tokens) + 1)]
        want = b"".join(map(meanings.get, tokens)).decode(errors="replace")
        assert continuation(tokenizer, prompt, tokens) == want
        assert streamed(capsys, tokenizer, prompt, tokens) == want
