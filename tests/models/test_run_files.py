"""`samebits generate --input --output`, and `samebits verify`."""

import codecs
import fcntl
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import samebits
from model_folders import edit_json, put_in_hub_cache, save_byte_model
from samebits import Decoder
from samebits.cli import main
from samebits.decoder.rounds import Rounds
from samebits.decoder.runs.format import input_digest, parse_run
from samebits.decoder.runs.writer import RunWriter
from support import NAN
from tiny_models import tiny_model

VERSION_1 = Path(__file__).parent / "data" / "run-version-1.jsonl"
PROMPTS = [
    {"prompt": "The tide\u2028rises 日本", "id": {"set": "é"}, "max_new_tokens": 30},
    {"messages": [{"role": "user", "content": "Hi"}], "temperature": 1, "n": 3, "seed": 2**64 - 1, "top_logprobs": 2},
    {"prompt": [5, 6, 7], "temperature": 2.0, "stop": list("abcdefghijklmnopq"), "max_new_tokens": 50},
    {"prompt": "a" * 120, "repetition_penalty": 1.5, "frequency_penalty": 0.5, "max_new_tokens": 99, "min_p": None},
    {"prompt": "b", "eos_token_ids": list(range(100)), "temperature": 3, "logprobs_at_temperature": True},
    {"prompt": "c", "max_new_tokens": 0},
]


