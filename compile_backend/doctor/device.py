"""Run every kernel and a compiled model on the device that is here, against the references."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from accelerate_awq.api import accelerate_awq, quantize
from accelerate_awq.custom_ops.device_registry import references_only
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.ops.registry import OPS, Op
from accelerate_awq.custom_ops.ops.samples import Arguments, Samples
from accelerate_awq.custom_ops.runtime import fallback_log
from accelerate_awq.custom_ops.runtime.notices import FallbackWarning
from accelerate_awq.custom_ops.runtime.tensor_trees import difference, map_tensors
from accelerate_awq.custom_ops.tuning.tuner import TunedKernel
from accelerate_awq.custom_ops.weights.layouts import ROWS_INT8
from accelerate_awq.doctor.cases import SMOL_360M, UNUSUAL, layer_cases
from accelerate_awq.doctor.findings import Check
from accelerate_awq.generation.generate import warm_up

_SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 512, "head_dim": 64}
_FAMILIES = {"qwen3": {}, "mistral": {"sliding_window": 12}}
_SETTINGS = {"eos_token_id": None, "pad_token_id": 0, "max_new_tokens": 8}
_PROMPT_LEN = 10


def check_kernels(where: torch.device) -> Iterator[Check]:
    device = device_for(where)
    kernels = device.kernels
    yield Check(f"kernels: {kernels.description}", next(iter(fallback_log.reasons(kernels.tuning_log)), None))
    for dtype, layer, rows in (
        (torch.float16, SMOL_360M, (1, 4, 50, 600)),
        (torch.float32, UNUSUAL, (1,)),
        (torch.bfloat16, UNUSUAL, (1, 4, 200)),
    ):
        samples = Samples(where, dtype, device.current_layout.name)
        for op, args in layer_cases(samples, layer, rows):
            yield from _check_call(OPS[op], args, dtype)
    if kernels.int8_layout == ROWS_INT8.name:
        args = Samples(where, torch.float16, ROWS_INT8.name).norm_gated(200, 1024, [512, 512], 128)
        yield from _check_call(OPS["norm_gated"], args, torch.float16)


def _check_call(op: Op, args: Arguments, model_dtype: torch.dtype) -> Iterator[Check]:
    """Every configuration that tuning could select."""
    kernel = op.kernel_for(args)
    if isinstance(kernel, TunedKernel):
        expected = kernel.expected(args)
        configs = kernel.tunable.candidates(args, kernel.compiler.chip(args[0].device))
        kernel.build(configs, args)
        for config in configs:
            name = f"{op.name} ({kernel.tunable.shape(args)}): {config}"
            yield Check(name, kernel.problem_with(config, args, expected))
    elif kernel is not None:
        copies = map_tensors(torch.clone, args)
        with references_only():
            expected = op.checked(op.reference(*copies), copies)
        actual = op.checked(kernel(*args), args)
        dtype = args[0].dtype if args[0].is_floating_point() else model_dtype
        name = f"{op.name} ({'x'.join(map(str, args[0].shape))}, {str(dtype).removeprefix('torch.')})"
        yield Check(name, difference(actual, expected, op.precision(args, dtype)))


def check_models(where: torch.device) -> Iterator[Check]:
    for family, changes in _FAMILIES.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", FallbackWarning)
            problem, runner = _problem_with_model(family, changes, where)
        fallbacks = [str(warning.message) for warning in caught if warning.category is FallbackWarning]
        yield Check(f"generate with a synthetic {family}: {runner}", fallbacks[0] if fallbacks else problem)


def _problem_with_model(family: str, changes: dict[str, int], where: torch.device) -> tuple[str | None, str]:
    """Each request comes three times, as a graph is first replayed unchecked in its third call."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, num_attention_heads=4, num_key_value_heads=2, **_SIZES, **changes)
    model = quantize(AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval(), method="rtn").to(where)
    eager_reason = warm_up(accelerate_awq(model))
    if eager_reason is not None:
        return f"the step is eager, because {eager_reason}", "eager"
    for rows in (1, 1, 1, 5, 5, 5):
        prompt = torch.randint(1, config.vocab_size, (rows, _PROMPT_LEN), device=where)
        problem = (
            _problem_with_logits(model, prompt)
            or _problem_with_tokens(model, prompt, top_k=1)
            or _problem_with_tokens(model, prompt, top_k=3)
        )
        if problem:
            return f"a batch of {rows} {problem}", "failed"
    with model.generate.engines.session() as session:
        if (summary := session.engine.report().summary) is None or model.generate.last_request.eager:
            return "the step was not compiled", "eager"
        return None, summary.runner


def _problem_with_logits(model: Any, prompt: Tensor) -> str | None:
    """A call that asks for logits takes transformers' loop."""
    output = model.generate(prompt, do_sample=False, output_logits=True, return_dict_in_generate=True, **_SETTINGS)
    return difference(torch.stack(output.logits, dim=1), _reference_logits(model, output.sequences), torch.bfloat16)


def _problem_with_tokens(model: Any, prompt: Tensor, top_k: int) -> str | None:
    """An ordinary call takes the engine's loop and sampler. Up to rounding, each token is among the best `top_k`."""
    sampling = {"do_sample": False} if top_k == 1 else {"do_sample": True, "top_k": top_k}
    sequences = model.generate(prompt, **sampling, **_SETTINGS)
    if not model.generate.last_request.on_engine:
        return "ran in transformers' loop, and not in the engine"
    logits = _reference_logits(model, sequences)
    chosen = logits.gather(-1, sequences[:, _PROMPT_LEN:, None])
    least_allowed = logits.topk(top_k).values[..., -1:]
    if problem := difference(chosen.minimum(least_allowed), least_allowed, torch.bfloat16):
        return f"chose a token outside the top {top_k}: its logit {problem}"
    return None


def _reference_logits(model: Any, sequences: Tensor) -> Tensor:
    """Those from which each token after the prompt should have been chosen."""
    with torch.no_grad(), references_only():
        return model(sequences[:, :-1]).logits[:, _PROMPT_LEN - 1 :]
