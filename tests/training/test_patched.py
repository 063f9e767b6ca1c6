"""A patched model has a Decoder's bits, however it is trained."""

import copy
import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from samebits import Decoder
from samebits.integrations.transformers import token_log_probs, unpatch
from support import assert_same_bits
from tiny_models import FAMILIES, random_ids, tiny_model
from training_models import LAYOUTS, assert_decoders_bits, batch_of, gradients_of, patched

pytestmark = pytest.mark.filterwarnings("ignore:samebits left these modules")
SOME = ["llama biases", "qwen3", "gemma3", "phi3", "mixtral", "qwen3 moe", "qwen3.5 moe"]


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_in_every_layout_and_mode(device, dtype, family):
    model = patched(device, family, dtype)
    decoder = Decoder.from_transformers(model)
    for layout in LAYOUTS:
        assert_decoders_bits(model.train(), decoder, layout)
        with torch.no_grad():
            assert_decoders_bits(model.eval(), decoder, layout)


@pytest.mark.parametrize("family", SOME)
def test_cached_generation(device, family):
    model, prompt = patched(device, family, torch.bfloat16).eval(), random_ids(30)
    inputs = {"input_ids": torch.tensor([prompt]), "attention_mask": torch.ones(1, 30)}
    result = model.generate(**inputs, max_new_tokens=5, output_logits=True, return_dict_in_generate=True)
    want = Decoder.from_transformers(model).logits(result.sequences[0, :-1].tolist())[29:]
    assert_same_bits(torch.cat(result.logits), want.float())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "family", [*SOME, "llama3 tied", "qwen2 window", "deepseek narrow", "gemma4", "gemma4 moe", "gpt-oss"]
)
def test_gradients_are_those_of_each_text_alone_in_float64(device, family, layout):
    model = patched(device, family, torch.float32)
    unpatch(exact := copy.deepcopy(model))
    texts, inputs, _ = batch_of(layout)
    got = gradients_of(model, token_log_probs(model, **inputs).sum())
    rows = [torch.tensor([text]) for text in texts]
    exact.double().set_attn_implementation("sdpa" if exact._supports_sdpa else "eager")
    exact.config._experts_implementation = "eager"  # the others take no float64
    total = sum(exact(ids).logits[:, :-1].log_softmax(2).gather(2, ids[:, 1:, None]).sum() for ids in rows)
    for name, want in gradients_of(exact, total).items():
        assert (got[name] - want).norm() <= 1e-4 * want.norm() + 1e-4, name


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_token_log_probs_are_the_decoders_scores(device, layout, temperature):
    model, (texts, inputs, places) = patched(device, "llama3 tied", torch.bfloat16), batch_of(layout)
    got = token_log_probs(model, **inputs, temperature=temperature).detach()
    want = torch.zeros_like(got)
    for (row, span), scores in zip(places, Decoder.from_transformers(model).score(texts, temperature), strict=True):
        want[row, span.start : span.stop - 1] = scores
    assert_same_bits(got, want)
    assert_same_bits(
        token_log_probs(model, **inputs, last=torch.tensor(7), temperature=temperature).detach(), want[:, -7:]
    )
    assert model(**inputs).logits.ndim == 3


def test_token_log_probs_refuses_other_models():
    reasons = {
        "gemma2 is not supported": patched("cpu", "gemma2", torch.float32, head_dim=16),
        "final_logit_softcapping=3.0": patched("cpu", "gemma3", torch.float32, final_logit_softcapping=3.0),
        "it is not patched": tiny_model(),
    }
    for reason, model in reasons.items():
        with pytest.raises(ValueError, match=f"that a Decoder would take: .*{reason}"):
            token_log_probs(model, torch.tensor([[1, 2]]))


@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", [*SOME, "llama3 tied"])
def test_autocast_over_float32_weights(device, family, low):
    model = patched(device, family, torch.float32)
    decoder, optimizer = Decoder.from_transformers(model, dtype=low), torch.optim.SGD(model.parameters(), 1e-3)
    for layout in ("left", "packed"):
        with torch.autocast(device.type, low):
            assert_decoders_bits(model, decoder, layout)
            loss = -token_log_probs(model, **batch_of(layout)[1]).mean()
        loss.backward()
        assert all(each.grad.dtype == torch.float32 and each.grad.any() for each in model.parameters())
        optimizer.step()
        decoder.load_weights(model.state_dict())


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("layout", ["left", "packed"])
def test_gradient_checkpointing(device, layout, reentrant):
    model, (_, inputs, _) = patched(device, "gemma3", torch.float32), batch_of(layout)
    want = gradients_of(model, token_log_probs(model, **inputs).sum())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(gradients_of(model, token_log_probs(model, **inputs).sum()), want)
    assert_decoders_bits(model, Decoder.from_transformers(model), layout)


@pytest.mark.parametrize(
    "wrap", [checkpoint_wrapper, partial(torch.compile, backend="eager")], ids=["checkpoint", "compile"]
)
@pytest.mark.parametrize(
    "path", ["layers.1", "layers.1.mlp", "layers.0.self_attn", "layers.0.post_attention_layernorm"]
)
@pytest.mark.parametrize("family", ["gemma3", "mixtral"])
def test_a_wrapped_module_keeps_the_bits(family, path, wrap):
    torch.compiler.reset()
    model = patched("cpu", family, torch.bfloat16)
    decoder = Decoder.from_transformers(model, copy=True)
    model.model.set_submodule(path, wrap(model.model.get_submodule(path)))
    assert_decoders_bits(model, decoder, "packed")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [("qwen3", "left"), ("gemma3", "packed"), ("qwen3.5", "packed"), ("gemma4 moe", "left")],
)
def test_compiled_under_autocast(device, family, layout):
    torch.compiler.reset()
    model, (_, inputs, _) = patched(device, family, torch.float32), batch_of(layout)
    decoder, compiled = (
        Decoder.from_transformers(model, dtype=torch.bfloat16),
        torch.compile(model, fullgraph=torch.__version__ >= "2.13"),
    )
    with torch.autocast(device.type, torch.bfloat16):
        want = token_log_probs(model, **inputs)
        got = token_log_probs(compiled, **inputs)
        assert_decoders_bits(compiled, decoder, layout)
    assert_same_bits(got.detach(), want.detach())
    wanted = gradients_of(model, want.sum())
    for name, gradient in gradients_of(model, got.sum()).items():
        assert (gradient - wanted[name]).norm() <= 0.03 * wanted[name].norm(), name