def lines_of(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


def read(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_byte_model(folder)
    (folder / "chat_template.jinja").write_text("<{{ messages[0].content }}>")
    return folder


@pytest.fixture(autouse=True)
def _folder(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(saved, "model")
    Path("in.jsonl").write_text(lines_of(PROMPTS), "utf-8")


def command(*flags, output="run.jsonl", model="model", device="cpu"):
    return [
        "generate",
        model,
        "--input",
        "in.jsonl",
        "--output",
        output,
        "--device",
        device,
        "--max-new-tokens",
        "12",
        *flags,
    ]


@pytest.fixture
def whole():
    """The bytes of an unbroken run."""
    assert main(command()) == 0
    return Path("run.jsonl").read_bytes()


def refusal(capsys, arguments):
    capsys.readouterr()
    assert main(arguments) == 2
    return capsys.readouterr().err


def test_a_run_holds_what_generate_gives_and_verifies(device, capsys):
    assert main(command(device=device.type)) == 0
    header, *records = read("run.jsonl")
    assert (header["version"], header["results"], header["order_version"]) == (1, 8, samebits.ORDER_VERSION)
    assert [(r["line"], r["sample"]) for r in records] == [
        (1, 0),
        (2, 0),
        (2, 1),
        (2, 2),
        (3, 0),
        (4, 0),
        (5, 0),
        (6, 0),
    ]
    assert {record["stop_reason"] for record in records} == {"length", "stop", "context", "end"}
    assert '"id": {"set": "é"}' in Path("run.jsonl").read_text("utf-8")
    decoder = Decoder.from_pretrained("model", device)
    for record in records:
        line = dict(PROMPTS[record["line"] - 1])
        prompt, _ = line.pop("prompt", None) or line.pop("messages"), line.pop("id", None)
        want = decoder.generate([prompt], **{"max_new_tokens": 12} | line)[record["sample"]]
        assert decoder.generate([record["prompt_tokens"]], **record["settings"]) == [want]
        assert [record[field] for field in ("tokens", "text", "logprobs")] == [want.tokens, want.text, want.logprobs]
        assert list(map(dict, record["top_logprobs"])) == want.top_logprobs
    assert main(["verify", "run.jsonl"]) == 0
    assert "verified: 8 results" in capsys.readouterr().out


@pytest.mark.parametrize("flags", [["--draft", "ngram"], ["--cache-tokens", "128"], ["--max-sequences", "1"]], ids=str)
def test_how_it_runs_changes_no_byte(whole, flags):
    assert main(command(*flags, output="other.jsonl")) == 0
    assert Path("other.jsonl").read_bytes() == whole


SAVES = {
    "mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\t\n")).encode(),
    "joined": lambda text: b"".join(codecs.BOM_UTF8 + line for line in text.encode().splitlines(keepends=True)),
    "no last newline": lambda text: text.rstrip().encode(),
    "utf-16": lambda text: text.encode("utf-16"),
}


@pytest.mark.parametrize("save", SAVES)
def test_files_as_people_save_them_read_like_clean_ones(whole, save):
    Path("in.jsonl").write_bytes(SAVES[save](lines_of(PROMPTS)))
    Path("run.jsonl").write_bytes(SAVES[save](whole.decode()))
    assert main(["verify", "run.jsonl"]) == 0
    Path("run.jsonl").write_bytes(SAVES[save](lines_of(map(json.loads, whole.splitlines()[:4]))))
    assert main(command()) == 0
    assert Path("run.jsonl").read_bytes() == whole


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a"', "not a JSON object on one line"),
        ('"a"', "needs to be a JSON object"),
        ('{"text": "a"}', 'either "prompt" or "messages", and has neither'),
        ('{"prompt": "a", "messages": []}', "has both"),
        ('{"prompt": "a", "prompt": "b"}', 'has "prompt" twice'),
        ('{"prompt": ""}', "is empty"),
        ('{"prompt": 5}', "needs to be a string or"),
        ('{"prompt": "\\ud800"}', "lone surrogate"),
        ('{"prompt": [{"role": "user"}]}', 'a chat goes under "messages"'),
        ('{"messages": ["a"]}', "message 0 is 'a'"),
        ('{"prompt": "a", "max_tokens": 5}', "no setting 'max_tokens'; these are: max_new_tokens"),
        ('{"prompt": "a", "temperature": "1"}', "temperature needs"),
        ('{"prompt": "a", "seed": [1]}', "seed needs"),
        ('{"prompt": "a", "id": NaN}', "holds NaN"),
        ("[" * 100_000, "nested too deeply"),
        ('{"prompt": [256]}', "outside the vocabulary"),
        (json.dumps({"prompt": "a" * 129}), "129 tokens, past the model's context of 128"),
        (json.dumps({"prompt": "a" * 60}), "cannot fit: with 60 tokens and up to 12 new ones"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_line_is_reported_by_number_before_any_work(capsys, monkeypatch, line, message):
    monkeypatch.delattr(Rounds, "start")
    Path("in.jsonl").write_text(f'{{"prompt": "a"}}\r\n\r\n{line}\r\n')
    error = refusal(capsys, command("--cache-tokens", "64"))
    assert "in.jsonl, line 3" in error
    assert message in error
    assert not Path("run.jsonl").exists()


def test_a_file_cut_anywhere_ends_as_an_unbroken_run(whole):
    ends = [i + 1 for i, byte in enumerate(whole) if byte == 10]
    inside_a_character = whole.index("é".encode()) + 1
    for cut in (0, ends[0], inside_a_character, ends[2] - 1, ends[3] + 50, len(whole)):
        Path("run.jsonl").write_bytes(whole[:cut])
        assert main(command()) == 0
        assert Path("run.jsonl").read_bytes() == whole


def test_zeros_from_a_power_cut_are_dropped(whole):
    Path("run.jsonl").write_bytes(whole[:3000] + bytes(4096))
    assert main(command()) == 0
    assert Path("run.jsonl").read_bytes() == whole


def test_what_a_user_added_is_kept(whole, capsys):
    for line in (1, 3):
        edit_run(line, lambda fields: fields.update(note="é"))
    noted = Path("run.jsonl").read_bytes()
    Path("run.jsonl").write_bytes(noted[:-90])
    assert main(command()) == 0
    assert Path("run.jsonl").read_bytes() == noted
    for spoiled in (whole + b"looks good", whole[:-2] + b', "reward": 1,}', whole + whole):
        Path("run.jsonl").write_bytes(spoiled)
        assert "run.jsonl, line" in refusal(capsys, command())
        assert Path("run.jsonl").read_bytes() == spoiled


def test_a_run_stops_when_its_file_is_replaced(whole, capsys, monkeypatch):
    add = RunWriter.add

    def saved_by_an_editor(*arguments):
        add(*arguments)
        Path(shutil.copyfile("other.jsonl", "copy")).replace("other.jsonl")

    with monkeypatch.context() as patches:
        patches.setattr(RunWriter, "add", saved_by_an_editor)
        assert "moved or replaced during the run" in refusal(capsys, command(output="other.jsonl"))
    assert main(command(output="other.jsonl")) == 0
    assert Path("other.jsonl").read_bytes() == whole


def test_ctrl_c_keeps_every_finished_result(whole, monkeypatch, capsys):
    add, added = RunWriter.add, []

    def interrupted(writer, *arguments):
        added.append(add(writer, *arguments))
        if len(added) % 3 == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(RunWriter, "add", interrupted)
    for saved in (3, 6):
        assert main(command(output="other.jsonl")) == 130
        assert f"{saved} of 8 results are saved" in capsys.readouterr().err
        assert len(read("other.jsonl")) == 1 + saved
    assert main(command(output="other.jsonl")) == 0
    assert (Path("other.jsonl").read_bytes(), len(added)) == (whole, 8)


@pytest.mark.slow
def test_after_a_kill_the_same_command_goes_on():
    Path("in.jsonl").write_text(lines_of({"prompt": [i], "temperature": 1, "max_new_tokens": 60} for i in range(200)))
    with subprocess.Popen([sys.executable, "-m", "samebits", *command("--max-sequences", "1")]) as process:
        while process.poll() is None and not (Path("run.jsonl").exists() and Path("run.jsonl").stat().st_size > 9000):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert 1 < Path("run.jsonl").read_bytes().count(b"\n") < 200
    assert (main(command()), main(command(output="other.jsonl"))) == (0, 0)
    assert Path("run.jsonl").read_bytes() == Path("other.jsonl").read_bytes()


def other_weights():
    torch.manual_seed(1)
    tiny_model(vocab_size=256, max_position_embeddings=128).save_pretrained("model")


def other_tokenizer():
    path = Path("model/tokenizer.json")
    tokenizer = json.loads(path.read_text("utf-8"))
    vocab = tokenizer["model"]["vocab"]
    vocab["x"], vocab["y"] = vocab["y"], vocab["x"]
    path.write_text(json.dumps(tokenizer))


def edit_run(line, change):
    values = read("run.jsonl")
    change(values[line - 1])
    Path("run.jsonl").write_text(lines_of(values), "utf-8")


OTHER_ORIGINS = {
    "other weights: those of model": other_weights,
    "another model configuration": lambda: edit_json(Path("model/config.json"), rms_norm_eps=1e-3),
    "another tokenizer": other_tokenizer,
    "another kind of device: sm75, not cpu": lambda: edit_run(1, lambda header: header.update(device="sm75")),
    "version 1 of the orders of sums": lambda: edit_run(1, lambda header: header.update(order_version=1)),
    "upgrade samebits": lambda: edit_run(1, lambda header: header.update(version=2)),
    "header's dtype is missing": lambda: edit_run(1, lambda header: header.pop("dtype")),
    "line 3 is damaged: it lacks 'tokens'": lambda: edit_run(3, lambda record: record.pop("tokens")),
    "is not a run file": lambda: shutil.copyfile("in.jsonl", "run.jsonl"),
}


@pytest.mark.parametrize("words", OTHER_ORIGINS)
@pytest.mark.usefixtures("whole")
def test_another_origin_is_neither_added_to_nor_called_wrong(capsys, words):
    OTHER_ORIGINS[words]()
    before = Path("run.jsonl").read_bytes()
    assert words in refusal(capsys, command())
    assert words in refusal(capsys, ["verify", "run.jsonl", "--device", "cpu"])
    assert Path("run.jsonl").read_bytes() == before


def test_other_inputs_are_not_added(whole, capsys):
    assert "made with other prompts or settings" in refusal(capsys, command("--seed", "1"))
    assert "made with the dtype float32, not bfloat16" in refusal(capsys, command("--dtype", "bfloat16"))
    Path("in.jsonl").write_text(lines_of(PROMPTS[:-1]), "utf-8")
    assert "made with other prompts or settings" in refusal(capsys, command())
    assert Path("run.jsonl").read_bytes() == whole


@pytest.mark.parametrize(
    "output", ["in.jsonl", "model/config.json", "model/model.safetensors", "model", "no/run", "-", "/dev/null"]
)
def test_no_other_file_is_written_over(capsys, output):
    def contents():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before = contents()
    assert output in refusal(capsys, command(output=output))
    assert contents() == before


def test_two_runs_do_not_write_one_file(whole, capsys):
    with open("run.jsonl") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "another run is writing it" in refusal(capsys, command())


def test_an_output_that_is_a_link_stays_one(whole):
    Path("target").touch(0o640)
    Path("link").symlink_to("target")
    assert main(command(output="link")) == 0
    assert (Path("link").is_symlink(), Path("target").read_bytes(), Path("target").stat().st_mode & 0o777) == (
        True,
        whole,
        0o640,
    )


def set_item(field, index, change):
    return lambda record: record[field].__setitem__(index, change(record[field][index]))


def next_float(value):
    return torch.tensor(value).nextafter(torch.tensor(0.0)).item()


def cut_short(record):
    record.update(tokens=record["tokens"][:5], logprobs=record["logprobs"][:5], top_logprobs=record["top_logprobs"][:5])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (set_item("tokens", 7, lambda token: token ^ 1), "token 7 is"),
        (set_item("tokens", 11, lambda token: 999), "token 11 is 999 in the file"),
        (set_item("logprobs", 4, next_float), "token 4's log-probability is"),
        (set_item("top_logprobs", 2, lambda top: top[::-1]), "token 2's top_logprobs is"),
        (cut_short, "token 5 is nothing in the file"),
        (lambda record: record["tokens"].append(3), "token 12 is 3 in the file, but the model gives nothing"),
        (lambda record: record.update(stop_reason="end"), 'the stop reason is "end" in the file'),
        (lambda record: record.update(text=record["text"][:3] + "\x1b[2J"), 'from character 3 is "\\u001b[2J"'),
        (lambda record: record["settings"].update(seed=77), "token 0 is"),
        (set_item("prompt_tokens", 0, lambda token: token + 1), "token 0"),
    ],
)
@pytest.mark.usefixtures("whole")
def test_verify_names_the_first_difference(capsys, change, words):
    edit_run(4, change)
    edit_run(6, set_item("tokens", 0, lambda token: token ^ 1))
    assert main(["verify", "run.jsonl"]) == 1
    assert "FAILED: run.jsonl, line 4 (input line 2, sample 1): " in (out := capsys.readouterr().out)
    assert words in out


