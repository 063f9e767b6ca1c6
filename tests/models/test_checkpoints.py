"""Loading from folders, and what is refused."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from model_folders import edit_json
from samebits import Decoder
from support import assert_same_bits
from tiny_models import FAMILIES, random_ids, tiny_model


@pytest.fixture
def folder(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    return tmp_path


def refusal(*arguments, **options):
    with pytest.raises((OSError, ValueError)) as raised:
        Decoder.from_pretrained(*arguments, **{"device": "cpu", **options})
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("family", FAMILIES)
def test_sharded_checkpoints(tmp_path, family):
    model, ids = tiny_model(family).bfloat16(), random_ids(30)
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    decoder = Decoder.from_pretrained(tmp_path, "cpu")
    assert (decoder.dtype, decoder.tokenizer) == (torch.bfloat16, None)
    assert_same_bits(decoder.logits(ids), Decoder.from_transformers(model).logits(ids))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gemma", "architectures": ["GemmaForCausalLM"]}, "architecture GemmaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architecture LlamaForSequenceClassification"),
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"auto_map": {"AutoModelForCausalLM": "custom.Model"}}, "auto_map"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rope_type dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"rope_interleaved": True}, "rope_interleaved=True"),
        ({"sliding_window": 16}, "sliding_window=16"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2."),
        ({"num_hidden_layers": 1}, "unknown tensor model.layers.1."),
        ({"intermediate_size": 64}, "wrong shape for model.layers.0.mlp"),
    ],
)
def test_unsupported_configurations(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    assert cause in refusal(folder)


def test_missing_and_damaged_files(folder):
    assert "neither a folder nor a hub model" in refusal(folder / "absent")
    weights = folder / "model.safetensors"
    save_file(load_file(weights) | {"model.layers.0.self_attn.q_proj.bias": torch.ones(96)}, weights)
    assert "unknown tensor model.layers.0.self_attn.q_proj.bias" in refusal(folder)
    weights.write_bytes(weights.read_bytes()[:5000])
    assert "cannot load the weights" in refusal(folder)
    weights.unlink()
    assert "cannot load the weights" in refusal(folder)
    (folder / "config.json").write_text("{")
    assert "cannot load the configuration" in refusal(folder)
    (folder / "config.json").unlink()
    assert "has no config.json" in refusal(folder)


def test_a_folder_with_two_checkpoints(folder):
    older = (folder / "model.safetensors").read_bytes()
    tiny_model().save_pretrained(folder, max_shard_size="60KB")
    (folder / "model.safetensors").write_bytes(older)  # in case this transformers has tidied up
    assert "model.safetensors and the shards of model.safetensors.index.json" in refusal(folder)


@pytest.mark.parametrize("listed", ["model.safetensors", "model-00001-of-00002.safetensors"], ids=["itself", "gone"])
def test_an_index_that_lists_no_other_checkpoint(folder, listed):
    """Some tools write an index for one file, and a whole save over shards removes them but leaves their index."""
    want = Decoder.from_pretrained(folder, "cpu").logits([5, 6])
    (folder / "model.safetensors.index.json").write_text(f'{{"weight_map": {{"lm_head.weight": "{listed}"}}}}')
    assert_same_bits(Decoder.from_pretrained(folder, "cpu").logits([5, 6]), want)


def test_an_adapter_beside_the_weights(folder):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert "adapter_config.json is not supported" in refusal(folder)


@pytest.mark.parametrize("setting", ["attn_implementation", "_attn_implementation"])
@pytest.mark.parametrize("value", ["flash_attention_2", "samebits", "unheard_of"])
def test_the_attention_kernel_that_a_configuration_names_is_not_needed(folder, setting, value):
    want = Decoder.from_pretrained(folder, "cpu").logits([5, 6])
    edit_json(folder / "config.json", **{setting: value})
    assert_same_bits(Decoder.from_pretrained(folder, "cpu").logits([5, 6]), want)


def test_bad_options(folder):
    assert "dtype needs" in refusal(folder, dtype=torch.int8)
    assert "device needs" in refusal(folder, device="tpu")
    assert "cuda:99 is not available" in refusal(folder, device="cuda:99")
    assert "linear_mode needs" in refusal(folder, linear_mode="fast")


def test_generation_settings_are_used_or_reported(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[4, 7], do_sample=True, repetition_penalty=1.1)
    with pytest.warns(UserWarning, match=r"do_sample=True, repetition_penalty=1\.1 will not be applied"):
        assert Decoder.from_pretrained(folder, "cpu").eos_token_ids == (4, 7)


def test_a_model_with_parts_that_we_would_ignore():
    model = tiny_model()
    with pytest.raises(ValueError, match="LlamaModel is not supported"):
        Decoder.from_transformers(model.model)
    model.model.layers[0].mlp.adapter = torch.nn.Linear(2, 2, bias=False)
    with pytest.raises(ValueError, match=r"mlp\.adapter\.weight is not supported"):
        Decoder.from_transformers(model)
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1))
    with pytest.raises(ValueError, match="architecture gpt2 is not supported"):
        Decoder.from_transformers(gpt2)
