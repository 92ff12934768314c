"""Gemma 4's assistants, which attend to the target's cache."""

import copy
from functools import cache

import pytest
import torch

from accelerate_awq import accelerate_awq, quantize
from support.architectures import tiny_architecture
from support.drafters import always_drafting, assert_logits_match, assert_lossless, assistant_for
from support.models import engine_of, last_request, prompt, twin_of

NAME = "Gemma4AssistantForCausalLM"


@cache
def target():
    return accelerate_awq(quantize(tiny_architecture("gemma4_text"), method="rtn"))


@pytest.mark.parametrize("is_clustered", [False, True])
def test_its_logits_are_those_of_transformers(is_clustered, tmp_path):
    model = target()
    twin = twin_of(model)
    assistant = assistant_for(model, use_ordered_embeddings=is_clustered)
    assistant.save_pretrained(tmp_path)

    def reference(text, drafted):
        outputs = twin.model(torch.tensor([text[:-1]]), return_shared_kv_states=True)
        shared = dict(outputs.shared_kv_states)
        shared["sliding_attention"] = [x[:, :, -model.config.sliding_window :] for x in shared["sliding_attention"]]
        state = outputs.last_hidden_state[:, -1:]
        for token in (text[-1], *drafted):
            joined = torch.cat((twin.get_input_embeddings()(torch.tensor([[token]])), state), -1)
            found = assistant(
                inputs_embeds=joined, position_ids=torch.tensor([[len(text) - 1]]), shared_kv_states=shared
            )
            state = found.last_hidden_state
        logits = found.logits[0, 0]
        return logits.where(logits > logits.min(), -torch.inf) if is_clustered else logits

    assert_logits_match(accelerate_awq(model, draft=tmp_path), reference, tolerance=5e-3)


def test_it_changes_no_token_also_as_transformers_own_argument():
    model = target()
    assistant = assistant_for(model)
    before = copy.deepcopy(assistant.state_dict())
    assert_lossless(model, NAME, draft=assistant)
    expected = twin_of(accelerate_awq(model)).generate(prompt(9), max_new_tokens=12)
    with always_drafting():
        assert torch.equal(model.generate(prompt(9), max_new_tokens=12, assistant_model=assistant), expected)
    assert last_request(model).on_engine
    assert NAME in engine_of(model).stats().acceptance
    torch.testing.assert_close(assistant.state_dict(), before, rtol=0, atol=0)


def test_one_for_another_model_is_refused_by_name():
    with pytest.raises(ValueError, match=f"The assistant {NAME} reads states of 64 features, and the model has 128"):
        accelerate_awq(target(), draft=assistant_for(target(), backbone_hidden_size=64))
    with pytest.raises(
        ValueError, match=f"The assistant {NAME} reads a cache of sliding_attention that the model does"
    ):
        accelerate_awq(tiny_architecture("llama"), draft=assistant_for(target()))
