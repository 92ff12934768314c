"""Generating stays compiled while a model is trained, and afterwards."""

import pytest
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from accelerate_awq import accelerate_awq, explain, quantize
from accelerate_awq.model_patches import hf_compat
from support.models import GREEDY, number_tokenizer, prompt, tally, tiny, twin_of, unwrapped, warns_once

peft = pytest.importorskip("peft")
trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

TEXTS = [" ".join(map(str, row)) for row in prompt(6, 4).tolist()]


def small():
    return tiny("llama", num_hidden_layers=1)


def tokenizer():
    numbers = number_tokenizer()
    numbers.pad_token = "0"
    numbers.eos_token = "1"
    return numbers


def short_run(folder):
    run = {"max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 0.02, "save_strategy": "no"}
    return run | {"output_dir": folder, "report_to": "none", "use_cpu": True, "disable_tqdm": True}


def plain_trainer(model, adapter, folder):
    rows = [{"input_ids": row, "labels": row} for row in prompt(6, 4)]
    arguments = TrainingArguments(gradient_checkpointing=True, **short_run(folder))
    return Trainer(peft.get_peft_model(model, adapter), arguments, train_dataset=rows)


def sft_trainer(model, adapter, folder):
    rows = datasets.Dataset.from_dict({"text": TEXTS})
    arguments = trl.SFTConfig(**short_run(folder))
    return trl.SFTTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer(), peft_config=adapter)


def grpo_trainer(model, adapter, folder):
    def reward(completion_ids, **_):
        return [float(ids[0]) for ids in completion_ids]

    rows = datasets.Dataset.from_dict({"prompt": TEXTS})
    arguments = trl.GRPOConfig(num_generations=2, max_completion_length=4, **short_run(folder))
    return trl.GRPOTrainer(model, reward, arguments, rows, processing_class=tokenizer(), peft_config=adapter)


def answer(model):
    return model.generate(prompt(9), eos_token_id=None, **GREEDY)[0].tolist()


@pytest.mark.parametrize(
    ("make_trainer", "has_adapter"),
    [(plain_trainer, True), (sft_trainer, True), (grpo_trainer, True), (grpo_trainer, False)],
)
def test_a_model_in_training_gives_its_twin_s_tokens_from_compiled_steps(make_trainer, has_adapter, tmp_path):
    """Without an adapter, mixed precision wraps the very `forward` that `generate` calls."""
    model = accelerate_awq(quantize(small(), method="rtn") if has_adapter else small())
    untrained = answer(twin_of(model))
    adapter = peft.LoraConfig(task_type="CAUSAL_LM") if has_adapter else None
    trainer = make_trainer(model, adapter, tmp_path)
    twin = peft.get_peft_model(quantize(small(), method="rtn").dequantize(), adapter) if has_adapter else small()
    answers = []

    def compare():
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        assert not unwrapped(twin).load_state_dict(trained, strict=False).unexpected_keys
        answers.append(answer(trainer.model))
        assert answers[-1] == answer(twin)
        assert tally(model) == (15, {})

    class Comparing(TrainerCallback):
        def on_step_end(self, *_, **__):
            if make_trainer is grpo_trainer:
                assert tally(model) == (3, {})
            compare()

    trainer.add_callback(Comparing())
    trainer.train()
    compare()
    assert len(answers) == 3
    assert answers[-1] != untrained
    assert "0 eager" in explain(model)
    assert "prefix cache off" not in explain(model)


def test_gradient_checkpointing_keeps_its_hook_and_changes_no_step():
    model = accelerate_awq(small()).requires_grad_(False)
    expected = answer(model)
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    for _ in range(2):
        assert answer(model) == expected
        assert tally(model) == (15, {})
        model.gradient_checkpointing_disable()
    assert len(model.generate.engines._entries) == 1
    assert model.get_input_embeddings()(prompt(3)).requires_grad


def test_dropout_stays_in_the_compiled_step_and_no_prefix_is_reused():
    torch.manual_seed(0)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, init_lora_weights=False)
    model = accelerate_awq(peft.get_peft_model(small(), adapter)).train()
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    first, second = (model.generate(prompt(9), **options).logits[0] for _ in range(2))
    assert not torch.equal(first, second)
    assert tally(model) == (1, {})
    assert "off, because the model is in training mode with dropout" in explain(model)


def test_a_trainer_s_wrapper_does_not_hide_the_user_s_own():
    model = small()
    stock = model.forward
    model.forward = lambda *args, **kwargs: stock(*args, **kwargs)
    trl.trainer.utils.add_fused_lm_head(model)
    assert not hf_compat.has_trainer_forward(model)


def test_a_batch_that_runs_eagerly_warns_too():
    model = accelerate_awq(small())
    model.model.embed_tokens.register_forward_hook(lambda *_: None)
    with warns_once(model, "model.embed_tokens has a forward hook"):
        model.generate_batch([[3, 4]], max_new_tokens=2)
        model.generate(prompt(3), max_new_tokens=2)
    model.model.norm.register_forward_hook(lambda *_: None)
    with torch.autocast("cpu"):
        model.generate(prompt(3), max_new_tokens=2, disable_compile=True)  # asked for, so without a warning
