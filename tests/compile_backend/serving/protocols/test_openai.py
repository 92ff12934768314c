"""OpenAI's protocols, and the fields that vLLM adds to them."""

import json

from openai.types.responses import Response, ResponseStreamEvent

from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.protocols.responses_request import ResponsesRequest
from support.schemas import TOOLS, strictly
from support.scripts import (
    HELLO,
    HERMES,
    HERMES_NOW,
    NOW,
    PARIS,
    model_of,
)


def test_responses_whole_streamed_and_sent_back():
    model, script = model_of("Hermes"), f"<think>Hm.</think>So:{HERMES}{HERMES_NOW}"
    fields = {"kind": ResponsesRequest, "input": "Hi", "instructions": "Be brief."}
    fields["tools"] = [{"type": "function"} | tool["function"] for tool in TOOLS]
    whole = strictly(Response, sent := model.play(script, **fields))
    events = [strictly(ResponseStreamEvent, event) for event in model.play(script, stream=True, **fields)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == "So:"
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    for response in (whole, events[-1].response):
        thought, _, *calls = response.output
        assert (response.status, thought.content[0].text, response.output_text) == ("completed", "Hm.", "So:")
        assert [(call.name, json.loads(call.arguments)) for call in calls] == [PARIS, NOW]
        assert response.usage.output_tokens_details.reasoning_tokens > 0
    result = {"type": "function_call_output", "call_id": whole.output[2].call_id, "output": "Rain"}
    text = model.prompt(**fields | {"input": [*HELLO, *sent["output"], result]})
    assert "Be brief.<|im_end|>\n<|im_start|>user\nHi" in text
    assert (text.count("<|im_start|>assistant"), f"So:{HERMES}<tool_call>" in text, "tool\nRain" in text) == (2, 1, 1)
    cut = strictly(Response, model.play("So", "length", **fields))
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == ("incomplete", "max_output_tokens", "So")
    strictly(ResponseStreamEvent, model.admit(**fields).error_event(APIError(500, "No")))