def test_verify_notices_results_that_are_missing_repeated_or_relabelled(whole, capsys):
    lines = whole.splitlines(keepends=True)
    Path("run.jsonl").write_bytes(b"".join(lines[:-1]))
    assert "its 7 results are right, but the run has 8" in refusal(capsys, ["verify", "run.jsonl"])
    Path("run.jsonl").write_bytes(b"".join(lines[:-1] + lines[1:2]))
    assert main(["verify", "run.jsonl"]) == 1
    assert "line 9 repeats the result of run.jsonl, line 2" in capsys.readouterr().out
    Path("run.jsonl").write_bytes(whole)
    edit_run(2, lambda record: record.update(reward=1))
    assert main(["verify", "run.jsonl"]) == 0
    edit_run(2, lambda record: record.update(id="another"))
    assert main(["verify", "run.jsonl"]) == 1


@pytest.mark.usefixtures("whole")
def test_verify_takes_one_prefill_and_finds_a_model_that_has_moved(capsys, monkeypatch):
    Path("model").rename("moved")
    assert "pass --model" in refusal(capsys, ["verify", "run.jsonl"])
    rounds, start = [], Rounds.start
    monkeypatch.setattr(Rounds, "start", lambda *arguments: rounds.append(1) or start(*arguments))
    assert (main(["verify", "run.jsonl", "--model", "moved"]), len(rounds)) == (0, 1)


