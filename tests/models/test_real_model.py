"""The decoder and the command line on SmolLM2-135M-Instruct."""

import re
import subprocess
import sys
from collections import Counter

import pytest
import torch
import transformers

from samebits import Decoder
from samebits.cli import main
from samebits.cli.streaming import TextStream
from support import assert_same_bits
from tiny_models import REAL_MODEL, factors_of

pytestmark = pytest.mark.real_model

TEXT = "The tide rises twice a day, because the Moon pulls on the oceans. The tide falls twice a day, because"
REQUESTS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a linked list, and explain each line.",
    "Repeat this five times: the quick brown fox jumps over the lazy dog.",
    "Translate into French: the library opens at nine and closes at five.",
    "List the planets in order.",
    "Tell me a long story about a lighthouse keeper who is afraid of the dark.",
    "What is 17 times 23? Show your working.",
    "Give me a recipe for lentil soup.",
    f"Summarise this text, then correct it: {TEXT} the Earth turns beneath the Moon.",
    "Compare TCP with UDP in a table.",
    "Write a polite email that asks a landlord to mend a tap.",
    "Hi",
]


def test_float32_logits_agree_with_transformers(device):
    decoder = Decoder.from_pretrained(REAL_MODEL, device, torch.float32)
    model = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32).to(device)
    ids = decoder.tokenizer.encode(TEXT * 4)
    with torch.no_grad():
        torch.testing.assert_close(decoder.logits(ids), model(torch.tensor([ids])).logits[0], atol=1e-3, rtol=0)


def test_verify_passes_have_the_bits_of_single_steps(device):
    decoder = Decoder.from_pretrained(REAL_MODEL, device)
    steps = decoder.logits(TEXT, 1)
    for rows in (*range(2, 17), None):
        assert_same_bits(decoder.logits(TEXT, rows), steps, f"with {rows} rows a pass")


def test_batching_and_drafting_change_no_text(device):
    decoder = Decoder.from_pretrained(REAL_MODEL, device, torch.bfloat16)
    chats = [[{"role": "user", "content": request}] for request in REQUESTS]
    prompts = decoder.tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    alone = [decoder.generate([prompt], 96, eos_token_ids=[])[0] for prompt in prompts]
    assert "Mercury" in alone[4].text
    assert decoder.generate(prompts, 96, eos_token_ids=[]) == alone
    drafted = decoder.generate(prompts, 96, "ngram", adapt=False, eos_token_ids=[])
    assert [result.tokens for result in drafted] == [result.tokens for result in alone]
    assert sum(result.passes for result in drafted) < 0.9 * 96 * len(prompts)


def test_different_prompts_roll_different_dice():
    decoder = Decoder.from_pretrained(REAL_MODEL, "cpu")
    subjects, verbs = ("I", "We", "He", "She", "They", "You"), ("rolled", "threw", "tossed", "cast")
    prompts = [
        f"{who} {verb} a fair die and {got} the number " for who in subjects for verb in verbs for got in ("got", "saw")
    ]
    rolls = Counter(result.text for result in decoder.generate(prompts, 1, temperature=1))
    assert len(rolls) >= 5
    assert max(rolls.values()) < 24


def test_the_command(device):
    command = ["generate", REAL_MODEL, "Count from one to ten, twice.", "--draft", "ngram", "--check"]
    command += ["--device", device.type, "--max-new-tokens", "24", "--draft-tokens", "6", "--dtype", "float16"]
    result = subprocess.run([sys.executable, "-m", "samebits", *command], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    text, *_, check, last = result.stdout.splitlines()
    assert len(text) > 20
    assert check.startswith("check passed: 24 tokens")
    assert re.fullmatch(rf"24 tokens, [\d.]+ tokens/s, [\d.]+ tokens per pass \({device.type}.*, float16\)", last)


def test_the_command_samples_the_same_text_with_any_draft(device, tmp_path, capsys):
    def run(*flags):
        sampling = ["--temperature", "0.9", "--top-k", "40", "--top-p", "0.95", "--max-new-tokens", "10"]
        assert main(["generate", REAL_MODEL, "Tell me a story.", "--device", device.type, *sampling, *flags]) == 0
        text, _, notes = capsys.readouterr().out.rpartition("\n\n")
        return text, notes

    factors_of(Decoder.from_pretrained(REAL_MODEL, "cpu").lm_head).save(tmp_path / "head")
    text, _ = run("--seed", "5")
    assert run("--seed", "6")[0] != text
    drafted, notes = run(
        "--seed", "5", "--draft", REAL_MODEL, "--draft-head", str(tmp_path / "head"), "--no-adapt", "--check"
    )
    assert drafted == text
    assert "check passed: 10 tokens" in notes
    assert float(re.search(r"([\d.]+) tokens per pass", notes)[1]) > 3


def test_the_check_catches_one_changed_bit(monkeypatch, capsys):
    generate = Decoder.generate

    def faulty(self, prompts, max_new_tokens, on_token, draft=None, **options):
        def flip(index, token, logits):
            logits.view(torch.int16)[7] ^= int(draft is not None)
            on_token(index, token, logits)

        return generate(self, prompts, max_new_tokens, draft, **options, on_token=flip)

    monkeypatch.setattr(Decoder, "generate", faulty)
    assert (
        main(["generate", REAL_MODEL, "Hi", "--draft", "ngram", "--check", "--max-new-tokens", "2", "--device", "cpu"])
        == 1
    )
    assert "check FAILED: the logit bits differ" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([REAL_MODEL, ""], "the prompt is empty"),
        ([REAL_MODEL, "word " * 9000, "--device", "cpu"], "past the model's context of 8192"),
        ([REAL_MODEL, "\udcff"], "not valid text"),
        (["./no/such/folder", "Hi"], "neither a folder nor a hub model"),
        ([REAL_MODEL, "Hi", "--top-p", "2"], "top_p needs to be above 0 and at most 1"),
        ([REAL_MODEL, "Hi", "--draft", "ngram", "--draft-head", "file"], "--draft-head needs --draft MODEL"),
        ([REAL_MODEL, "Hi", "--no-tree"], "--no-tree needs --draft"),
        ([REAL_MODEL, "Hi", "--draft", "./slef"], "--draft needs ngram, self or a model"),
        ([REAL_MODEL, "Hi", "--server", "http://127.0.0.1:8000"], "--server needs --input"),
        ([REAL_MODEL, "Hi", "--draft", "./no/such/folder", "--device", "cpu"], "neither a folder nor a hub model"),
    ],
    ids=["empty", "long", "not text", "missing", "top-p", "head", "no draft", "misspelt", "server", "missing draft"],
)
def test_the_commands_errors_are_one_line(capsys, arguments, cause):
    assert main(["generate", *arguments]) == 2
    [line] = [line for line in capsys.readouterr().err.splitlines() if line and "Loading weights" not in line]
    assert line.startswith("samebits: error: ")
    assert cause in line


def test_streaming_keeps_characters_whole_and_escapes_controls(capsys):
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    stream = TextStream(tokenizer)
    for token in tokenizer.encode("Привет 🦀 世界\n\x1b[2J done"):
        stream.add(token)
    stream.finish()
    assert capsys.readouterr().out == "Привет 🦀 世界\n\\x1b[2J done\n"
