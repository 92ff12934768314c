"""Whatever has changed since the last call, nothing that was computed or traced before it is used."""

import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from accelerate_awq import accelerate_awq, explain
from accelerate_awq.compiler.fingerprint import Fingerprint, all_modules
from support.models import engine_of, last_request, prompt, tiny, twin_of

SHORT = {"do_sample": False, "max_new_tokens": 6}
TEXT = prompt(140)  # longer than a chunk


def small():
    return tiny("llama", num_hidden_layers=1)


def layer(model):
    return model.model.layers[0]


def set_activation(model, function):
    mlp = layer(model).mlp
    del mlp.act_fn
    mlp.act_fn = function


def fingerprint(model):
    return Fingerprint(model, all_modules(model))


@pytest.mark.parametrize("extra", [{}, {"output_scores": True}], ids=["our loop", "transformers' loop"])
def test_blocks_are_reused_only_at_the_same_positions(qwen, extra):
    model = qwen.load()
    for shift, is_known in [(5, False), (0, False), (5, True), (0, True)]:
        options = SHORT | {"position_ids": torch.arange(140)[None] + shift}
        assert torch.equal(model.generate(TEXT, **options, **extra), qwen.twin.generate(TEXT, **options))
        assert (last_request(model).cached > 0) == is_known


def test_a_new_numpy_scale_of_an_adapter_is_noticed():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False)
    twin = peft.get_peft_model(small(), config)
    model = accelerate_awq(copy.deepcopy(twin))
    for scale in np.array([1, 4], dtype=np.float32):
        for each in (model, twin):
            layer(each.get_base_model()).self_attn.v_proj.set_scale("default", scale)
        assert torch.equal(model.generate(TEXT, **SHORT), twin.generate(TEXT, **SHORT))
        assert last_request(model).cached == 0


@pytest.mark.parametrize(
    "make",
    [
        np.float32,
        lambda x: np.full(3, x),
        lambda x: partial(F.leaky_relu, negative_slope=x),
        lambda x: frozenset({x}),
        lambda x: bytes([x]),
        lambda x: (torch.tanh, torch.sigmoid)[x - 1],
    ],
)
def test_values_are_told_apart_by_content_also_on_disk(make):
    model, keys = small(), []
    for number in (1, 2, 1):
        layer(model).note = make(number)
        assert fingerprint(model).is_complete
        keys.append(fingerprint(model).key)
    assert keys[0] == keys[2] != keys[1]


def test_with_a_value_that_cannot_be_read_nothing_is_reused_or_loaded():
    model = small()
    layer(model).note = random.Random()
    accelerate_awq(model)
    for _ in range(2):
        model.generate(TEXT, **SHORT)
    assert (last_request(model).cached, engine_of(model)._model.num_loaded) == (0, 0)
    assert "a change in model.layers.0.note could go unnoticed" in explain(model)


CHANGES = [
    lambda model, x: layer(model).self_attn.k_proj.weight.data[3].add_(x),
    lambda model, x: setattr(model.lm_head, "weight", torch.nn.Parameter(model.lm_head.weight.roll(x, 0))),
    lambda model, x: model.model.rotary_emb.inv_freq.div_(1 + x),
    lambda model, x: setattr(layer(model).input_layernorm, "variance_epsilon", x / 4),
    lambda model, x: setattr(model.model.rotary_emb, "attention_scaling", np.float32(x)),
    lambda model, x: set_activation(model, partial(F.leaky_relu, negative_slope=x / 4)),
    lambda model, x: None,
]


def test_random_changes_between_calls_give_the_twin_s_tokens():
    numbers, twin = random.Random(0), small()
    model = accelerate_awq(twin_of(twin))
    for change in numbers.sample(CHANGES, len(CHANGES)):
        for amount in numbers.sample([1, 2, 3], 2):
            change(model, amount)
            change(twin, amount)
            options = SHORT | {"position_ids": torch.arange(140)[None] + numbers.choice([0, 0, 7])}
            assert torch.equal(model.generate(TEXT, **options), twin.generate(TEXT, **options))
