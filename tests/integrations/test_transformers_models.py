"""Which models `patch` takes, what it leaves in them, and how it refuses the rest."""

import re
import warnings

import pytest
import torch
import transformers

from patched_models import PROMPT, inference, left_padded, model_on, patched_on  # noqa: F401
from samebits.integrations.transformers import patch, unpatch
from support import assert_same_bits
from tiny_models import VOCAB, random_ids

EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "experts_implementation": "eager"}


def state_of(model):
    """Every attribute of every module, by identity, with the hooks and the attention's name."""
    modules = [({k: id(v) for k, v in vars(m).items()}, list(m._forward_pre_hooks)) for m in model.modules()]
    return modules, model.config._attn_implementation


def assert_refused(model, error, message):
    before = state_of(model)
    with pytest.raises(error, match=message):
        patch(model)
    assert state_of(model) == before


@pytest.mark.parametrize(
    ("family", "changes", "some_names", "warning"),
    [
        ("olmoe", EXPERTS, {"model.layers.1.mlp.gate"}, "OlmoeExperts (model.layers.0.mlp.experts and 1 more)"),
        ("gpt2", {}, {"transformer.ln_f"}, "Conv1D (transformer.h.0.attn.c_attn and 7 more)"),
        ("modernbert-decoder", {"pad_token_id": 0}, {"model.final_norm"}, "LayerNorm"),
        ("cohere", {}, {"model.norm"}, "CohereLayerNorm"),  # with an RMS norm's attributes
    ],
    ids=["experts", "Conv1D", "layer norm without a bias", "layer norm"],
)
def test_patch_names_what_it_leaves(device, family, changes, some_names, warning):
    model, ids = model_on(device, family, **changes), torch.tensor([random_ids(20)])
    want = model(ids).logits
    with pytest.warns(UserWarning, match=re.escape(warning)):
        assert some_names <= set(patch(model))
    torch.testing.assert_close(model(ids).logits, want, atol=2e-4, rtol=0)


def test_patch_leaves_a_forward_that_is_not_the_usual_one():
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = model_on("cpu")
    model.lm_head = Doubled(96, VOCAB)
    wrapper = model.model.norm.forward = lambda x: x
    with pytest.warns(UserWarning, match="Doubled"):
        assert patch(model) == ["model.norm", "lm_head"]
    unpatch(model)
    assert model.model.norm.forward is wrapper


def test_float32_norms_in_a_16_bit_model(device):
    model, ids = model_on(device, "gemma2").half(), torch.tensor([random_ids(20)])
    patch(model)
    want = model(ids).logits
    model.model.norm.float()
    torch.testing.assert_close(model(ids).logits, want, atol=2e-2, rtol=0)


def test_a_layer_norm_without_a_bias_is_left(device):
    model, ids = model_on(device), torch.tensor([PROMPT])
    model.model.norm = torch.nn.LayerNorm(96, bias=False)
    want = model(ids).logits
    with pytest.warns(UserWarning, match="LayerNorm"):
        assert patch(model) == ["model.norm"]
    torch.testing.assert_close(model(ids).logits, want, atol=2e-4, rtol=0)


@pytest.mark.parametrize("body", [torch.bfloat16, torch.float32], ids=str)
def test_autocast_decides_the_dtype(device, body):
    model, batch = model_on(device).to(body), left_padded([PROMPT, random_ids(9)])
    model.lm_head.float()
    with torch.autocast(device.type, torch.bfloat16):
        stock = model(torch.tensor([PROMPT])).logits
        patch(model)
        alone, padded = model(torch.tensor([PROMPT])).logits, model(**batch).logits
    assert alone.dtype == stock.dtype == torch.bfloat16
    assert_same_bits(padded[:1, 5:], alone)
    exact = model.double()
    unpatch(exact)
    want = exact(torch.tensor([PROMPT])).logits
    assert (alone - want).norm() < 2 * (stock - want).norm()


@pytest.mark.parametrize("family", ["deepseek_v3", "minicpm3"])
@pytest.mark.parametrize("sample", [False, True], ids=["greedy", "sampled"])
def test_values_of_their_own_head_size_generate_one_text(device, family, sample):
    def texts(prompts, **options):
        torch.manual_seed(1)
        ids = model.generate(**left_padded(prompts), max_new_tokens=8, do_sample=sample, pad_token_id=0, **options)
        return ids[:, -8:].tolist()

    model, prompts = patched_on(device, family, v_head_dim=16).bfloat16(), [PROMPT, random_ids(30), PROMPT * 3]
    alone = [texts([prompt])[0] for prompt in prompts]
    assert texts(prompts) == alone
    assert texts(prompts[2:], prompt_lookup_num_tokens=3, eos_token_id=VOCAB) == alone[2:]


def test_heads_past_the_kernels_limit_are_refused():
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2}
    assert patched_on("cpu", head_dim=512, **sizes)(torch.tensor([PROMPT])).logits.isfinite().all()
    assert_refused(model_on("cpu", head_dim=514, **sizes), ValueError, "head size of 514, .* up to 512")
    assert_refused(model_on("cpu", "deepseek_v3", v_head_dim=513), ValueError, "head size of 513, .* up to 512")


def test_a_model_that_builds_a_mask_of_its_own_is_refused():
    assert_refused(model_on("cpu", "doge").train(), ValueError, "DogeForCausalLM does not run on samebits attention")


def test_float64_is_refused():
    assert_refused(model_on("cpu").double(), ValueError, "q_proj is float64")


def test_a_warning_that_raises_changes_nothing():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_refused(model_on("cpu", "cohere"), UserWarning, "CohereLayerNorm")


def test_an_old_transformers_is_refused(monkeypatch):
    model = model_on("cpu")
    monkeypatch.setattr("samebits.integrations.transformers._attention.transformers.__version__", "5.3.0")
    assert_refused(model, ImportError, r"transformers 5\.4 or later, and this is 5\.3\.0")


def test_a_module_without_a_transformers_model_is_refused():
    with pytest.raises(TypeError, match="needs to be or hold a transformers PreTrainedModel, got Linear"):
        patch(torch.nn.Linear(2, 2))


def test_a_model_with_attention_of_its_own_is_refused():
    config = transformers.BloomConfig(vocab_size=VOCAB, hidden_size=16, n_layer=1, n_head=2)
    assert_refused(transformers.BloomForCausalLM(config), ValueError, "BloomForCausalLM computes attention itself")
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="samebits")
    with pytest.raises(ValueError, match="bloom, which computes attention itself"):
        model(torch.tensor([[1, 2]]))
