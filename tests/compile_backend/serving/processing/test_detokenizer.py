"""From tokens to text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import ByT5Tokenizer

from accelerate_awq.serving.processing.detokenizer import Detokenizer, TextStream
from accelerate_awq.serving.request import CompletionRequest
from support.markup import byte_tokenizer, chat_template
from support.scripts import (
    Model,
    fallback_model,
)


def test_characters_that_span_tokens_come_whole():
    detokenizer = Detokenizer(tokenizer := byte_tokenizer())
    ids, stream = tokenizer.encode("é猫!"), TextStream(detokenizer)
    assert [stream.add(token, is_last=False) for token in ids] == ["", "é", "", "", "猫", "!"]
    assert b"".join(detokenizer.spelling(token)[1] for token in ids).decode() == "é猫!"


@pytest.mark.parametrize("prompt", ["say 日本語", "🙂", "ok"])
@pytest.mark.parametrize("answer", ["\nok", " ok", "語 ok"])
def test_byte_fallback_continues_a_prompt_that_ends_in_bytes(prompt, answer):
    model = fallback_model()
    ids = model.ids(prompt + answer)[len(model.ids(prompt)) :]
    assert model.play(ids, kind=CompletionRequest, prompt=prompt)["choices"][0]["text"] == answer
    assert model.play(ids, kind=CompletionRequest, prompt=prompt, echo=True)["choices"][0]["text"] == prompt + answer


@given(st.lists(st.sampled_from([b"\xff", b"\xe6", b"\xe6\x97", "日".encode(), b"\n", b"\x80" * 40])))
def test_bytes_that_are_no_text_spoil_only_their_own_run(runs):
    model = fallback_model()
    ids = [*model.ids("日"), *b"".join(runs), *model.ids("a ok 語")[1:]]
    text = model.play(ids, kind=CompletionRequest, prompt="ok")["choices"][0]["text"]
    assert (text[:2], text[-6:]) == (" 日", "a ok 語")


def test_a_tokenizer_that_is_written_in_python():
    model = Model(ByT5Tokenizer(extra_ids=0, chat_template=chat_template()))
    assert model.chat("é 猫<pad>!") == ("", "é 猫!", [], "stop")
