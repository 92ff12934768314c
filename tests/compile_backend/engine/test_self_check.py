"""A step that is far from the probe is judged against what rounding does to the same model."""

import pytest
import torch

from accelerate_awq import accelerate_awq
from accelerate_awq.custom_ops.runtime.notices import FallbackWarning
from accelerate_awq.engine.execution.preparation import Preparation
from accelerate_awq.engine.execution.probe import probe_text
from accelerate_awq.engine.execution.rounding import Rounding
from accelerate_awq.model_patches.paged.decoder import Decoder
from support.models import prompt, tally, tiny


def steps_with(monkeypatch, dtype, is_wrong):
    """Of a model whose check finds the last row negated for the texts of which `is_wrong(is_the_probe_s)`."""
    model = accelerate_awq(tiny("llama", num_hidden_layers=1).to(dtype))
    stock = Preparation._two_steps

    def two_steps(self, token_ids):
        logits = stock(self, token_ids)
        if self.model.eager_reason is None and is_wrong(token_ids == probe_text(Decoder(model))):
            logits[-1] *= -1
        return logits

    monkeypatch.setattr(Preparation, "_two_steps", two_steps)
    model.generate(prompt(4), max_new_tokens=4)
    return tally(model)[0]


def test_a_step_that_strays_on_the_probe_s_text_alone_stays_compiled(monkeypatch):
    assert steps_with(monkeypatch, torch.bfloat16, lambda is_probe: is_probe) == 3


def test_a_step_with_one_row_wrong_on_every_text_is_rejected(monkeypatch):
    with pytest.warns(FallbackWarning, match="in its self-check it gave logits that are .* off"):
        assert steps_with(monkeypatch, torch.bfloat16, lambda _: True) == 0


@pytest.mark.parametrize(
    ("own_error", "factor", "is_explained"),
    [(0.2, 1.4, True), (0.02, 1.4, False), (2.4, 0.0, False), (2.4, -1.0, False), (2.4, torch.nan, False)],
)
def test_the_margin_follows_the_model_s_own_error_up_to_a_limit(own_error, factor, is_explained):
    logits = torch.ones(5, 4, 8)
    assert Rounding([], logits, own_error).explains(logits * factor, [0, 1, 2, 3]) == is_explained
