"""Each layout is written by its own library, and has to give the bits of the values that the library reads back."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from samebits import Decoder, QuantizedWeight
from samebits.models.stored import pieces_of
from support import assert_same_bits
from tiny_models import random_ids, tiny_model

WIDE = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "head_dim": 64}
SIZES = {
    "llama3 tied": {}, "gemma3 vision": {}, "mixtral": {}, "qwen3 moe": {"moe_intermediate_size": 128},
    "qwen3.5 moe": {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128},
    "deepseek": {"moe_intermediate_size": 128, "num_key_value_heads": 4, "v_head_dim": 32, "q_lora_rank": 128},
    "gemma4 moe": {"moe_intermediate_size": 128},
}  # fmt: skip
SCHEMES = {
    "int4 32": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32},
    "int4 128 zeros": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128, "symmetric": False},
    "int4 channel zeros": {"type": "int", "num_bits": 4, "strategy": "channel", "symmetric": False},
    "float8 tensor": {"type": "float", "num_bits": 8, "strategy": "tensor"},
    "float8 channel": {"type": "float", "num_bits": 8, "strategy": "channel"},
    "float8 block": {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]},
}


def block_float8(name, weight):
    """The tensors to store, and the values that they stand for."""
    stored = Fp8Quantize(SimpleNamespace(quantization_config=FineGrainedFP8Config())).convert({name: weight})
    if len(stored) == 1:  # transformers leaves a matrix that is not whole blocks
        return stored, weight
    codes, scales = stored.values()
    return stored, (codes.float() * scales.repeat_interleave(128, -1).repeat_interleave(128, -2)).bfloat16()


def compressed(scheme):
    ct = pytest.importorskip("compressed_tensors")

    def write(name, weight):
        holder = torch.nn.Sequential(layer := torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype))
        layer.weight.data = weight.clone()
        ct.quantization.apply_quantization_config(holder, settings_of(scheme), show_progress=False)
        layer.weight_scale.data.uniform_(0.5, 1).mul_(0.1 if "int4" in scheme else 0.002)
        if "zeros" in scheme:
            layer.weight_zero_point.data.random_(-3, 4)
        ct.compressors.compress_module(layer)
        stored = {name.removesuffix("weight") + key: value.clone() for key, value in layer.state_dict().items()}
        ct.compressors.decompress_module(layer)
        return stored, layer.weight.data

    return write


def settings_of(scheme):
    return pytest.importorskip("compressed_tensors").quantization.QuantizationConfig(
        config_groups={"all": {"targets": ["Linear"], "weights": SCHEMES[scheme]}},
        format="pack-quantized" if "int4" in scheme else "float-quantized",
    )


def set_quantization(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def is_matrix(name, tensor):
    return tensor.ndim == 2 and name.endswith(".weight") and ".layers." in name and "vision" not in name


def save_both(folder, model, write, settings, chosen=is_matrix):
    """The quantised checkpoint in several shards, and a plain one of the same values."""
    for kind in ("plain", "quantised"):
        model.save_pretrained(folder / kind, max_shard_size="1MB")
    index = {}
    for file in (folder / "plain").glob("*.safetensors"):
        plain, stored = {name: tensor.clone() for name, tensor in load_file(file).items()}, {}
        for name, tensor in plain.items():
            own, plain[name] = write(name, tensor) if chosen(name, tensor) else ({name: tensor}, tensor)
            stored |= own
        save_file(plain, file)
        save_file(stored, folder / "quantised" / file.name)
        index |= dict.fromkeys(stored, file.name)
    (folder / "quantised/model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    set_quantization(folder / "quantised", settings)


def assert_loads_as_stored(folder, device, form):
    ours, plain = (Decoder.from_pretrained(folder / kind, device) for kind in ("quantised", "plain"))
    ids = random_ids(40)
    assert_same_bits(ours.logits(ids), plain.logits(ids))
    held = {name: piece for name, each in ours._model.named_weights().items() for _, piece in pieces_of(each)}
    packed = [
        piece for name, piece in held.items() if ".layers." in name and "down_proj" in name and "bias" not in name
    ]
    assert {isinstance(each, QuantizedWeight) and each.format for each in packed} == {form}
    assert ours.generate([ids], 6, "self")[0].tokens == plain.generate([ids], 6)[0].tokens
    return ours


def wide_model(family):
    return tiny_model(family, **WIDE | SIZES[family]).bfloat16()


@pytest.mark.parametrize("family", SIZES)
def test_block_float8(device, tmp_path, family):
    def chosen(name, tensor):
        return is_matrix(name, tensor) or name.endswith(("gate_up_proj", "experts.down_proj"))

    save_both(tmp_path, wide_model(family), block_float8, FineGrainedFP8Config().to_dict(), chosen)
    assert_loads_as_stored(tmp_path, device, "float8")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_compressed_tensors(device, tmp_path, scheme):
    save_both(tmp_path, wide_model("qwen3 moe"), compressed(scheme), settings_of(scheme).model_dump(mode="json"))
    decoder = assert_loads_as_stored(tmp_path, device, scheme.split()[0])
    before = decoder.logits([1, 2, 3])
    decoder.load_weights(wide_model("qwen3 moe").state_dict())  # in the checkpoint's own scheme
    assert not torch.equal(decoder.logits([1, 2, 3]), before)


def test_scales_that_fit_no_group_size_are_refused(tmp_path):
    def write(name, weight):
        stored, values = compressed("int4 32")(name, weight)
        return stored | {f"{name}_scale": stored[f"{name}_scale"].repeat(1, 2)}, values

    save_both(tmp_path, wide_model("llama3 tied"), write, settings_of("int4 32").model_dump(mode="json"))
    with pytest.raises(ValueError, match="16 scales do not divide its 256 inputs"):
        Decoder.from_pretrained(tmp_path / "quantised", "cpu")


def test_scales_that_are_bytes_are_exponents(tmp_path):
    def write(name, weight):
        codes, exponents = (
            (weight * 64).to(torch.float8_e4m3fn),
            torch.full([size // 128 for size in weight.shape], 121),
        )
        return {name: codes, f"{name}_scale_inv": exponents.byte()}, codes.bfloat16() / 64

    save_both(tmp_path, wide_model("llama3 tied"), write, {"quant_method": "fp8", "scale_fmt": "ue8m0"})
    assert_loads_as_stored(tmp_path, "cpu", "float8")


def test_mxfp4(device, tmp_path):
    def write(name, weight):
        count, inputs, outputs = weight.shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 125, blocks.shape[:-1], dtype=torch.uint8)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, convert_moe_packed_tensors(blocks, scales)

    model = tiny_model("gpt-oss", intermediate_size=160, num_local_experts=16).bfloat16()
    save_both(tmp_path, model, write, {"quant_method": "mxfp4"}, lambda _, tensor: tensor.ndim == 3)
    assert_loads_as_stored(tmp_path, device, "mxfp4")


@pytest.fixture
def folder(tmp_path):
    save_both(tmp_path, wide_model("llama3 tied"), block_float8, FineGrainedFP8Config().to_dict())
    return tmp_path / "quantised"


def test_other_schemes_are_refused_by_name(folder):
    int4 = settings_of("int4 32").model_dump(mode="json")

    def with_weights(**changes):
        (settings := copy.deepcopy(int4))["config_groups"]["all"]["weights"] |= changes
        return settings

    refused = {
        "quant_method=gptq": {"quant_method": "gptq"},
        r"weight_block_size=\[64, 64\]": {"quant_method": "fp8", "weight_block_size": [64, 64]},
        "num_bits=8": with_weights(num_bits=8),
        "format=nvfp4": with_weights(type="float") | {"format": "nvfp4"},
        "group_size=16": with_weights(group_size=16),
        "actorder=group": with_weights(actorder="group"),
        "transform_config": int4 | {"transform_config": {"config_groups": {}}},
        "format=sparse-24-bitmask": int4 | {"sparsity_config": {"format": "sparse-24-bitmask"}},
    }
    for words, settings in refused.items():
        set_quantization(folder, settings)
        with pytest.raises(ValueError, match=f"quantization_config's {words} is not supported"):
            Decoder.from_pretrained(folder, "cpu")


def test_options_that_do_not_fit_are_refused(folder):
    for options in ({"dtype": "float32"}, {"linear_mode": "gemm"}):
        with pytest.raises(ValueError, match=f"a quantised checkpoint needs {next(iter(options))}"):
            Decoder.from_pretrained(folder, "cpu", **options)


@pytest.mark.parametrize(
    ("words", "damage"),
    [
        ("no scales that samebits can read", lambda tensors, name: tensors.pop(f"{name}_scale_inv")),
        ("lacks", lambda tensors, name: tensors.pop(name)),
        ("wrong shape", lambda tensors, name: tensors.update({name: tensors[name][1:]})),
        ("cannot be read", lambda tensors, name: tensors.update({f"{name}_scale_inv": torch.ones(5, 5)})),
        ("cannot be read", lambda tensors, name: tensors[f"{name}_scale_inv"].fill_(torch.nan)),
        ("cannot be read", lambda tensors, name: tensors.update({f"{name}_scale_inv": torch.ones(2, 3).int()})),
        ("unknown tensor", lambda tensors, name: tensors.update({f"{name}_g_idx": torch.ones(3)})),
    ],
)
def test_damage_is_named(folder, words, damage):
    name = "model.layers.0.mlp.down_proj.weight"
    file = folder / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][name]
    damage(tensors := {key: tensor.clone() for key, tensor in load_file(file).items()}, name)
    save_file(tensors, file)
    with pytest.raises(ValueError, match=f"{words}.*{name}|{name}.*{words}"):
        Decoder.from_pretrained(folder, "cpu")
