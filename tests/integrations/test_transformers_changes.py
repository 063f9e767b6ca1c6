"""A patch lasts through changes and copies of its model, touches no other model, and comes off again."""

import copy
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
import transformers

from patched_models import PROMPT, generated_logits, inference, left_padded, model_on, patched_on  # noqa: F401
from samebits.integrations.transformers import patch, unpatch
from support import assert_same_bits
from tiny_models import random_ids


def assert_keeps_the_promise(model):
    ids = torch.arange(3, 67).view(16, 4)
    assert_same_bits(model(ids).logits[:1, :1], model(ids[:1, :1]).logits)
    assert_same_bits(model(**left_padded([PROMPT, random_ids(9)])).logits[:1, 5:], model(torch.tensor([PROMPT])).logits)
    assert_same_bits(generated_logits(model, [PROMPT, random_ids(9)], 2)[:1], generated_logits(model, [PROMPT], 2))


def with_lora(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config).eval()


@pytest.mark.slow
def test_adapters_that_come_after_the_patch(device):
    model = with_lora(patched_on(device))
    assert_keeps_the_promise(model)
    assert_keeps_the_promise(model.merge_and_unload())


@pytest.mark.slow
def test_a_model_that_has_adapters_already(device):
    model, ids = with_lora(model_on(device)), torch.tensor([PROMPT])
    stock, exact = model(ids).logits, copy.deepcopy(model).double()(ids).logits
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert patch(model) == []
    assert_keeps_the_promise(model)
    torch.testing.assert_close(model(ids).logits.double(), exact, atol=2e-4, rtol=0)
    unpatch(model)
    assert_same_bits(model(ids).logits, stock)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "rate"), [("LoraConfig", "lora_dropout"), ("LoHaConfig", "rank_dropout")])
@pytest.mark.filterwarnings("ignore:samebits left")
def test_an_adapters_dropout_is_refused_until_eval(kind, rate):
    peft, ids = pytest.importorskip("peft"), torch.tensor([PROMPT])
    config = getattr(peft, kind)(target_modules=["q_proj"], task_type="CAUSAL_LM", **{rate: 0.1})
    model = peft.get_peft_model(patched_on("cpu"), config)
    with pytest.raises(ValueError, match=rf"q_proj.*{rate}.*call model\.eval\(\)"):
        model.generate(input_ids=ids, max_new_tokens=1)
    assert_keeps_the_promise(model.eval())


@pytest.mark.parametrize(
    ("family", "rates", "message"),
    [
        ("gpt2", {"attn_pdrop": 0.0, "resid_pdrop": 0.0}, r"transformer\.drop is in training mode with p=0\.1"),
        ("opt", {"ffn_dim": 32}, r"model\.decoder is in training mode with dropout=0\.1"),
    ],
)
@pytest.mark.filterwarnings("ignore:samebits left")
def test_dropout_in_training_mode_is_refused(family, rates, message):
    model = model_on("cpu", family, **rates)
    patch(model)
    with pytest.raises(ValueError, match=message):
        model.train()(torch.tensor([PROMPT]))


def test_training_mode_without_dropout_is_served():
    assert_keeps_the_promise(patched_on("cpu").train())


def test_a_wrappers_own_dropout_is_refused():
    wrapper, x = torch.nn.ModuleDict({"model": model_on("cpu"), "drop": torch.nn.Dropout(0.5)}), torch.ones(64)
    assert patch(wrapper) == []
    with pytest.raises(ValueError, match="drop is in training mode"):
        wrapper.drop(x)
    assert_same_bits(wrapper.eval().drop(x), x)
    unpatch(wrapper)
    assert not wrapper.train().drop(x).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
@pytest.mark.filterwarnings("ignore:Position ids")
def test_virtual_tokens_are_served_without_left_padding(kind):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(model_on("cpu"), getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=4))
    patch(model.eval())
    assert_same_bits(generated_logits(model, [PROMPT, random_ids(4)], 2)[:1], generated_logits(model, [PROMPT], 2))
    padded = [PROMPT, random_ids(9)]
    for call in (lambda: model(**left_padded(padded)), lambda: generated_logits(model, padded, 2)):
        with pytest.raises(ValueError, match="virtual tokens"):
            call()


def test_a_resized_head(device):
    model = patched_on(device)
    model.resize_token_embeddings(160, mean_resizing=False)
    assert model(torch.tensor([PROMPT])).logits.shape[-1] == model.config.vocab_size == 160
    assert_keeps_the_promise(model)


