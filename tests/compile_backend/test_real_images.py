"""A trained model in 4 bits answers about drawn pictures as its twin does."""

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, pipeline

from accelerate_awq import load, quantize
from support.models import engine_of, last_request, twin_of
from support.servers import serving
from support.vision import data_url, drawing, file_of

pytest.importorskip("torchvision")

pytestmark = pytest.mark.hub

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What color is it?"
PICTURES = {colour: drawing(colour, size=(256, 256)) for colour in ("red", "blue")}
GREEDY = {"max_new_tokens": 8, "do_sample": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real") / "awq"
    quantize(AutoModelForImageTextToText.from_pretrained(NAME), method="rtn").save_pretrained(folder)
    AutoProcessor.from_pretrained(NAME, do_image_splitting=False).save_pretrained(folder)  # one tile, and not 13
    return folder


def messages_of(image_part):
    return [{"role": "user", "content": [image_part, {"type": "text", "text": QUESTION}]}]


def test_generate_pipeline_and_the_openai_client(folder):
    def answer(candidate, messages):
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(messages, **options)
        output = candidate.generate(**inputs, **GREEDY)
        return processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    model, processor = load(folder, dtype=torch.float32, device_map="cpu"), AutoProcessor.from_pretrained(folder)
    twin, asker = twin_of(model), pipeline("image-text-to-text", model=model, processor=processor)
    answers = {}
    for colour in PICTURES:
        messages = messages_of({"type": "image", "image": PICTURES[colour]})
        answers[colour] = answer(twin, messages)
        assert colour in answers[colour].lower()
        assert answer(model, messages) == answers[colour]
        assert (last_request(model).eager_prompt, last_request(model).cached) == (None, 0)
        (piped,) = asker(text=messages, return_full_text=False, generate_kwargs=dict(GREEDY))
        assert piped["generated_text"].strip() == answers[colour].strip()
        assert last_request(model).cached >= 64
    assert engine_of(model)._runner.image_encoder.stats().num_encoded == 2

    with serving(folder, "--max-model-len", 256) as server:
        for colour in (*PICTURES, "red"):
            messages = messages_of({"type": "image_url", "image_url": {"url": data_url(file_of(PICTURES[colour]))}})
            reply = server.client.chat.completions.create(model="tiny", messages=messages, max_tokens=8, temperature=0)
            assert reply.choices[0].message.content.strip() == answers[colour].strip()
        assert reply.usage.prompt_tokens_details.cached_tokens >= 64
