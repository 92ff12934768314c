"""Real gloo processes on loopback. `support/rank.py` holds what each of them checks."""

import json
import signal
import socket
import subprocess
import sys

import pytest
import torch

from accelerate_awq import quantize
from support.models import GPTQ_SAMPLES, SAMPLES, Sample, edit_tensors, number_tokenizer, tiny
from support.processes import environment, run_python
from support.servers import serving, torchrun


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A Qwen2 whose MLP has 31 groups and whose attention has 8 key heads, and a GPT-NeoX with activation scales."""
    root = tmp_path_factory.mktemp("parallel")
    wide = {"hidden_size": 1024, "intermediate_size": 31 * 128, "num_attention_heads": 16, "num_key_value_heads": 8}
    quantize(tiny("qwen2", **wide, initializer_range=0.02), method="rtn").save_pretrained(root / "wide")
    quantize(tiny("gpt_neox"), method="rtn", group_size=32).save_pretrained(root / "neox")
    with edit_tensors(root / "neox") as tensors:
        tensors |= {f"gpt_neox.layers.{layer}.mlp.act.scales": torch.rand(192) + 0.5 for layer in range(2)}
    return root / "wide", root / "neox"


@pytest.mark.parametrize("world", [2, 3])
def test_ranks_give_the_samples_logits_and_tokens_from_a_share_of_the_weights(folders, world):
    names = json.dumps(SAMPLES + GPTQ_SAMPLES)
    output = run_python(*torchrun(world), "-m", "support.rank", names, *folders).stdout
    found = json.loads(output.splitlines()[-1])
    assert len(found) == world
    assert max(rank["shares"][0] for rank in found) < 1 / world + 0.04
    assert found[0]["shares"][1] < 1
    assert found[0]["split"]["qwen2-gemm"] == (4 if world == 2 else 2)
    assert found[0]["split"]["llama-gptq-desc-act"] == 0
    report = found[-1]["report"]
    assert f"parallel     rank {world - 1} of {world}; {4 if world == 2 else 2} blocks are split" in report
    assert ("self_attn, because they have only 2 parts" in report) == (world == 3)
    assert "decode step  one graph" in report


def test_launch_ends_all_ranks_once_one_has_failed():
    rank = "import os, sys, time; sys.exit(3) if os.environ['RANK'] == '1' else time.sleep(600)"
    assert run_python("-m", "accelerate_awq", "launch", 2, sys.executable, "-c", rank, check=False).returncode == 3


def test_when_a_rank_dies_the_other_fails(qwen):
    """Without torchrun, which would end the survivor itself."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "WORLD_SIZE": 2}
    program = f"""if True:
        import os, torch, accelerate_awq
        model = accelerate_awq.load({str(qwen.path)!r}, tensor_parallel=True, device_map="cpu", mode="eager")
        def die(ids, scores):
            return os._exit(9) if os.environ["RANK"] == "1" and ids.shape[1] == 5 else scores
        model.generate(torch.tensor([[5, 6]]), max_new_tokens=9, logits_processor=[die])
    """
    options = {"stderr": subprocess.PIPE, "text": True}
    ranks = [
        subprocess.Popen([sys.executable, "-c", program], env=environment(**group, RANK=n), **options) for n in (0, 1)
    ]
    try:
        errors = [rank.communicate(timeout=180)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [1, 9]
    assert "Connection" in errors[0]


def test_two_ranks_serve_on_loopback_only_and_finish_at_sigterm(tmp_path):
    sample = Sample("llama-gemm-g64")
    number_tokenizer(512).save_pretrained(folder := sample.copy_to(tmp_path))
    launcher = ("-m", "accelerate_awq", "launch", 2, sys.executable)
    with serving(folder, "--tensor-parallel", "--max-batch", 2, launcher=launcher) as server:
        listening = [x.laddr.ip for each in server.family for x in each.net_connections() if x.status == "LISTEN"]
        assert (len(server.family), set(listening) - {"::1"}) == (3, {"127.0.0.1"})
        options = {"temperature": 0, "max_tokens": 200, "stream": True, "extra_body": {"ignore_eos": True}}
        chunks = server.client.completions.create(model="tiny", prompt=sample.input_ids[0].tolist(), **options)
        texts = [next(chunks).choices[0].text]
        server.process.send_signal(signal.SIGTERM)
        texts += [chunk.choices[0].text for chunk in chunks]
        assert (list(map(int, texts[:16])), len(texts)) == (sample.greedy[0].tolist(), 200)
        assert server.process.wait(60) == 0
