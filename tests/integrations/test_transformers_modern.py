"""The patch on models with experts, states, latents or shared keys."""

import inspect

import pytest
import torch
import transformers

from patched_models import generated_logits, inference, left_padded, patched_on  # noqa: F401
from samebits import Decoder
from samebits.integrations.transformers import patch
from support import assert_same_bits
from tiny_models import MODERN, random_ids, tiny_model, with_vision

CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", MODERN)
def test_a_padded_batch_generates_with_the_decoders_bits(device, family, cache):
    model, prompts = patched_on(device, family).bfloat16(), [random_ids(count) for count in (1, 30, 7)]
    decoder = Decoder.from_transformers(model)
    for prompt, logits in zip(prompts, generated_logits(model, prompts, cache_implementation=cache), strict=True):
        assert_same_bits(logits, decoder.logits(prompt + logits.argmax(-1)[:-1].tolist())[-6:].float())


@pytest.mark.parametrize("family", MODERN)
def test_chunks_that_begin_in_the_padding(device, family):
    model, prompts = patched_on(device, family).bfloat16(), [random_ids(20), random_ids(13)]
    (ids, mask), cache = left_padded(prompts, pad=5).values(), transformers.DynamicCache(config=model.config)
    spans = ((0, 1), (1, 2), (2, 9), (9, 10), (10, 20))
    got = torch.cat([model(ids[:, a:b], attention_mask=mask[:, :b], **{CACHE: cache}).logits for a, b in spans], 1)
    assert_same_bits([got[0], got[1, 7:]], list(map(Decoder.from_transformers(model).logits, prompts)))


@pytest.mark.parametrize("family", ["qwen3.5", "deepseek", "gemma4", "gpt-oss"])
def test_rejected_drafts_change_no_bit(device, family):
    if family == "qwen3.5" and not hasattr(transformers.Cache, "get_recurrent_states_to_keep"):
        pytest.skip("this version of transformers cannot take a state back")
    model, prompt = patched_on(device, family).bfloat16(), [*range(97), 3, 4]
    want = generated_logits(model, [prompt], 12)
    assert_same_bits(generated_logits(model, [prompt], 12, prompt_lookup_num_tokens=3), want)


def test_gemma_takes_embeddings():
    model, ids = patched_on("cpu", "gemma4", hidden_size_per_layer_input=0), torch.tensor([random_ids(9)])
    model.config.image_token_id = model.config.video_token_id = model.config.audio_token_id = 0
    assert_same_bits(model(inputs_embeds=model.get_input_embeddings()(ids)).logits, model(ids).logits)


def test_an_images_positions_are_left_to_the_model():
    model = with_vision(tiny_model("qwen3.5"), vision_start_token_id=90, image_token_id=91, vision_end_token_id=92)
    ids = torch.tensor([[1, 90, *[91] * 4, 92, 5, 6]])
    inputs = {
        "input_ids": ids, "attention_mask": torch.ones_like(ids), "mm_token_type_ids": (ids == 91).int(),
        "pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]]),
    }  # fmt: skip

    def logits():
        steps = model.generate(**inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True).logits
        return model(**inputs).logits, *steps

    want = logits()
    with pytest.warns(UserWarning, match="left these modules"):
        assert all("visual" in name for name in patch(model))
    torch.testing.assert_close(logits(), want, atol=1e-3, rtol=0)
