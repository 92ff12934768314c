"""Which kernels Triton would build on an H100, found without building any. Use a process of its own.

The engine, the tuner and Triton's own specialisation are the real ones. No kernel runs: every projection gives zeros.
As a program it prints, as JSON, the kernels that are first needed in each part of a model's life.
"""

import json
import random
import zlib
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import wraps
from unittest import mock

import torch
import triton
from transformers import AutoModelForCausalLM

from accelerate_awq import accelerate_awq
from accelerate_awq.benchmark.shapes import shape_config
from accelerate_awq.custom_ops.devices.gpu import CUDA
from accelerate_awq.custom_ops.ops import OPS
from accelerate_awq.custom_ops.ops.samples import Samples
from accelerate_awq.custom_ops.runtime.chips import chip_named
from accelerate_awq.custom_ops.runtime.tensor_trees import map_tensors
from accelerate_awq.custom_ops.triton.offline import compiling_for
from accelerate_awq.custom_ops.tuning import tuner
from accelerate_awq.engine import SamplingParams
from accelerate_awq.model_patches.layers.linear import AwqLinear
from support.graphs import simulated_graphs
from support.models import open_engine, sequence

CHIP = chip_named("sm_90")
built, timed = {}, []


def on_meta(args):
    return map_tensors(lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"), args)


def note(*, key, fn, **_):
    built[fn.name, key] = None
    return True  # Triton then builds nothing


def only_launching(tunable):
    """Its launches reach Triton, and its results are the reference's. Probes, which nobody reads, take no memory."""
    run, probe = tunable.run, tunable.probe

    def stand_in(config, chip, args):
        results = run(config, chip, on_meta(args))
        if args[0].is_meta:
            return results
        with tuner.references_only():
            return OPS[tunable.op].reference(*args)

    return mock.patch.multiple(tunable, run=stand_in, probe=lambda args: probe(on_meta(args)))


def giving_zeros(op, shape):
    zeros = wraps(OPS[op].reference)(lambda *args: args[0].new_zeros(shape(*args)))
    return mock.patch.object(OPS[op], "reference", zeros)


def made_up_seconds(call, args):
    timed.append(call.args[0])
    return zlib.crc32(repr(call.args[0]).encode())


@contextmanager
def new_process():
    """Only the tuner's files are left of an earlier one."""
    from accelerate_awq.custom_ops.triton import experts, overlap_trial, projection_tuning, row_wise, tunable_kernels

    noise = mock.Mock(like=lambda x, *shape: None if x is None else x.new_empty(shape or x.shape))
    with ExitStack() as stack:
        for context in (
            compiling_for(CHIP),
            mock.patch.multiple(tuner, seconds=made_up_seconds, may_measure=lambda _: True),
            mock.patch.multiple(overlap_trial, chip_of=lambda _: CHIP, _is_faster=lambda *_: True),
            mock.patch.object(tuner, "difference", return_value=None),
            mock.patch.object(tuner.TunedKernel, "expected", return_value=None),
            *(mock.patch.object(user, "Noise", return_value=noise) for user in (experts, projection_tuning, row_wise)),
            giving_zeros("awq_matmul", lambda x, *rest: (*x.shape[:-1], rest[-1])),
            giving_zeros("paged_attention", lambda query, *_: query.shape),
            *map(only_launching, tunable_kernels.TUNABLE_KERNELS.values()),
            simulated_graphs(device=replace(CUDA)),
        ):
            stack.enter_context(context)
        yield


def one_layer_of(shape):
    """Its other layers would build nothing more. The weights are never read, so they are never in memory."""
    config = shape_config(shape).to_dict() | {"num_hidden_layers": 1, "layer_types": None, "vocab_size": 256}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(type(shape_config(shape))(**config), dtype=torch.float16).eval()
    for path, module in list(model.model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            weight = Samples("meta", torch.float16, "rows").weight(module.in_features, module.out_features, 128)
            model.model.set_submodule(path, AwqLinear(weight, None if module.bias is None else module.bias.data))
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, x in tensors.items():
                if x is not None:
                    real = (torch.rand if x.is_floating_point() else torch.empty)(x.shape, dtype=x.dtype)
                    tensors[name] = torch.nn.Parameter(real) if tensors is module._parameters else real
    return accelerate_awq(model, prefix_cache=False)


@contextmanager
def part(report, name):
    before, timed[:] = len(built), []
    yield
    report[name] = {"built": [kernel for kernel, _ in list(built)[before:]], "timed": len(timed)}


def main():
    report, choices = {}, random.Random(0)
    triton.knobs.runtime.jit_cache_hook = note
    for name in ("first request", "later process"):
        with new_process(), part(report, name):
            one_layer_of("qwen2.5-7b").generate(torch.arange(20)[None], max_new_tokens=4, do_sample=True)
    with new_process(), open_engine(one_layer_of("qwen2.5-0.5b"), max_batch=40) as engine:
        with part(report, "warm-up"):
            context = engine.warm_up_for_serving(None)
        with part(report, "serving"):
            for count, longest in ((1, 2), (2, 20), (3, 150), (40, 3), (5, 400), (1, 3000), (9, 900), (17, 9)):
                lengths = [min(choices.randint(longest // 2, longest), context - 4) for _ in range(count)]
                sampling = SamplingParams(temperature=0.7, top_k=count % 3, top_p=1 if count % 2 else 0.9)
                seqs = [sequence([1] * length, 3, sampling) for length in lengths]
                engine.add(seqs)
                engine.complete(seqs)
                assert [seq.finish_reason for seq in seqs] == ["length"] * count
    return report


if __name__ == "__main__":
    print(json.dumps(main()))
