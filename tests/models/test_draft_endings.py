"""An end token inside an accepted draft."""

import torch

from samebits import Decoder
from tiny_models import VOCAB, tiny_model


class FixedDraft:
    def propose(self, prompt_index, tokens, count):
        return [5, 2, 7, 8][:count]


def test_an_end_token_inside_a_draft_that_is_all_accepted(device):
    model = tiny_model()
    with torch.no_grad():  # after 1 the model says 5, 2, 7, 8, 9
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        model.model.norm.weight.fill_(1)
        model.model.embed_tokens.weight.copy_(torch.eye(VOCAB, 96))
        model.lm_head.weight.zero_()
        for token, following in {1: 5, 5: 2, 2: 7, 7: 8, 8: 9}.items():
            model.lm_head.weight[following, token] = 1
    decoder = Decoder.from_transformers(model, device)
    for budget, ends, want in ((5, [], [5, 2, 7, 8, 9]), (9, [2, 3], [5, 2]), (1, [2, 3], [5])):
        [result] = decoder.generate([[1]], budget, FixedDraft(), 4, eos_token_ids=ends, adapt=False)
        assert (result.tokens, result.passes) == (want, 1)
