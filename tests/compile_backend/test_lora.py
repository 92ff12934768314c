"""LoRA through PEFT, on the frozen 4-bit layers."""

import pytest
import torch

from accelerate_awq import accelerate_awq, explain
from support.models import GREEDY, assert_same_generation, prompt, tally, twin_of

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


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_is_refused_and_not_lost(qwen, adapters, safe_merge):
    model = peft.PeftModel.from_pretrained(qwen.load(mode="eager"), adapters[0])
    before = model(prompt(5)).logits
    with pytest.raises(RuntimeError, match="Keep the adapter unmerged"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(model(prompt(5)).logits, before)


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
