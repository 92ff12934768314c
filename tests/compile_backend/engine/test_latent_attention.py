"""Models with latent attention, whose step reads copies of the weights that expand the latents."""

import copy
from functools import cache

import pytest
import torch
from transformers import DynamicCache

from accelerate_awq import accelerate_awq, explain, quantize
from accelerate_awq.custom_ops.runtime.notices import FallbackWarning
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT
from support.architectures import compare, tiny_architecture
from support.graphs import simulated_graphs
from support.models import (
    GREEDY,
    assert_same_generation,
    engine_of,
    last_request,
    prompt,
    summary,
    tally,
    twin_of,
    warns_once,
)

SHORT = GREEDY | {"max_new_tokens": 5, "eos_token_id": None}


def rounded(name="deepseek_v3", **options):
    return accelerate_awq(quantize(tiny_architecture(name), method="rtn"), **options)


shared = cache(rounded)


def with_adapter(model, layers, **settings):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    model.add_adapter(peft.LoraConfig(r=4, target_modules=layers, init_lora_weights=False, **settings))
    return model.eval()


@pytest.mark.parametrize(("name", "layers"), [("deepseek_v3", 2), ("kimi_linear", 1)])  # which is a hybrid
def test_the_step_attends_to_the_latents_and_gives_the_twin_s_answers_alone_and_in_a_batch(name, layers):
    model = shared(name)
    assert compare(model).kind == "compiled"
    assert summary(model).ops["latent_attention"] == layers
    assert summary(model).is_batch_invariant
    assert explain(model).splitlines()[-1].split() == ["fallbacks", "none"]


def test_a_caller_s_cache_is_continued_and_holds_the_twin_s_latents():
    model = shared("deepseek_v3")
    models = model, twin_of(model)
    caches, ids = [DynamicCache(config=model.config) for _ in models], prompt(9)
    for added in (prompt(0), prompt(4, seed=1)):
        given = torch.cat((ids, added), 1)
        ids, expected = (m.generate(given, **SHORT, **{CACHE_ARGUMENT: c}) for m, c in zip(models, caches, strict=True))
        assert torch.equal(ids, expected)
        assert tally(model) == (4, {})
        held = ([(layer.keys, layer.values) for layer in each.layers] for each in caches)
        torch.testing.assert_close(*held, atol=1e-3, rtol=1e-3)


def test_replayed_steps_follow_a_write_that_torch_does_not_notice_and_copies_that_were_freed():
    with simulated_graphs() as graphs:
        model = copy.deepcopy(shared("deepseek_v3"))
        before = model.generate(prompt(20), **SHORT)
        for frees in (False, True):
            model.model.layers[1].self_attn.kv_b_proj.scales.data.mul_(-3)
            if frees:
                engine_of(model).release_memory()
                assert not engine_of(model)._model.latent_weights.by_path
            assert not torch.equal(assert_same_generation(model, twin_of(model), prompt(20), **SHORT).sequences, before)
    assert graphs.replayed > 8


@pytest.mark.parametrize(
    ("layers", "adapters"), [(["kv_b_proj", "o_proj"], "part of the graph"), (["o_proj"], "chosen for each row")]
)
def test_an_adapter_counts_and_so_does_its_training(layers, adapters):
    model = with_adapter(rounded(), layers)
    unaccelerated = with_adapter(twin_of(rounded()), layers)
    for _ in range(2):
        assert_same_generation(model, unaccelerated, prompt(9), **SHORT)
        for each in (model, unaccelerated):
            for name, weight in each.named_parameters():
                if f"{layers[0]}.lora_B" in name:
                    weight.data.mul_(-2)
    assert summary(model).ops["latent_attention"] == 2
    assert adapters in explain(model)


def test_an_adapter_on_the_expanding_layer_costs_neither_the_copies_nor_the_prefix():
    model = with_adapter(rounded(), ["kv_b_proj"])
    model.generate(prompt(100), **SHORT)
    copies = engine_of(model)._model.latent_weights.by_path
    model.generate(prompt(100), **SHORT)
    assert engine_of(model)._model.latent_weights.by_path is copies
    assert last_request(model).cached == 96


class Wrapper(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x).tanh()


def with_wrapper(model):
    attention = model.model.layers[0].self_attn
    attention.kv_b_proj = Wrapper(attention.kv_b_proj)
    return model


@pytest.mark.filterwarnings("ignore:`lora_bias=True` was passed")
@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("the bias", lambda model: with_adapter(model, ["kv_b_proj"], lora_bias=True)),
        ("the dropout", lambda model: with_adapter(model, ["kv_b_proj"], lora_dropout=1.0).train()),
        ("the code of Wrapper", with_wrapper),
    ],
)
def test_what_no_copy_can_hold_keeps_the_model_s_own_attention(part, change):
    model = change(rounded())
    assert_same_generation(model, change(twin_of(rounded())), prompt(9), **SHORT)
    assert f"because with ours the step would leave out {part} in model.layers.0" in " ".join(explain(model).split())


def test_a_hook_on_the_expanding_layer_sees_the_latents():
    model = rounded()
    twin = twin_of(model)
    for each in (model, twin):
        each.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda _, inputs, output: output.tanh())
    with warns_once(model, "has a forward hook"):
        assert_same_generation(model, twin, prompt(9), **SHORT)


def test_its_cache_is_not_rounded_and_a_warning_says_so():
    model = rounded(kv_cache_dtype="int8")
    with pytest.warns(FallbackWarning, match="has no effect, because latent attention cannot read a rounded cache"):
        assert_same_generation(model, twin_of(model), prompt(9), **SHORT)