@pytest.mark.parametrize("family", SOME)
def test_every_hook_sees_what_it_saw_before(family):
    model, ids, seen = patched("cpu", family, torch.float32), torch.tensor([random_ids(9)]), []
    decoder = Decoder.from_transformers(model, copy=True)
    for name, module in model.named_modules():
        if not name.endswith("experts.act_fn"):
            module.register_forward_hook(lambda _, __, out, name=name: seen[-1].update({name: out}))
    seen.append({})
    assert_same_bits(model(ids).logits[0].detach(), decoder.logits(ids[0].tolist()))
    unpatch(model)
    seen.append({})
    model(ids)
    assert seen[0].keys() == seen[1].keys()
    for name, out in seen[1].items():
        if torch.is_tensor(out):
            torch.testing.assert_close(seen[0][name], out, atol=1e-3, rtol=1e-3)


def test_a_hook_on_the_experts_activation_counts_and_is_warned_of():
    model, ids = patched("cpu", "mixtral", torch.float32), torch.tensor([random_ids(9)])
    before = model(ids).logits
    model.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda _, __, out: -100 * out)
    with pytest.warns(UserWarning, match="hook on their act_fn"):
        hooked = model(ids).logits
    unpatch(model)
    torch.testing.assert_close(hooked, model(ids).logits, atol=1e-3, rtol=1e-3)
    assert not torch.allclose(hooked, before, atol=1e-2)


CHANGES = {
    "a hook on the activation": lambda m: m.layers[0].mlp.act_fn.register_forward_hook(lambda _, __, y: y.clamp(min=0)),
    "a hook on the angles": lambda m: m.rotary_emb.register_forward_hook(lambda _, __, y: (y[0], -y[1])),
    "another activation": lambda m: setattr(m.layers[1].mlp, "act_fn", torch.nn.ReLU()),
    "other frequencies": lambda m: m.rotary_emb.inv_freq.mul_(0.5),
    "another scale": lambda m: setattr(m.layers[0].self_attn, "scaling", 1.0),
}


LEAVE_THE_BLOCKS = ("another activation", "other frequencies")


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_to_the_model_counts(change):
    model, ids = patched("cpu", "llama", torch.float32), torch.tensor([random_ids(9)])
    before = model(ids).logits
    CHANGES[change](model.model)
    with pytest.warns(match="no longer has a Decoder's bits") if change in LEAVE_THE_BLOCKS else nullcontext():
        got = gradients_of(model, (logits := model(ids).logits).square().sum())
    assert not torch.allclose(logits, before, atol=1e-2)
    unpatch(model)
    want = gradients_of(model, (plain := model(ids).logits).square().sum())
    torch.testing.assert_close((logits, got), (plain, want), atol=1e-2, rtol=1e-3)


def test_copies_and_casts_keep_the_bits(device):
    model = patched("cpu", "gemma3", torch.float32)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other.to(device, torch.bfloat16)
        with torch.inference_mode():
            other(torch.tensor([[1, 2]]))
        assert_decoders_bits(other, Decoder.from_transformers(other), "packed")


def test_the_flattening_collator(device):
    model, texts = patched(device, "llama", torch.bfloat16), [random_ids(count) for count in (9, 1, 20)]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    logits = model(**collate([{"input_ids": text} for text in texts])).logits[0].detach()
    assert_same_bits(logits, torch.cat(list(map(Decoder.from_transformers(model).logits, texts))))


def test_what_cannot_be_packed_is_refused():
    model, ids = patched("cpu", "phi3 longrope", torch.float32), torch.tensor([[1, 2, 3, 4, 5]])
    with pytest.raises(ValueError, match="cannot pack a text that passes longrope's 512"):
        model(ids, position_ids=torch.tensor([[0, 1, 0, 1, 512]]))
    with pytest.raises(ValueError, match="cannot skip padding between"):
        model(ids, torch.tensor([[1, 1, 0, 1, 1]]), torch.tensor([[0, 1, 0, 2, 3]]))
    with pytest.raises(ValueError, match="packed sequences"):
        model(ids, None, torch.tensor([[0, 1, 0, 1, 2]]), transformers.DynamicCache(config=model.config))


@pytest.mark.parametrize(("family", "rate"), [("llama", "attention_dropout"), ("phi3", "resid_pdrop")])
def test_dropout_is_refused(family, rate):
    with pytest.raises(ValueError, match=r"training mode with .*=0\.1.*set it to 0"):
        patched("cpu", family, torch.float32, **{rate: 0.1})(torch.tensor([[1, 2]]))


def test_another_architecture_trains_too(device):
    model, ids = patched(device, "gemma2", torch.float32, head_dim=16), torch.tensor([random_ids(20)])
    got = gradients_of(model, model(ids, labels=ids).loss)
    unpatch(model)
    model.set_attn_implementation("eager")
    torch.testing.assert_close(got, gradients_of(model, model(ids, labels=ids).loss), atol=1e-4, rtol=1e-3)