@pytest.mark.parametrize("form", ["int4", "float8"])
def test_a_quantised_run_from_the_hub_verifies(tmp_path, monkeypatch, form):
    name, _ = put_in_hub_cache(tmp_path / "model", tmp_path / "cache", monkeypatch)
    assert (main(command("--quantize", form, model=name)), main(["verify", "run.jsonl"])) == (0, 0)
    assert [read("run.jsonl")[0][field] for field in ("revision", "quantize", "dtype")] == ["0" * 40, form, "bfloat16"]


def test_a_failed_prompt_is_recorded_and_verified(capsys):
    model = save_byte_model(Path("model"))
    model.model.embed_tokens.weight.data[6] = NAN
    model.save_pretrained("model")
    assert (main(command()), main(command()), main(["verify", "run.jsonl"])) == (1, 1, 0)
    assert "FAILED" in capsys.readouterr().out
    assert [("NaN" in r["error"], r["tokens"]) for r in read("run.jsonl")[1:] if r["line"] == 3] == [(True, [])]


def test_a_version_1_file_opens_whole():
    header, records, _ = parse_run(VERSION_1.read_bytes(), VERSION_1)
    stored_header, *stored = read(VERSION_1)
    assert json.loads(header.line()) == stored_header
    assert [json.loads(json.dumps(record.question.fields())) | record.answer for record in records] == stored
    assert input_digest(record.question for record in records) == header.input_digest


def test_a_version_1_files_digests_still_name_its_model(capsys):
    model = save_byte_model(Path("model"))
    for number, weight in enumerate(model.parameters()):  # the same on every machine, unlike torch's random numbers
        weight.data = ((torch.arange(weight.numel()) ** 2 * 31 + number) % 257 - 128).view_as(weight) / 512
    model.save_pretrained("model")
    assert main(command()) == 0
    digests = [
        {name: value for name, value in read(path)[0].items() if "digest" in name} for path in ("run.jsonl", VERSION_1)
    ]
    assert digests[0] == digests[1]
    same_sums = read(VERSION_1)[0]["order_version"] == samebits.ORDER_VERSION
    assert main(["verify", str(VERSION_1)]) == (0 if same_sums else 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "either a prompt, or --input and --output"),
        (["Hi", "--input", "in.jsonl"], "either a prompt, or --input"),
        (["--input", "in.jsonl"], "--input needs --output"),
        (["Hi", "--n", "2"], "--n needs --input"),
        (["--input", "in.jsonl", "--output", "run", "--check"], "run `samebits verify`"),
        (["--input", "absent", "--output", "run"], "cannot read absent"),
    ],
)
def test_flags_that_do_not_go_together(capsys, flags, message):
    assert message in refusal(capsys, ["generate", "model", *flags])
