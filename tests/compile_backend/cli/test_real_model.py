"""A trained model, from the command line that quantises it to the text."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from accelerate_awq import accelerate_awq, load
from support.models import last_request, summary, tally, twin_of
from support.processes import run_command

pytestmark = pytest.mark.hub

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real") / "awq"
    assert run_command("quantize", NAME, folder, "--method", "rtn") == 0
    return folder


def test_it_answers_through_pipeline_as_its_twin_does(folder):
    hf_model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    twin, model = twin_of(hf_model), accelerate_awq(hf_model)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for question in (QUESTION, "Write two sentences about the sea."):
        messages = [{"role": "user", "content": question}]
        answers = [
            pipeline("text-generation", model=candidate, tokenizer=tokenizer)(
                messages, max_new_tokens=40, do_sample=False
            )
            for candidate in (model, twin)
        ]
        assert answers[0] == answers[1]
        assert tally(model)[0] > 3
        assert tally(model)[1] == {}
    assert summary(model).ops == {"norm_linears": 31, "paged_attention": 30, "linear_residual": 60, "norm_gated": 30}


def test_the_command_streams_the_answer_and_then_its_speed(folder, capsys):
    assert run_command("generate", folder, QUESTION, "--max-new-tokens", 20, "--mode", "eager") == 0
    output = capsys.readouterr()
    assert "Paris" in output.out
    assert QUESTION not in output.out
    assert " tokens/s" in output.err


def test_500_greedy_tokens_are_the_same_with_and_without_the_screen_and_drafts(folder):
    model = load(folder, dtype=torch.float16, device_map="cpu")
    ids = AutoTokenizer.from_pretrained(folder)("The history of the printing press", return_tensors="pt").input_ids
    options = {"do_sample": False, "max_new_tokens": 500, "min_new_tokens": 500, "repetition_penalty": 1.1}
    with_screen = model.generate(ids, **options)
    assert last_request(model).screened + last_request(model).accepted == 499
    assert torch.equal(accelerate_awq(model, screen=False, speculate=False).generate(ids, **options), with_screen)
