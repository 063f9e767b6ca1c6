"""`load_weights` writes in place, and writes all or nothing."""

import pytest
import torch

from samebits import Decoder
from samebits.decoder import capture, workspaces
from support import NAN, assert_same_bits
from tiny_models import FAMILIES, tiny_model

PROMPT = [5, 6, 7, 8]
LAST = "model.layers.1.mlp.down_proj.weight"


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("copy", [False, True])
def test_it_gives_the_bits_of_a_new_decoder_with_the_old_graphs(device, family, copy, monkeypatch):
    old, new = tiny_model(family).to(device, torch.bfloat16), tiny_model(family)
    if family.startswith("deepseek") and not copy:  # whose router would keep more digits than `old` has
        new = new.bfloat16().float()
    decoder = Decoder.from_transformers(old, copy=copy)
    want = Decoder.from_transformers(new, device, torch.bfloat16).generate([PROMPT], 5)
    assert decoder.generate([PROMPT], 5) != want
    buffers = {name: tensor for name, tensor in new.named_buffers() if name in new.state_dict()}
    decoder.load_weights(dict(new.named_parameters()) | buffers if copy else new.state_dict())
    monkeypatch.delattr(capture.Arena, "capture")
    monkeypatch.delattr(workspaces, "Rounds")
    assert decoder.generate([PROMPT], 5) == want


@pytest.mark.parametrize("form", ["int4", "float8"])
@pytest.mark.parametrize("heads", [2, 6], ids=["apart", "joined"])
def test_quantised_weights_are_quantised_again(device, tmp_path, form, heads):
    models = [
        tiny_model(num_key_value_heads=heads, head_dim=heads * 16 // 3 // 2 * 2, intermediate_size=128) for _ in "ab"
    ]
    for name, model in zip("ab", models, strict=True):
        model.save_pretrained(tmp_path / name)
    decoder, want = (Decoder.from_pretrained(tmp_path / name, device, quantize=form) for name in "ab")
    before, state = decoder.logits(PROMPT), models[1].state_dict()
    with pytest.raises(ValueError, match=f"the state dict's {LAST} cannot be quantised"):
        decoder.load_weights(state | {LAST: state[LAST] * NAN})
    assert_same_bits(decoder.logits(PROMPT), before)
    for name, tensor in state.items():
        decoder.load_weights({name: tensor}, strict=False)
    assert_same_bits(decoder.logits(PROMPT), want.logits(PROMPT))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state.pop(LAST), f"lacks {LAST}"),
        (lambda state: state.update({"module.norm": torch.ones(1)}), "holds the unknown tensor module.norm"),
        (lambda state: state.update({LAST: state[LAST].T}), r"needs shape \[96, 136\], got \[136, 96\]"),
        (lambda state: state.update({LAST: state[LAST].int()}), "needs to be floating"),
        (lambda state: state.update({LAST: state[LAST].to(torch.float8_e4m3fn)}), "and not quantised"),
        (lambda state: state.update({LAST: state[LAST].to("meta")}), f"has no tensor {LAST}"),
        (lambda state: state.update({LAST: state[LAST].numpy()}), "is a ndarray"),
        (lambda state: state.update({"lm_head.weight": -state["lm_head.weight"]}), "but this model ties them"),
    ],
)
@pytest.mark.parametrize("copy", [False, True])
def test_after_an_error_nothing_has_changed(spoil, message, copy):
    decoder, state = (
        Decoder.from_transformers(tiny_model("llama3 tied"), copy=copy),
        tiny_model("llama3 tied").state_dict(),
    )
    before = decoder.logits(PROMPT)
    spoil(state)
    with pytest.raises(ValueError, match=message):
        decoder.load_weights(state)
    assert_same_bits(decoder.logits(PROMPT), before)


def test_a_shared_models_own_tensors_may_change_places():
    model = tiny_model()
    decoder, swap = Decoder.from_transformers(model), str.maketrans("01", "10")
    state = {name.translate(swap): tensor for name, tensor in model.state_dict().items()}
    want = {name: tensor.clone() for name, tensor in state.items()}
    decoder.load_weights(state)
    assert all(torch.equal(tensor, want[name]) for name, tensor in model.state_dict().items())


@pytest.mark.parametrize("copy", [False, True])
def test_it_is_refused_while_a_stream_is_open(copy):
    decoder, state = Decoder.from_transformers(tiny_model(), copy=copy), tiny_model().state_dict()
    want, stream = decoder.generate([[1], [2]], [2, 9]), decoder.stream([[1], [2]], [2, 9])
    next(stream)
    with pytest.raises(RuntimeError, match="finish or close every stream first"):
        decoder.load_weights(state)
    assert next(stream) == (1, want[1])
    decoder.load_weights(state)
    assert list(stream) == []
