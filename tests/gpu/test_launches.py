"""What a replay launches around the model's graph. test_compiled_only.py counts what that graph launches."""

from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from accelerate_awq import accelerate_awq, quantize
from accelerate_awq.custom_ops import ops, torch_compat
from support.graphs import simulated_graphs
from support.launches import launches_of, torch_launches
from support.models import prompt, tiny

QWEN = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}
SAMPLING = ["maxima_kernel", "weigh_kernel", "choose_kernel"]


class Recordings:
    """Notes the ops of a recording, and the model's graph as one."""

    def __init__(self):
        self.calls = []

    def note(self, op, args):
        self.calls.append((op, args))
        return args

    def compile(self, graph, inputs, options):
        def call(*args):
            before = len(self.calls)
            results = graph.forward(*args)
            if len(self.calls) > before:
                self.calls[before:] = [("model", ())]
            return results

        return call

    def launches_of_the_last(self):
        start = max(index for index, (op, _) in enumerate(self.calls) if op == ops.feed)
        launches = []
        for op, args in self.calls[start:]:
            if op == ops.norm_linears:  # the head's
                launches.append("head")
            elif op in ops.BY_TARGET:
                launches += launches_of(ops.BY_TARGET[op].name, args)
            else:
                launches += [op] if op == "model" else torch_launches(op)
        return launches


@pytest.fixture(scope="module")
def shared():
    recordings = Recordings()
    with (
        simulated_graphs(recordings.note),
        mock.patch.object(torch_compat, "compile_with_inductor", recordings.compile),
    ):
        model = quantize(tiny("qwen2", num_hidden_layers=1).to(torch.float16), method="rtn")
        yield accelerate_awq(model, speculate=False), recordings


@pytest.mark.parametrize("rows", [1, 64])
@pytest.mark.parametrize(
    ("options", "choice"),
    [
        ({"do_sample": False}, ["maxima_kernel", "greedy_kernel"]),
        (QWEN, ["_to_copy", "penalize_kernel", *SAMPLING]),
        ({"do_sample": True, "top_k": 50}, ["_to_copy", *SAMPLING]),
    ],
    ids=["greedy", "Qwen's", "top-k"],
)
def test_launches_around_the_model(shared, rows, options, choice):
    """The last copy keeps a few logits, by which the replay is checked."""
    model, recordings = shared
    recordings.calls.clear()
    model.generate(prompt(3, rows), max_new_tokens=3, eos_token_id=None, **options)
    assert recordings.launches_of_the_last() == ["feed_kernel", "model", "head", *choice, "copy_"]
