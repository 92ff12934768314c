"""Run every kernel and a compiled model on the device that is here, against the references."""

import warnings
from collections.abc import Iterator

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from accelerate_awq.api import accelerate_awq, quantize
from accelerate_awq.custom_ops.device_registry import references_only
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.ops.registry import OPS, Op
from accelerate_awq.custom_ops.ops.samples import Arguments, Samples
from accelerate_awq.custom_ops.runtime.notices import FallbackWarning
from accelerate_awq.custom_ops.runtime.tensor_trees import difference, map_tensors
from accelerate_awq.custom_ops.tuning.tuner import Tuned
from accelerate_awq.doctor.cases import SMOL_360M, UNUSUAL, layer_cases
from accelerate_awq.doctor.findings import Check
from accelerate_awq.generation.generate import warm_up

_SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 512, "head_dim": 64}
_FAMILIES = {"qwen3": {}, "mistral": {"sliding_window": 12}}


def check_kernels(where: torch.device) -> Iterator[Check]:
    device = device_for(where)
    kernels = device.kernels
    yield Check(f"kernels: {kernels.description}", next(iter(kernels.journal.fallbacks), None))
    for dtype, layer, rows in (
        (torch.float16, SMOL_360M, (1, 4, 50, 600)),
        (torch.float32, UNUSUAL, (1,)),
        (torch.bfloat16, UNUSUAL, (1, 4, 200)),
    ):
        samples = Samples(where, dtype, device.current_layout.name)
        for op, args in layer_cases(samples, layer, rows):
            yield from _check_call(OPS[op], args, dtype)


def _check_call(op: Op, args: Arguments, model_dtype: torch.dtype) -> Iterator[Check]:
    """Every configuration that tuning could select."""
    kernel = op.kernel_for(args)
    if isinstance(kernel, Tuned):
        expected = kernel.expected(args)
        configs = kernel.family.candidates(args, kernel.compiler.chip(args[0].device))
        kernel.build(configs, args)
        for config in configs:
            name = f"{op.name} ({kernel.family.shape(args)}): {config}"
            yield Check(name, kernel.problem_with(config, args, expected))
    elif kernel is not None:
        copies = map_tensors(torch.clone, args)
        with references_only():
            expected = op.compared(op.reference(*copies), copies), copies
        actual = op.compared(kernel(*args), args), args
        dtype = args[0].dtype if args[0].is_floating_point() else model_dtype
        name = f"{op.name} ({'x'.join(map(str, args[0].shape))}, {str(dtype).removeprefix('torch.')})"
        yield Check(name, difference(actual, expected, dtype))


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
    if obstacle := warm_up(accelerate_awq(model)):
        return f"the step is eager, because {obstacle}", "eager"
    settings = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, "max_new_tokens": 8}
    for rows in (1, 1, 1, 5, 5, 5):
        prompt = torch.randint(1, config.vocab_size, (rows, 10), device=where)
        output = model.generate(prompt, output_logits=True, return_dict_in_generate=True, **settings)
        with torch.no_grad(), references_only():
            expected = model(output.sequences[:, :-1]).logits[:, 9:]
        if problem := difference(torch.stack(output.logits, dim=1), expected, torch.bfloat16):
            return f"a batch of {rows} {problem}", "failed"
    with model.generate.engines.session() as session:
        if (summary := session.engine.runner.summary) is None or model.generate.last_request.eager:
            return "the step was not compiled", "eager"
        return None, summary.runner
