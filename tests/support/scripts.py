"""The server from a request to its response, with a script in the model's place."""

import json
import random
from functools import cache

import numpy as np
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from accelerate_awq.engine import Output, Token
from accelerate_awq.generation.config import ConfigReader
from accelerate_awq.serving.processing.request_processor import RequestProcessor
from accelerate_awq.serving.protocols.dispatch import start_response
from accelerate_awq.serving.request import ChatRequest, parse
from support.markup import byte_tokenizer, fallback_tokenizer
from support.models import tiny
from support.schemas import strictly
from support.templates import TRL, published_tokenizer

HELLO = [{"role": "user", "content": "Hi"}]
PARIS = ("weather", {"city": "Paris", "days": 2})
NOW = ("now", {})
HERMES = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris", "days": 2}}\n</tool_call>'
HERMES_NOW = '\n<tool_call>\n{"arguments": {}, "name": "now"}\n</tool_call>'
XML = "<tool_call>\n<function=weather>\n<parameter=city>\nParis\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
XML += "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>"
XML_PAIR = '<tool_call>\n<function=weather-map>\n<parameter=a>\n["x", 1]\n</parameter>\n</function>\n</tool_call>'
GEMMA = '<|tool_call>call:weather{city:<|"|>Paris<|"|>,days:2}<tool_call|><|tool_call>call:now{}<tool_call|>'
MISTRAL = '[TOOL_CALLS]weather[ARGS]{"city": "Paris", "days": 2}[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{}'
LLAMA = '{"name": "weather", "parameters": {"city": "Paris", "days": 2}}'


class Model:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.served = RequestProcessor(["tiny"], tokenizer, _reader(), 400, 16384)

    def admit(self, kind=ChatRequest, **fields):
        fields = {"messages": HELLO} | fields if kind is ChatRequest else fields
        return start_response(self.served, parse(kind, json.dumps(fields).encode()), lambda _: "")

    def prompt(self, **fields):
        return self.tokenizer.decode(next(iter(self.admit(**fields).choices)).token_ids.tolist())

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def play(self, script, reason="stop", **fields):
        """The whole answer, or the events, if the model writes `script`."""
        return self.feed(self.admit(**fields), script, reason)

    def read(self, script, answer):
        """(reasoning, content, calls) in a whole chat response."""
        message = self.feed(answer, script)["choices"][0]["message"]
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
        return message.get("reasoning", ""), message["content"] or "", calls

    def feed(self, answer, script, reason="stop"):
        (seq,) = answer.choices
        ids = self.ids(script) if isinstance(script, str) else list(script)
        ids += [self.tokenizer.eos_token_id] * (reason == "stop")
        events = answer.first_events()
        for number, token in enumerate(ids, 1):
            events += answer.take(Output(seq, Token(token), reason if number == len(ids) else None))
        found = events + answer.last_events() if answer.streams else answer.whole()
        return json.loads(json.dumps(found, default=list))

    def chat(self, script, reason="stop", **fields):
        """(thought, content, calls, finish reason), which must be the same when streamed."""
        (choice,) = strictly(ChatCompletion, self.play(script, reason, **fields)).choices
        chunks = [strictly(ChatCompletionChunk, x).choices[0] for x in self.play(script, reason, stream=True, **fields)]
        deltas = [chunk.delta for chunk in chunks]
        streamed = {}
        for call in (call for delta in deltas for call in delta.tool_calls or ()):
            assert (call.id is None) == (call.index in streamed)
            streamed.setdefault(call.index, [call.function.name, ""])[1] += call.function.arguments
        assert list(streamed) == list(range(len(streamed)))
        calls = [[call.function.name, call.function.arguments] for call in choice.message.tool_calls or ()]
        assert [call for call in streamed.values() if is_json(call[1])] == calls  # a broken one is left unfinished
        texts = [getattr(choice.message, name, "") or "" for name in ("reasoning_content", "content")]
        assert texts == ["".join(getattr(x, name, "") or "" for x in deltas) for name in ("reasoning", "content")]
        is_broken = len(streamed) > len(calls) and choice.finish_reason == "tool_calls"
        assert chunks[-1].finish_reason == ("stop" if is_broken else choice.finish_reason)
        return (*texts, [(name, json.loads(arguments)) for name, arguments in calls], choice.finish_reason)

    def grammar(self, **fields):
        return next(iter(self.admit(**fields).choices)).request.grammar

    def allows(self, text, grammar=None, **fields):
        ids = [*(self.ids(text) if isinstance(text, str) else text), self.tokenizer.eos_token_id]
        masks = (grammar or self.grammar(**fields)).bitmask(ids[:-1])
        return len(masks) == len(ids) and ids[-1] in allowed(masks[-1])

    def wander(self, seed, **fields):
        """Random tokens that the grammar allows, with a taste for markers, until it ends."""
        grammar, luck, ids = self.grammar(**fields), random.Random(seed), []
        added = self.tokenizer.added_tokens_decoder
        while len(ids) < 5000:
            options = allowed(grammar.bitmask([])[0])
            markers = [token for token in options if token in added]
            token = luck.choice(markers if markers and luck.random() < 0.3 else options)
            if token in grammar._end_ids:
                return ids
            grammar.accept(token)
            ids.append(token)
        raise AssertionError(f"It does not end: {self.tokenizer.decode(ids[:200])}")


@cache
def model_of(family):
    return Model(byte_tokenizer(family))


def allowed(mask):
    return np.unpackbits(mask.view(np.uint8), bitorder="little").nonzero()[0].tolist()


@cache
def published(name):
    return Model(published_tokenizer(TRL / f"{name}.jinja"))


@cache
def fallback_model():
    return Model(fallback_tokenizer())


@cache
def _reader():
    return ConfigReader(tiny("llama", vocab_size=400))


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
