from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from accelerate_awq import explain, load
from accelerate_awq.custom_ops.cpu import thread_count
from accelerate_awq.custom_ops.cpu.cores import Cores
from support.models import CHECKPOINTS, prompt


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(thread_count, "usable_cores", lambda: Cores(2, "of a quota"))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_loading_takes_no_more_threads_than_cores():
    torch.set_num_threads(5)
    load(CHECKPOINTS / "qwen2-gemm", device_map="cpu")
    assert torch.get_num_threads() == 2


def test_a_thread_that_generates_takes_no_more_threads_than_cores(qwen):
    def generate():
        torch.set_num_threads(5)
        qwen.model.generate(prompt(4), max_new_tokens=2)
        return torch.get_num_threads()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(generate).result() == 2


def test_explain_gives_the_count_and_its_reason_and_fewer_threads_stay(qwen, monkeypatch):
    torch.set_num_threads(5)
    assert "threads      2, because of a quota\n" in explain(qwen.model)
    torch.set_num_threads(1)
    assert "threads      1, by torch's default or set_num_threads; of a quota\n" in explain(qwen.model)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert "threads      1, because OMP_NUM_THREADS says so; of a quota\n" in explain(qwen.model)
