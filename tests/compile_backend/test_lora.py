"""LoRA through PEFT, on the frozen 4-bit layers."""

import pytest
import torch

from accelerate_awq import accelerate_awq, explain, load, quantize
from support.models import (
    GREEDY,
    assert_same_generation,
    last_request,
    prompt,
    summary,
    tally,
    tiny,
    twin_of,
    unwrapped,
)

peft = pytest.importorskip("peft")


def lora(**settings):
    return peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM", **settings)


@pytest.fixture(scope="module")
def adapters(qwen, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate("ab"):
        torch.manual_seed(seed)
        peft.get_peft_model(twin_of(qwen.model), lora(init_lora_weights=False)).save_pretrained(folder / name)
    return folder / "a", folder / "b"


def test_adapters_attached_afterwards_are_switched_and_disabled(qwen, adapters):
    model, twin = qwen.load(), twin_of(qwen.model)
    assert qwen.continues(model)
    answers = []
    for step in (
        lambda each: each.load_adapter(adapters[0], "a"),
        lambda each: (each.load_adapter(adapters[1], "b"), each.set_adapter("b")),
        lambda each: each.disable_adapters(),
        lambda each: (each.enable_adapters(), each.set_adapter("a")),
    ):
        step(model), step(twin)
        answers.append(
            assert_same_generation(model, twin, qwen.input_ids, eos_token_id=None).sequences[0, -16:].tolist()
        )
        assert tally(model) == (15, {})
    assert answers[1] != answers[0] == answers[3] != answers[2] == qwen.greedy[0].tolist()


def test_a_peft_model_is_accelerated(qwen, adapters):
    base = qwen.load()
    del base.generate
    model, twin = (peft.PeftModel.from_pretrained(each, adapters[0]) for each in (base, twin_of(base)))
    assert accelerate_awq(model) is model
    assert_same_generation(model, twin, qwen.input_ids, eos_token_id=None)
    assert tally(base) == (15, {})
    assert "14 layers in 4 bits" in explain(model)
    with model.disable_adapter():
        assert torch.equal(model.generate(qwen.input_ids, **GREEDY)[:, -16:], qwen.greedy)


def with_adapter(base, **settings):
    torch.manual_seed(0)
    defaults = {"r": 16, "lora_alpha": 4, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **defaults | settings)).eval()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.float16, 0.05)], ids=str)
def test_an_adapter_on_all_layers_undoes_no_fusion(qwen, dtype, tolerance):
    base = qwen.load(dtype=dtype)
    twin, model = with_adapter(twin_of(base), lora_dropout=0.1), with_adapter(base, lora_dropout=0.1)
    assert_same_generation(model, twin, qwen.input_ids, tolerance, eos_token_id=None, max_new_tokens=6)
    assert qwen.continues(qwen.model)
    found, plain = summary(model), summary(qwen.model)
    assert found.ops == {"norm_linears": 5, "paged_attention": 2, "linear_residual": 4, "add_lora": 8}
    # add_lora, its results, those of gate and up, and picking the adapters of the rows that need logits
    assert found.fused_calls <= plain.fused_calls + 8 + 12 + 4 + 1
    assert found.is_batch_invariant or dtype == torch.float32
    assert explain(model).endswith("fallbacks    none")


@pytest.mark.parametrize(
    ("family", "settings", "updates"),
    [
        ("llama", {"rank_pattern": {"k_proj": 3, "up_proj": 5}, "use_rslora": True}, 6),
        ("llama", {"target_modules": ["v_proj", "up_proj", "lm_head"]}, 3),
        ("llama", {"target_modules": ["q_proj"], "lora_bias": True}, 0),
        ("gemma2", {}, 4),
        ("phi3", {}, 4),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_other_adapters_and_layers_give_the_twin_s_answer(family, settings, updates):
    model, twin = (with_adapter(tiny(family, num_hidden_layers=1), **settings) for _ in range(2))
    assert_same_generation(accelerate_awq(model), twin, prompt(7), max_new_tokens=4)
    assert (tally(model), summary(model).ops["add_lora"]) == ((3, {}), updates)


def test_a_cached_prefix_is_never_reused_after_a_change_of_adapter(qwen, adapters):
    model, twin = (peft.PeftModel.from_pretrained(each, adapters[0]) for each in (qwen.load(), twin_of(qwen.model)))
    text, earlier = prompt(150), []

    def layer(each):
        return unwrapped(each).model.layers[0].self_attn.q_proj

    def generate(each):
        output = each.generate(text, max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
        return output.logits[0]

    for change in (
        lambda each: None,
        lambda each: layer(each).lora_B["default"].weight.data.mul_(-1),
        lambda each: layer(each).set_scale("default", 3),
        lambda each: (each.load_adapter(adapters[1], "other"), each.set_adapter("other")),
        lambda each: each.base_model.disable_adapter_layers(),
    ):
        change(model), change(twin)
        expected = generate(twin)
        assert not any(torch.allclose(expected, other, atol=4e-3) for other in earlier)
        for is_known in (False, True):
            torch.testing.assert_close(generate(model), expected, atol=2e-3, rtol=0)
            assert (last_request(model).cached > 0) == is_known
        earlier.append(expected)


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_is_refused_and_not_lost(qwen, adapters, safe_merge):
    model = peft.PeftModel.from_pretrained(qwen.load(mode="eager"), adapters[0])
    before = model(prompt(5)).logits
    with pytest.raises(RuntimeError, match="Keep the adapter unmerged"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(model(prompt(5)).logits, before)


def test_an_adapter_is_merged_into_the_dequantised_model_and_quantised_again(qwen, adapters, tmp_path):
    def logits(model):
        return model(prompt(32)).logits.detach()

    expected = logits(peft.PeftModel.from_pretrained(qwen.load(), adapters[0]))
    merged = peft.PeftModel.from_pretrained(qwen.load().dequantize(), adapters[0]).merge_and_unload()
    torch.testing.assert_close(logits(merged), expected, atol=2e-3, rtol=0)
    quantize(merged, method="rtn").save_pretrained(tmp_path)
    again = load(tmp_path, device_map="cpu")
    assert "14 layers in 4 bits" in explain(accelerate_awq(again, mode="eager"))
    assert (logits(again) - expected).norm() < 0.5 * (logits(qwen.model) - expected).norm()


@pytest.mark.parametrize("use_dora", [False, True])
def test_an_adapter_trains_as_on_the_twin(qwen, use_dora):
    histories = []
    for base in (qwen.load(), twin_of(qwen.model)):
        torch.manual_seed(0)
        model = peft.get_peft_model(base, lora(use_dora=use_dora)).train()
        optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 0.01)
        histories.append([])
        for _ in range(12):
            loss = model(prompt(16, 2), labels=prompt(16, 2)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            histories[-1].append(loss.item())
    assert histories[0][-1] < 0.7 * histories[0][0]
    assert histories[0] == pytest.approx(histories[1], rel=0.02)
