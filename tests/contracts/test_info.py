"""`samebits info`, on this machine and on made-up ones."""

import json

import pytest
import torch

import samebits
from samebits.cli import main


def info(capsys):
    status = main(["info", "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_this_machine(device, capsys):
    status, report = info(capsys)
    assert report["versions"]["torch"] == torch.__version__
    assert (report["architectures"], report["cpu_isa"]) == (samebits.built_architectures(), samebits.cpu_isa())
    if device.type == "cuda":
        assert (status, report["gpus"][0]["name"]) == (0, torch.cuda.get_device_name(0))
    assert main(["info"]) == status
    text = capsys.readouterr().out
    assert f"CPU kernels   {samebits.cpu_isa()}\n" in text
    assert f"order of sums version {report['order_version']}\n" in text
    assert report["order_version"] == samebits.ORDER_VERSION


@pytest.mark.parametrize(
    ("built", "sm", "advice"),
    [
        (["8.0", "9.0"], 90, None),
        (["8.0+PTX"], 120, None),
        (["10.0"], 90, "Card is SM90, and this build is for 10.0; reinstall with TORCH_CUDA_ARCH_LIST=9.0"),
        (["8.0"], 75, "samebits needs SM80 or later"),
        ([], 90, "this build is CPU-only, so it cannot use Card; put nvcc on the PATH"),
        (["9.0"], None, "too old; update the driver"),
    ],
    ids=["fits", "PTX", "wrong architecture", "old card", "CPU-only", "old driver"],
)
def test_a_gpu_that_fits_or_does_not(monkeypatch, capsys, built, sm, advice):
    def facts(_):
        if sm is None:
            raise RuntimeError("too old")
        return samebits.DeviceFacts(sm=sm, name="Card", architectures=" ".join(built))

    monkeypatch.setattr(samebits, "built_architectures", lambda: built)
    monkeypatch.setattr(samebits, "device_facts", facts)
    card = {"is_available": True, "device_count": 2, "get_device_name": "Card"}
    for name, value in (card | {"get_device_capability": divmod(sm or 90, 10)}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    status, report = info(capsys)
    assert [gpu["device"] for gpu in report["gpus"]] == ["cuda:0", "cuda:1"]
    assert (status, [advice in problem for problem in report["problems"]]) == ((1, [True]) if advice else (0, []))


@pytest.mark.parametrize(("cuda", "note"), [(None, "this torch has no CUDA"), ("13.0", "torch sees no GPU")])
def test_having_no_gpu_is_not_a_problem(monkeypatch, capsys, cuda, note):
    monkeypatch.setattr(samebits, "built_architectures", lambda: ["9.0"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    status, report = info(capsys)
    assert status == 0
    assert report["notes"][0].startswith(note)


def test_an_instruction_set_that_is_slow_or_unknown(monkeypatch, capsys):
    monkeypatch.setenv("SAMEBITS_CPU_ISA", "portable")
    assert any("portable CPU kernels are slow" in note for note in info(capsys)[1]["notes"])
    monkeypatch.setenv("SAMEBITS_CPU_ISA", "mmx")
    assert main(["info"]) == 1
    assert "problem       SAMEBITS_CPU_ISA needs to be portable" in capsys.readouterr().out
