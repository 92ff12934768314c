"""A model in a process that lives long: mixed requests, too large ones, forks and its end."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from accelerate_awq.custom_ops.runtime import memory
from accelerate_awq.engine.kv_cache import sizing
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT
from support.models import GREEDY, compilations, prompt, tally
from support.processes import run_python

OPTIONS = [
    {},
    {"repetition_penalty": 1.3},
    {"no_repeat_ngram_size": 2, "min_new_tokens": 2},
    {"num_beams": 2},
    {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
    {"output_hidden_states": True},
    {"use_cache": False},
    {"eos_token_id": list(range(40))},
]


@st.composite
def requests(draw):
    batch, length = draw(st.sampled_from([1, 1, 2, 3, 5])), draw(st.integers(1, 20) | st.integers(245, 262))
    padding = [0, *(draw(st.integers(0, length - 1)) for _ in range(batch - 1))]
    mask = (torch.arange(length) >= torch.tensor(padding)[:, None]).long()
    options = GREEDY | {"max_new_tokens": draw(st.integers(2, 9)), "pad_token_id": 0, "return_dict_in_generate": True}
    ids = prompt(length, batch, draw(st.integers(0, 99))) * mask
    return {"input_ids": ids, "attention_mask": mask} | options | draw(st.sampled_from(OPTIONS))


@pytest.mark.filterwarnings("ignore:the decode step is eager, because .* does not take output_hidden_states")
def test_no_sequence_of_requests_differs_from_the_twin(qwen):
    model, twin = qwen.model, qwen.twin

    class Requests(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.held = []

        def compare(self, output, request):
            assert torch.equal(output.sequences, twin.generate(**request).sequences)
            return output

        @rule(request=requests())
        def ask(self, request):
            output = self.compare(model.generate(**request, output_logits=True), request)
            self.held.append((output.logits, [step.clone() for step in output.logits]))

        @rule(several=st.lists(requests(), min_size=1, max_size=3))
        def ask_in_threads(self, several):
            with ThreadPoolExecutor(len(several)) as pool:
                outputs = list(pool.map(lambda request: model.generate(**request), several))
            list(map(self.compare, outputs, several))

        @rule(request=requests(), error=st.sampled_from([KeyboardInterrupt, ValueError]))
        def interrupt(self, request, error):
            def stop(input_ids, scores):
                if input_ids.shape[1] > request["input_ids"].shape[1]:
                    raise error
                return scores

            with pytest.raises(error):
                model.generate(**request | {"eos_token_id": None, "min_new_tokens": None}, logits_processor=[stop])

        @rule(length=st.integers(1, 260), added=st.integers(0, 4))
        def go_on(self, length, added):
            first = model.generate(prompt(length), return_dict_in_generate=True, do_sample=False, max_new_tokens=3)
            request = {"input_ids": torch.cat((first.sequences, prompt(added)), 1), "return_dict_in_generate": True}
            self.compare(
                model.generate(**request, **GREEDY, **{CACHE_ARGUMENT: first[CACHE_ARGUMENT]}), request | GREEDY
            )

        @invariant()
        def what_the_caller_holds_is_unchanged(self):
            assert all(all(map(torch.equal, *pair)) for pair in self.held)

    run_state_machine_as_test(Requests, settings=settings(max_examples=8, stateful_step_count=12))


def test_a_thousand_mixed_requests_leave_memory_flat_and_the_graphs_few(qwen):
    def live():
        gc.collect()
        objects = [item for item in gc.get_objects() if type(item) is not torch.UntypedStorage]  # which this makes
        tensors = [item for item in objects if type(item) is torch.Tensor and item.is_cpu]
        return len(objects), sum(
            {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()
        )

    model, readings = qwen.load(), []
    for index in range(1000):
        ids = prompt(300 if index % 50 == 7 else 1 + index * 7 % 40, 1 + index % 5, index)
        options = GREEDY | {"max_new_tokens": 3, "pad_token_id": 0} | OPTIONS[index % 7 % 5]
        model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        if index in (399, 999):
            readings.append(live())
    (objects, size), (later_objects, later_size) = readings
    assert later_objects - objects < 300
    assert later_size - size < 50_000
    assert compilations(model) <= 3


def test_a_request_that_cannot_fit_is_refused_with_the_numbers(qwen):
    with pytest.raises(torch.OutOfMemoryError, match=r"4096 x \d+ tokens need [\d.]+ GB .* GB free\. Use a smaller"):
        qwen.model.generate(prompt(4, 4096), min_new_tokens=10**6, max_new_tokens=10**6)
    assert qwen.continues(qwen.model)
    assert tally(qwen.model) == (15, {})
    generous = qwen.model.generate(
        qwen.input_ids, do_sample=False, max_new_tokens=10**9, eos_token_id=qwen.greedy[0, 2]
    )
    assert generous.shape[1] <= qwen.input_ids.shape[1] + 3


def test_an_answer_that_outgrows_the_memory_is_stopped(qwen, monkeypatch):
    model = qwen.load()
    monkeypatch.setattr(sizing, "_INITIAL_TOKENS", 256)
    assert qwen.continues(model)
    monkeypatch.setattr(sizing, "free_bytes", lambda _: 0)
    with pytest.raises(torch.OutOfMemoryError, match=r"holds 256 tokens .* a text of 257 does not fit\. Use a smaller"):
        model.generate(prompt(250), eos_token_id=None, **GREEDY)
    assert qwen.continues(model)


def test_a_container_s_limit_counts(tmp_path, monkeypatch):
    for name, text in {"max": "1000", "current": "900", "stat": "anon 600\ninactive_file 300\n"}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    monkeypatch.setattr(memory, "_CGROUPS", [(tmp_path, *memory._CGROUPS[0][1:])])
    assert memory.free_bytes(torch.device("cpu")) == 400
    (tmp_path / "memory.max").write_text("max")
    assert memory.free_bytes(torch.device("cpu")) > 1 << 20


def test_forked_processes_share_the_caches_from_their_first_use():
    code = """
import multiprocessing, torch
from support.models import Sample, tally

sample = Sample("qwen2-gemm")
model = sample.model
torch.ones(1 << 22).sum()  # forms a team of threads

def answer(_):
    return sample.continues(model), tally(model), float(torch.ones(1 << 22).sum())

with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map_async(answer, range(2), 1).get(240) == [(True, (15, {}), 1 << 22)] * 2)
"""
    assert run_python("-c", code, OMP_NUM_THREADS=2).stdout.split() == ["True"]
