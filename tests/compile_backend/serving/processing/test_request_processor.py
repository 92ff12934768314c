"""A request's sampling settings, on top of the generation config's."""

from dataclasses import replace

import pytest

from accelerate_awq.generation.config import ConfigReader
from accelerate_awq.serving.processing.request_processor import RequestProcessor
from accelerate_awq.serving.request import CompletionRequest
from support.models import number_tokenizer, tiny


@pytest.mark.parametrize(
    ("config", "depends_on_prompt"),
    [
        ({}, False),
        ({"do_sample": True, "temperature": 0.7, "top_k": 20, "repetition_penalty": 1.1}, False),
        ({"min_new_tokens": 3, "suppress_tokens": [9], "begin_suppress_tokens": [8], "eos_token_id": 4}, False),
        ({"bad_words_ids": [[7, 8]], "no_repeat_ngram_size": 3}, False),
        ({"min_length": 8, "eos_token_id": 4}, True),
        ({"encoder_repetition_penalty": 1.5}, True),
        ({"forced_eos_token_id": 4}, True),
    ],
)
def test_settings_are_what_generate_prepares_and_it_is_asked_only_if_the_prompt_matters(config, depends_on_prompt):
    def described(sampling):
        return replace(sampling, processors=tuple(map(type, sampling.processors)))

    reader = ConfigReader(tiny("llama"), **config)
    processor = RequestProcessor(["tiny"], number_tokenizer(), reader, 256, 4096)
    prepare, calls = reader.rules_for, []
    reader.rules_for = lambda *arguments, **changes: calls.append(changes) or prepare(*arguments, **changes)
    sampled = {"do_sample": True, "temperature": config.get("temperature", 1.0), "top_k": config.get("top_k", 0)}
    for fields, changes in (
        ({}, sampled),
        ({"top_p": 0.5, "repetition_penalty": 1.5}, sampled | {"top_p": 0.5, "repetition_penalty": 1.5}),
        ({"temperature": 0, "top_k": 5}, {"do_sample": False, "temperature": None, "top_k": None}),
    ):
        (seq,) = processor.process_completion(CompletionRequest(prompt=[5, 6, 7], max_tokens=9, **fields)).seqs
        sampling, stop = prepare([5, 6, 7], 256, max_new_tokens=9, **changes)
        assert (described(seq.request.sampling), seq.request.stop.max_new_tokens) == (described(sampling), 9)
        assert seq.request.stop.eos_token_ids >= stop.eos_token_ids
    assert bool(calls) == depends_on_prompt
