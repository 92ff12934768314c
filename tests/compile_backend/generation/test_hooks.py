"""The private names of transformers may move. Then `generate` warns once, and is slower but right."""

import runpy
from pathlib import Path

import pytest
from transformers import GenerationMixin
from transformers.generation import utils

from accelerate_awq import accelerate_awq, explain
from accelerate_awq.custom_ops.runtime.notices import FallbackWarning
from support.models import assert_same_generation, last_request, prompt, tally, tiny, twin_of

pytestmark = pytest.mark.usefixtures("moved_names")


def rename(monkeypatch, name):
    monkeypatch.setattr(GenerationMixin, f"{name}_v2", getattr(GenerationMixin, name), raising=False)
    monkeypatch.delattr(GenerationMixin, name)
    for mode, method in utils.GENERATION_MODES_MAPPING.items():
        monkeypatch.setitem(utils.GENERATION_MODES_MAPPING, mode, f"{name}_v2" if method == name else method)


def test_without_the_sampling_hook_the_step_stays_compiled(qwen, monkeypatch):
    rename(monkeypatch, "_sample")
    with pytest.warns(FallbackWarning, match="slower loop .* has no _sample") as warnings:
        assert_same_generation(qwen.model, qwen.twin, prompt(9))
    assert sum(warning.category is FallbackWarning for warning in warnings) == 1
    assert (tally(qwen.model), last_request(qwen.model).on_engine) == ((15, {}), False)
    assert "fallback     generate keeps transformers' slower loop" in explain(qwen.model)


def test_eager_mode_needs_no_hook(monkeypatch):
    rename(monkeypatch, "_sample")
    model = tiny("llama")
    assert_same_generation(accelerate_awq(model, mode="eager"), twin_of(model), prompt(9))


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("model._sample()", ["_sample"]),
        ("getattr(model, '_hf_hook')", ["_hf_hook"]),
        ("from torch._dynamo import config", ["_dynamo"]),
        ("class Ours(Theirs):\n def _apply(self): ...", ["_apply"]),
        ("class Ours:\n def _own(self): self._kept = self._own()", []),
    ],
)
def test_the_lint_finds_private_names(source, found):
    check = runpy.run_path(str(Path(__file__).parents[3] / ".ci/private_names.py"))["foreign_names"]
    assert [name for _, name in check(source)] == found
