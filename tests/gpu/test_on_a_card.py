"""What only a CUDA or ROCm device can show. The kernel tests in custom_ops/ also run on the card when there is one."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from accelerate_awq import explain
from support.models import GREEDY, SAMPLES, Sample, assert_same_generation, engine_of, prompt, tally, twin_of
from support.processes import run_python
from support.servers import torchrun

pytestmark = pytest.mark.gpu
two_cards = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.fixture(autouse=True)
def skipped_graphs_raise():
    with torch._inductor.config.patch({"triton.cudagraph_or_error": True}):
        yield


@pytest.fixture(scope="module")
def model(qwen):
    return qwen.load(device_map="cuda")


@pytest.mark.parametrize("name", SAMPLES)
def test_samples_in_float16(name):
    sample = Sample(name)
    model = sample.load(dtype=torch.float16, device_map="cuda")
    assert all(sample.continues(model) for _ in range(4))
    assert sample.error(model) < 0.05
    assert tally(model) == (15, {})
    assert explain(model).endswith("fallbacks    none")


def test_once_warm_a_request_launches_no_kernel_of_ours_from_python(qwen, model, monkeypatch):
    from triton.runtime.jit import JITFunction

    for _ in range(4):
        assert qwen.continues(model)
    monkeypatch.setattr(JITFunction, "run", None)
    assert qwen.continues(model)


def test_batches_lengths_and_threads(qwen, model):
    twin = twin_of(model)
    for batch, length in ((1, 5), (5, 250), (2, 600), (1, 5)) * 2:
        mask = (torch.arange(length) >= torch.arange(batch)[:, None]).long().cuda()
        assert_same_generation(model, twin, prompt(length, batch).cuda() * mask, attention_mask=mask)
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(lambda _: qwen.continues(model), range(4)))


def test_continuous_batching(qwen, model):
    prompts = [qwen.input_ids[0].tolist(), *(prompt(length)[0].tolist() for length in (1, 40, 300, 1100))]
    for _ in range(2):
        assert model.generate_batch(prompts, **GREEDY)["req_0"].generated_tokens == qwen.greedy[0].tolist()
    assert len(engine_of(model).runner.replays)
    assert explain(model).endswith("fallbacks    none")


def test_repeated_requests_give_the_same_bits(qwen):
    model = qwen.load(dtype=torch.float16, device_map="cuda")
    options = {"max_new_tokens": 16, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    *_, first, second = (model.generate(prompt(9).cuda(), **options).logits for _ in range(5))
    assert all(map(torch.equal, first, second))


def test_a_model_moves_to_the_card_and_back_after_generating(qwen):
    model = qwen.load()
    for device in ("cpu", "cuda", "cpu"):
        assert qwen.continues(model.to(device))


def test_the_backend_by_name(qwen, model, fresh_dynamo):
    compiled = torch.compile(model, backend="awq", mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        for _ in range(5):
            assert (compiled(qwen.input_ids.cuda(), use_cache=False).logits.cpu() - qwen.logits).abs().max() < 0.002


@two_cards
def test_a_model_on_the_second_card(qwen):
    model = qwen.load(device_map="cuda:1")
    assert qwen.continues(model)
    assert tally(model) == (15, {})
    assert torch.cuda.current_device() == 0


@two_cards
def test_a_model_spread_over_two_cards(qwen):
    first, second = (
        ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "lm_head"],
        ["model.layers.1", "model.norm"],
    )
    assert qwen.continues(qwen.load(device_map=dict.fromkeys(first, 0) | dict.fromkeys(second, 1)))


@two_cards
def test_tensor_parallel_over_two_cards(qwen, tmp_path):
    (tmp_path / "rank.py").write_text(f"""
from accelerate_awq import explain
from support.models import Sample
sample = Sample({qwen.path.name!r})
model = sample.load(tensor_parallel=True, device_map="cuda")
assert all(sample.continues(model) for _ in range(4))
assert explain(model).endswith("fallbacks    none")
""")
    run_python(*torchrun(2), tmp_path / "rank.py")


def test_the_doctor_passes_with_empty_caches(tmp_path):
    caches = {name: tmp_path / name for name in ("ACCELERATE_AWQ_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
    assert json.loads(run_python("-m", "accelerate_awq", "doctor", "--json", **caches).stdout)["passed"]
