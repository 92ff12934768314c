"""The nine checkpoints that other tools wrote, against the values that came with them."""

import pytest
import torch
from transformers import LogitsProcessor

from accelerate_awq import explain
from support.models import SAMPLES, STEP_GRAPHS, Sample, compilations, summary, tally

FUSED = {"norm_linears": 2 + 1, "paged_attention": 2, "linear_residual": 4, "norm_gated": 2}  # 2 layers and the head


class Dictate(LogitsProcessor):
    """Makes `generate` write the given tokens, so that each step's logits are those of a known prompt."""

    def __init__(self, tokens):
        self.tokens = tokens

    def __call__(self, input_ids, scores):
        position = min(input_ids.shape[1], self.tokens.shape[1] - 1)
        return torch.zeros_like(scores).scatter(1, self.tokens[:, position, None], 1.0)


def stepwise_error(sample, model):
    output = model.generate(
        sample.input_ids[:, :1],
        logits_processor=[Dictate(sample.input_ids)],
        max_new_tokens=24,
        do_sample=False,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return (torch.stack(output.logits, dim=1) - sample.logits).abs().max()


def test_all_nine_are_here():
    assert len(SAMPLES) == 9


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_eager_and_compiled(name, dtype):
    sample = Sample(name)
    tolerance = 0.05 if dtype == torch.float16 else 0.02 if "gemv-fast" in name else 0.002
    eager, compiled = sample.load(dtype=dtype, mode="eager"), sample.load(dtype=dtype)
    for model in (eager, compiled):
        assert sample.continues(model)
        assert sample.error(model) < tolerance
        assert stepwise_error(sample, model) < tolerance

    assert tally(eager) == (0, {'mode is "eager"': 23})
    assert compilations(eager) == 0
    assert tally(compiled) == (23, {})
    assert compilations(compiled) == STEP_GRAPHS
    assert summary(compiled).ops == FUSED
    assert not summary(compiled).without_kernel
    assert "kernels      native" in explain(compiled)
    assert explain(compiled).endswith("fallbacks    none")


def test_bfloat16_activations_meet_float16_scales():
    sample = Sample("mistral-gemm")
    model = sample.load(dtype="auto")
    assert model.dtype == torch.bfloat16
    assert stepwise_error(sample, model) < 0.2
    assert summary(model).ops == FUSED
