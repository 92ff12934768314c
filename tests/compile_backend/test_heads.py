"""Decoders with no head, or with a classifier's."""

import copy
import inspect

import pytest
import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    Trainer,
    TrainingArguments,
)

from accelerate_awq import accelerate_awq, explain, load, quantize
from accelerate_awq.compiler import backend
from accelerate_awq.compiler.passes import run_passes
from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.runtime.notices import FallbackWarning
from accelerate_awq.model_patches.errors import CheckpointError
from accelerate_awq.model_patches.layers.linear import awq_layers
from support.models import edit_tensors, prompt, tiny, twin_of

KINDS = [AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Of one language model, unquantised and in 4 bits."""
    root = tmp_path_factory.mktemp("heads")
    model = tiny("llama", num_hidden_layers=1)
    model.save_pretrained(root / "float")
    quantize(model, method="rtn").save_pretrained(root / "awq")
    return root


def classifier(folder):
    return AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)


@torch.no_grad()
def output(model, rows=2, length=7, **options):
    mask = (torch.arange(length) < length - torch.arange(rows)[:, None]).long()
    return model(prompt(length, rows) * mask, attention_mask=mask, **options)[0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("source", ["float", "awq"])
def test_a_fresh_head_is_taken_and_load_keeps_it(folders, tmp_path, kind, source):
    torch.manual_seed(0)
    model = kind.from_pretrained(folders / source)
    for name, weight in model.named_parameters():
        if name == "score.weight":
            assert float(weight.detach().std()) == pytest.approx(model.config.initializer_range, rel=0.2)
    if source == "float":
        quantize(model, method="rtn")
    accelerate_awq(model, mode="eager").save_pretrained(tmp_path)
    again = load(tmp_path, device_map="cpu", mode="eager")
    assert (type(again), len(awq_layers(again))) == (type(model), 7)
    assert torch.equal(output(again), output(model))


def test_other_missing_weights_are_still_an_error(folders, tmp_path):
    classifier(folders / "awq").save_pretrained(tmp_path)
    with edit_tensors(tmp_path) as tensors:
        del tensors["score.weight"]
    with pytest.raises(CheckpointError, match=r"no values for score\.weight"):
        load(tmp_path)
    with pytest.raises(CheckpointError, match=r"lacks lm_head\.weight"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    with edit_tensors(tmp_path) as tensors:
        del tensors["model.norm.weight"]
    with pytest.raises(CheckpointError, match=r"lacks model\.norm\.weight\."):
        classifier(tmp_path)


@pytest.mark.parametrize("kind", KINDS)
def test_forward_is_one_fused_graph_for_all_sizes(folders, kind):
    model = kind.from_pretrained(folders / "awq")
    twin = twin_of(model)
    accelerate_awq(model)
    assert inspect.signature(model.forward) == inspect.signature(twin.forward)
    for rows, length in [(2, 7), (3, 20), (5, 5)]:
        torch.testing.assert_close(output(model, rows, length), output(twin, rows, length), atol=2e-3, rtol=0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        output(model)
    calls = {event.name.partition("::")[2] for event in profile.events()}
    assert {"norm_gated", "linear_residual"} <= calls
    assert "1 compiled so far" in explain(model)
    assert explain(model).endswith("fallbacks    none")


def test_a_fused_forward_follows_the_model_and_says_when_it_is_eager(folders):
    model = accelerate_awq(classifier(folders / "awq"))
    before = output(model)
    other = copy.deepcopy(model)
    other.model.norm.weight.data.neg_()
    torch.testing.assert_close(output(other), -before)
    with pytest.raises(IndexError), torch.no_grad():
        model(torch.full((2, 7), 999), attention_mask=torch.ones(2, 7, dtype=torch.long))
    assert torch.equal(output(model), before)
    with pytest.warns(FallbackWarning, match="does not take output_hidden_states"):
        output(model, output_hidden_states=True)
    model.model.norm.register_forward_hook(lambda _, __, result: -result)
    with pytest.warns(FallbackWarning, match="norm has a forward hook"):
        torch.testing.assert_close(output(model), -before, atol=2e-3, rtol=0)
    output(model)  # with no second warning
    assert "forward is eager, because norm has a forward hook" in explain(model)


def test_a_graph_that_is_wrong_fails_its_self_check_and_is_never_used(folders, monkeypatch):
    def forgetting_a_residual(graph):
        run_passes(graph)
        node = graph.find_nodes(op="call_function", target=ops.linear_residual)[0]
        node.update_arg(1, node.args[0])

    monkeypatch.setattr(backend, "run_passes", forgetting_a_residual)
    model = classifier(folders / "awq")
    expected = output(twin_of(model))
    with pytest.warns(FallbackWarning, match="in its self-check the graph gave hidden states that are .*% off"):
        torch.testing.assert_close(output(accelerate_awq(model)), expected, atol=2e-3, rtol=0)
    torch.testing.assert_close(output(model), expected, atol=2e-3, rtol=0)
    assert "forward is eager, because in its self-check" in explain(model)


def test_a_classifier_trains_with_lora_is_saved_and_loads_again(folders, tmp_path):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    model = peft.get_peft_model(accelerate_awq(classifier(folders / "awq")), peft.LoraConfig(task_type="SEQ_CLS"))
    rows = [{"input_ids": ids, "labels": index % 3} for index, ids in enumerate(prompt(7, 6))]
    run = {"max_steps": 10, "learning_rate": 0.01, "gradient_checkpointing": True, "save_strategy": "no"}
    trainer = Trainer(model, TrainingArguments(tmp_path, report_to="none", use_cpu=True, **run), train_dataset=rows)
    trainer.train()
    logits = torch.from_numpy(trainer.predict(rows).predictions)
    assert logits.argmax(1).tolist() == [0, 1, 2, 0, 1, 2]
    assert "1 compiled so far" in explain(model)
    model.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(classifier(folders / "awq"), tmp_path)
    torch.testing.assert_close(again(prompt(7, 6)).logits.detach(), logits, atol=2e-3, rtol=0)
