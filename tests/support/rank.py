"""One rank of a tensor-parallel test. It asserts for itself, and the first prints what all have found as JSON."""

import json
import os
import sys
import warnings
from unittest import mock

import pytest
import torch

from accelerate_awq import explain, load
from accelerate_awq.custom_ops.runtime.notices import FallbackWarning
from accelerate_awq.engine.execution.paged_model import PagedModel
from accelerate_awq.model_patches.parallel import ranks
from support.graphs import simulated_graphs
from support.models import GREEDY, Sample, assert_same_generation, batch_fallback, prompt, tally, twin_of

OPTIONS = {"dtype": torch.float32, "device_map": "cpu", "attn_implementation": "eager"}


def check_sample(name, mode):
    sample = Sample(name)
    model = sample.load(tensor_parallel=True, mode=mode)
    assert sample.error(model) < (0.02 if "fast" in name else 0.002), name
    assert sample.continues(model), name
    assert tally(model)[0] == (0 if mode == "eager" else 15)
    return model


def check_everything(name, folder):
    model, sample = check_sample(name, "reduce-overhead"), Sample(name)
    results = model.generate_batch([sample.input_ids[0].tolist(), [5, 6]], **GREEDY)
    assert results["req_0"].generated_tokens == sample.greedy[0].tolist()
    assert batch_fallback(model) is None
    torch.manual_seed(int(os.environ["RANK"]))
    for extra in ({}, {"num_beams": 2}):
        sampled = model.generate(prompt(4), do_sample=True, temperature=2.0, max_new_tokens=8, **extra).tolist()
        assert all(other == sampled for other in ranks.all_gather(sampled))
    with pytest.raises(ValueError, match="only a part"):
        model.save_pretrained(folder)
    with pytest.raises(ValueError, match="max_time"):
        model.generate(prompt(4), max_time=1)
    with pytest.raises(RuntimeError, match="other ranks"):
        model(prompt(4)).logits.sum().backward()
    return explain(model)


def is_follower():
    return os.environ["RANK"] != "0"


def check_doubt(name):
    """A self-check that fails on one rank sends all of them down the eager path."""
    sample, stock = Sample(name), PagedModel._compiled
    model = sample.load(tensor_parallel=True)

    def bind_wrongly(*arguments):
        right = stock(*arguments)

        def negated():
            hidden, *others = right.run_layers()
            return [-hidden, *others]

        return right._replace(run_layers=negated) if is_follower() else right

    with mock.patch.object(PagedModel, "_compiled", bind_wrongly), pytest.warns(FallbackWarning, match="self-check"):
        assert sample.continues(model)
    assert tally(model)[0] == 0


def check_moved_weight(name):
    """If a weight moves on one rank only, all record again. Alone, that rank would wait for the others for ever."""
    sample = Sample(name)
    with simulated_graphs() as graphs:
        model = sample.load(tensor_parallel=True)
        assert sample.continues(model)
        recorded, weight = graphs.recorded, model.model.norm.weight
        if is_follower():
            weight.data = weight.data.clone()
        assert sample.continues(model)
    assert graphs.recorded == 2 * recorded > 0


def check_rounded_cache(name):
    """Each rank has the statistics of its own heads."""
    sample, options = Sample(name), {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    model = sample.load(tensor_parallel=True, kv_cache_dtype="int8")
    logits = model.generate(sample.input_ids, **options).logits[0]
    assert (logits - sample.logits[:, -1]).norm() < 0.02 * logits.norm()
    assert "KV cache     int8" in explain(model)


def share_of(folder):
    model, whole = load(folder, tensor_parallel=True, mode="eager", **OPTIONS), load(folder, **OPTIONS)
    assert_same_generation(model, twin_of(whole), prompt(5), max_new_tokens=4)
    held = [sum(x.untyped_storage().nbytes() for x in each.base_model.layers.buffers()) for each in (model, whole)]
    return held[0] / held[1]


if __name__ == "__main__":
    torch.distributed.distributed_c10d._unpickler = None  # nothing that a rank receives may be unpickled
    warnings.simplefilter("error", FallbackWarning)
    names, folders = json.loads(sys.argv[1]), sys.argv[2:]
    found = {"report": check_everything("llama-gemv-g32", folders[0] + "-saved")}
    found["split"] = {name: len(check_sample(name, "eager").shards.inputs) for name in names}
    found["shares"] = list(map(share_of, folders))
    check_doubt("qwen2-gemm")
    check_moved_weight("qwen2-gemm")
    check_rounded_cache("qwen2-gemm")
    everyone = ranks.all_gather(found)
    if os.environ["RANK"] == "0":
        print(json.dumps(everyone))
