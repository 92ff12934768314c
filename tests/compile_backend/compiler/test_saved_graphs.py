"""A decode step that one process has traced serves the next, as long as nothing that it depends on has changed."""

import contextvars

import pytest
import torch
from transformers.models.llama import modeling_llama

from accelerate_awq import accelerate_awq, explain
from accelerate_awq.compiler import graph_cache
from accelerate_awq.compiler.fingerprint import Fingerprint, all_modules
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.runtime import disk_cache
from support.models import STEP_GRAPHS, assert_same_generation, compilations, engine_of, prompt, tally, tiny, twin_of
from support.processes import run_python


@pytest.fixture(autouse=True)
def entry(tmp_path, monkeypatch):
    """An empty cache for graphs, after one model has run. The kernels stay where they are."""
    assert device_for(torch.device("cpu")).kernels.by_op
    monkeypatch.setattr(disk_cache, "cache_folder", lambda: tmp_path)
    assert not is_loaded(accelerate_awq(tiny("llama")))
    [file] = (tmp_path / "graphs").iterdir()
    return file


def is_loaded(model, batch=1):
    assert_same_generation(model, twin_of(model), prompt(9, batch))
    return engine_of(model)._model.num_loaded > 0


def test_small_and_large_steps_are_each_found():
    model = accelerate_awq(tiny("llama"))
    for batch in (1, 20, 4):  # above 16 tokens torch computes a float32 layer, in a graph of its own
        is_loaded(model, batch)
    assert (engine_of(model)._model.num_loaded, compilations(model)) == (STEP_GRAPHS, STEP_GRAPHS + 1)
    later = accelerate_awq(tiny("llama"))
    assert all(is_loaded(later, batch) for batch in (20, 1))
    assert engine_of(later)._model.num_loaded == compilations(later) == STEP_GRAPHS + 1


def test_other_weights_and_lengths_need_no_tracing(monkeypatch):
    is_loaded(accelerate_awq(tiny("llama")), batch=2)
    model = accelerate_awq(tiny("llama"))
    model.lm_head.weight.data.mul_(2)
    monkeypatch.setattr(torch, "compile", None)
    assert is_loaded(model)
    assert_same_generation(model, twin_of(model), prompt(250))
    assert tally(model) == (15, {})
    assert f"{STEP_GRAPHS + 1} of them by an earlier process" in explain(model)


def test_a_setting_that_changes_later_is_noticed():
    model = accelerate_awq(tiny("llama"))
    assert is_loaded(model)
    assert is_loaded(model, batch=3)
    model.model.layers[1].self_attn.scaling *= 1.01
    is_loaded(model)
    assert compilations(model) > engine_of(model)._model.num_loaded


def test_patched_code_is_never_served_from_disk(monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
    stock = tiny("llama")
    assert not Fingerprint(stock, all_modules(stock)).is_complete
    assert not is_loaded(accelerate_awq(tiny("llama")))


@pytest.mark.parametrize("damage", ["cut short", "wrong"])
def test_a_damaged_entry_is_traced_again(entry, damage):
    if damage == "wrong":
        graphs = graph_cache.read_entries(entry.name)
        graph_cache.write_entries(entry.name, [x | {"source": x["source"].replace("silu", "gelu")} for x in graphs])
    else:
        entry.write_bytes(entry.read_bytes()[:-20])
    assert not is_loaded(accelerate_awq(tiny("llama")))
    assert is_loaded(accelerate_awq(tiny("llama")))


def test_requests_leave_no_context_variables_behind(entry):
    entry.unlink()
    model, counts = accelerate_awq(tiny("llama")), []
    for _ in range(4):
        assert not is_loaded(model)
        counts.append(len(contextvars.copy_context()))
    assert counts[1] == counts[-1]


def test_the_key_is_the_same_in_another_process_whatever_was_compiled_here(entry, fresh_dynamo):
    compiled = torch.compile(tiny("llama").model.norm.forward, backend="eager")
    compiled(torch.ones(128))
    assert any(name.startswith("__compiled_fn") for name in vars(modeling_llama))
    assert is_loaded(accelerate_awq(tiny("llama")))
    code = """
from accelerate_awq import accelerate_awq
from accelerate_awq.compiler.fingerprint import Fingerprint, all_modules
from support.models import tiny
print(Fingerprint(model := accelerate_awq(tiny("llama")), all_modules(model)).key)
"""
    assert run_python("-c", code).stdout.strip() + "-0-ids-paged_forward" == entry.name