@pytest.mark.slow
def test_a_compiled_model_notices_a_new_head():
    model, ids = patched_on("cpu", num_hidden_layers=1), torch.arange(3, 67).view(16, 4)
    model.resize_token_embeddings(160, mean_resizing=False)
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="patch it again"):
        torch.compile(model, fullgraph=True, backend="eager")(ids, use_cache=False)
    logits = torch.compile(model, backend="eager")(ids, use_cache=False).logits
    assert_same_bits(logits[:1, :1], model(ids[:1, :1]).logits)


def test_a_new_module_that_cannot_be_patched_is_named():
    model = patched_on("cpu")
    model.model.norm = torch.nn.LayerNorm(96)
    with pytest.warns(UserWarning, match=r"LayerNorm \(model\.norm\)"):
        model(torch.tensor([PROMPT]))


def test_a_change_of_attention_is_an_error_until_the_next_patch():
    model = patched_on("cpu")
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="set to sdpa after patch; unpatch it, or patch it again"):
        model(torch.tensor([PROMPT]))
    patch(model)
    assert_keeps_the_promise(model)


def test_models_that_share_a_configuration_stay_apart(device):
    first, ids = model_on(device, attention="sdpa"), torch.tensor([PROMPT])
    second = transformers.LlamaForCausalLM(first.config).eval()
    stock = second(ids).logits
    patch(first)
    assert_same_bits(second(ids).logits, stock)
    with torch.enable_grad():
        second(ids, labels=ids).loss.backward()

    patch(second)
    patched = second(ids).logits
    unpatch(first)
    assert_same_bits(second(ids).logits, patched)
    assert_keeps_the_promise(second)


def test_unpatch_leaves_a_model_that_was_built_from_the_patched_configuration():
    first = patched_on("cpu")
    second = transformers.LlamaForCausalLM(first.config).eval()
    patch(second)
    unpatch(first)
    assert_keeps_the_promise(second)


@pytest.mark.slow
def test_a_pickle_runs_in_a_new_process(tmp_path):
    model, batch = patched_on("cpu"), left_padded([PROMPT, random_ids(9)])
    (tmp_path / "in").write_bytes(pickle.dumps((model, batch)))
    program = """
import pathlib, pickle, torch
model, batch = pickle.loads(pathlib.Path("in").read_bytes())
with torch.no_grad():
    torch.manual_seed(1)
    torch.save((model(**batch).logits, model.generate(**batch, max_new_tokens=4, do_sample=True)), "out")
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    torch.manual_seed(1)
    want = model(**batch).logits, model.generate(**batch, max_new_tokens=4, do_sample=True)
    assert_same_bits(torch.load(tmp_path / "out"), want)


def test_a_saved_model_is_a_stock_one(tmp_path):
    model, ids = model_on("cpu", attention="sdpa"), torch.tensor([PROMPT])
    stock = model(ids).logits
    patch(model)
    model.save_pretrained(tmp_path)
    assert "samebits" not in (tmp_path / "config.json").read_text()
    torch.testing.assert_close(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, stock)


def test_unpatch_restores_the_sampling_of_transformers(device):
    model, batch = model_on(device), left_padded([PROMPT, random_ids(9)])

    def sampled():
        torch.manual_seed(0)
        return model.generate(**batch, max_new_tokens=4, do_sample=True, repetition_penalty=1.5)

    stock = sampled(), model(**batch).logits
    patch(model)
    unpatch(model)
    assert_same_bits((sampled(), model(**batch).logits), stock)


def test_unpatch_restores_the_model_and_its_copies(device):
    model, ids = model_on(device, attention="sdpa"), torch.tensor([random_ids(20)])
    before, names = model(ids).logits, list(model.state_dict())
    patch(model)
    assert patch(model) == []
    twin, patched = copy.deepcopy(model), model(ids).logits
    assert not torch.equal(patched, before)
    assert list(model.state_dict()) == names

    model.lm_head.weight *= 2
    assert_same_bits((model(ids).logits, twin(ids).logits), (2 * patched, patched))
    for each in (model, twin, twin):
        unpatch(each)
        assert each.config._attn_implementation == "sdpa"
    assert_same_bits((model(ids).logits, twin(ids).logits), (2 * before, before))
