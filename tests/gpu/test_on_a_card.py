"""What only a CUDA or ROCm device can show. The kernel tests in custom_ops/ also run on the card when there is one."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytest.importorskip("triton")

from accelerate_awq import accelerate_awq, explain, quantize
from accelerate_awq.custom_ops.ops import OPS
from accelerate_awq.custom_ops.ops.samples import Samples
from accelerate_awq.custom_ops.runtime.chips import chip_of
from accelerate_awq.custom_ops.runtime.tensor_trees import difference
from accelerate_awq.custom_ops.triton.screening import Screens
from accelerate_awq.custom_ops.triton.tunable_kernels import TUNABLE_KERNELS
from accelerate_awq.engine import screening
from support.models import (
    GREEDY,
    SAMPLES,
    Sample,
    assert_same_generation,
    engine_of,
    prompt,
    tally,
    tiny,
    twin_of,
    warns_once,
)
from support.processes import run_python
from support.servers import torchrun

pytestmark = pytest.mark.gpu
two_cards = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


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
    prompts = [qwen.input_ids[0].tolist(), *(prompt(length)[0].tolist() for length in (1, 40, 300, 900))]
    for _ in range(2):
        assert model.generate_batch(prompts, **GREEDY)["req_0"].generated_tokens == qwen.greedy[0].tolist()
    assert len(engine_of(model)._runner.cuda_graphs)
    assert explain(model).endswith("fallbacks    none")


def test_repeated_requests_give_the_same_bits(qwen):
    model = qwen.load(dtype=torch.float16, device_map="cuda")
    options = {"max_new_tokens": 16, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    *_, first, second = (model.generate(prompt(9).cuda(), **options).logits for _ in range(5))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize(
    "settings", [{"top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}, {"top_k": 0, "top_p": 0.9}], ids=str
)
def test_a_seed_repeats_a_sample(model, settings):
    def sample():
        torch.manual_seed(0)
        return model.generate(prompt(9).cuda(), max_new_tokens=24, do_sample=True, **settings).tolist()

    first, *others = (sample() for _ in range(4))
    assert others == [first] * 3
    assert explain(model).endswith("fallbacks    none")


@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_the_screened_head_changes_no_token(qwen, monkeypatch, penalty):
    monkeypatch.setattr(screening, "MIN_BYTES", 0)
    monkeypatch.setattr(screening, "_MIN_SHARE", 0)
    monkeypatch.setattr(Screens, "candidates", lambda *_: ["screened"])  # so small a head would lose its timing
    model = qwen.load(device_map="cuda", speculate=False)
    expected = twin_of(model).generate(prompt(9).cuda(), repetition_penalty=penalty, **GREEDY)
    for _ in range(3):
        assert torch.equal(model.generate(prompt(9).cuda(), repetition_penalty=penalty, **GREEDY), expected)
    assert model.generate.last_request.screened > 0
    assert explain(model).endswith("fallbacks    none")


def test_experts_for_prompts_batches_and_single_tokens():
    config = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
    model = accelerate_awq(quantize(tiny("qwen3_moe", **config), method="rtn").cuda())
    twin = twin_of(model)
    for batch, length in ((1, 200), (5, 9)) * 2:
        assert_same_generation(model, twin, prompt(length, batch).cuda())
    assert "top_experts x2, expert_gated x2" in explain(model)
    assert explain(model).endswith("fallbacks    none")


@pytest.mark.parametrize("rows", [64, 2048])
def test_large_products_are_right_and_repeat_in_every_tiling(rows):
    """A race inside a kernel shows only when the card is full."""
    args = Samples("cuda", torch.float16, "rows").awq_matmul(rows, 3584, 3584, 128)
    tunable, chip, expected = TUNABLE_KERNELS["awq_matmul"], chip_of(args[0].device), OPS["awq_matmul"].reference(*args)
    for tiling in tunable.candidates(args, chip):
        first, *others = (tunable.run(tiling, chip, args) for _ in range(20))
        assert difference(first, expected, torch.float16) is None, tiling
        assert all(torch.equal(first, other) for other in others), tiling


def test_a_model_moves_to_the_card_and_back_after_generating(qwen):
    model = qwen.load()
    for device in ("cpu", "cuda", "cpu"):
        assert qwen.continues(model.to(device))


def test_the_backend_by_name(qwen, model, fresh_dynamo):
    compiled = torch.compile(model, backend="awq", mode="reduce-overhead", fullgraph=True)
    with torch.no_grad(), torch._inductor.config.patch({"triton.cudagraph_or_error": True}):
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
    model = qwen.load(device_map=dict.fromkeys(first, 0) | dict.fromkeys(second, 1))
    with warns_once(model, "by a device_map"):
        assert qwen.continues(model)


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
