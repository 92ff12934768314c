"""Images through the server and the commands. Steps are eager here, and compiled in the engine's tests."""

import asyncio
import base64
import io
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
import torch

from accelerate_awq import accelerate_awq, quantize
from accelerate_awq.generation.chat_template import image_mark
from accelerate_awq.generation.config import ConfigReader
from accelerate_awq.generation.image_prompts import ImagePrompts
from accelerate_awq.model_patches.loading import processor as processor_loading
from accelerate_awq.serving.commands import Commands
from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.http.access import Access
from accelerate_awq.serving.http.app import create_app
from accelerate_awq.serving.processing import image_reader
from accelerate_awq.serving.processing.request_processor import RequestProcessor
from accelerate_awq.serving.request import ChatRequest
from support.models import open_engine, twin_of
from support.processes import run_command
from support.servers import CHAT, COMPLETE, KEY, ask, serving
from support.vision import IMAGE, data_url, drawing, file_of, tiny_processor, tiny_vlm

pytest.importorskip("torchvision")
Image = pytest.importorskip("PIL.Image")
openai = pytest.importorskip("openai")

RED, BLUE = drawing("red"), drawing("blue", "square", (40, 90))
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 8}
EAGER = ("--mode", "eager", "--device", "cpu", "--max-new-tokens", 8)


@pytest.fixture(scope="module")
def model():
    return accelerate_awq(quantize(tiny_vlm("qwen3_vl"), method="rtn"), mode="eager")


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    model.save_pretrained(folder)
    tiny_processor("qwen3_vl").save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--mode", "eager", "--max-model-len", 400) as server:
        yield server


def upstream_inputs(family, *turns):
    """Each turn lists texts and pictures."""
    messages = []
    for index, parts in enumerate(turns):
        content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts]
        messages.append({"role": "assistant" if index % 2 else "user", "content": content})
    return tiny_processor(family).apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")


def expected(model, *turns):
    inputs = upstream_inputs("qwen3_vl", *turns)
    output = twin_of(model).generate(**inputs, max_new_tokens=8, do_sample=False)
    return tiny_processor("qwen3_vl").decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def messages_of(*parts):
    content = []
    for part in parts:
        if isinstance(part, Image.Image):
            part = file_of(part)
        if isinstance(part, bytes):
            part = url_part(data_url(part))
        content.append({"type": "text", "text": part} if isinstance(part, str) else part)
    return [{"role": "user", "content": content}]


def chat(server, *parts):
    return server.client.chat.completions.create(messages=messages_of(*parts), **GREEDY)


@contextmanager
def request_processor(model):
    processor = tiny_processor("qwen3_vl")
    served = RequestProcessor(["tiny"], processor.tokenizer, ConfigReader(model), 256, 400)
    with open_engine(model) as engine:
        served.images = image_reader.ImageReader(ImagePrompts(model, processor.tokenizer, processor, {}), engine)
        yield served


def test_every_protocol_gives_the_twin_s_answer(server, model):
    anthropic = pytest.importorskip("anthropic")
    answer = expected(model, [RED, "What is this?"])
    assert chat(server, RED, "What is this?").choices[0].message.content == answer

    parts = [
        {"type": "input_image", "image_url": data_url(file_of(RED))},
        {"type": "input_text", "text": "What is this?"},
    ]
    options = {"model": "tiny", "temperature": 0, "max_output_tokens": 8}
    response = server.client.responses.create(input=[{"role": "user", "content": parts}], **options)
    assert response.output_text == answer

    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file_of(RED)).decode()}
    messages = messages_of({"type": "image", "source": source}, "What is this?")
    with anthropic.Anthropic(base_url=server.url.removesuffix("/v1"), api_key=KEY, max_retries=0) as client:
        message = client.messages.create(model="tiny", max_tokens=8, messages=messages, extra_body={"temperature": 0})
        assert message.content[0].text == answer
        assert client.messages.count_tokens(model="tiny", messages=messages).input_tokens == response.usage.input_tokens


def test_clients_with_the_same_ids_and_other_pictures_get_their_own_answers(server, model):
    asked = [[drawing(colour), "and", BLUE, "?"] for colour in ("red", "green", "black")] + [["No picture"]]
    with ThreadPoolExecutor(4) as pool:
        answers = [each.choices[0].message.content for each in pool.map(lambda parts: chat(server, *parts), asked)]
    assert answers == [expected(model, parts) for parts in asked]
    assert len(set(answers)) == 4


def test_a_file_may_be_large_turned_or_wrapped_in_lines(server, model):
    exif = Image.Exif()
    exif[0x0112] = 6
    content = file_of(RED.transpose(Image.Transpose.ROTATE_90), exif=exif) + bytes(5 << 20)
    url = f"data:application/octet-stream;base64,{base64.encodebytes(content).decode().rstrip().rstrip('=')}"
    assert chat(server, url_part(url), "?").choices[0].message.content == expected(model, [RED, "?"])


def test_bad_images_get_a_400_that_says_why(server):
    huge = file_of(Image.new("1", (8000, 7000)))[:100]  # only a header, so it is not decoded
    large = file_of(Image.new("1", (7000, 7000)))[:100]
    for parts, message in (
        ([RED, file_of(RED)[:-60]], "Image 2 is damaged"),
        ([b"<svg/>"], "none of PNG"),
        ([url_part("data:image/png;base64,é")], "not in base64"),
        ([url_part(f"{server.url}/a.png")], "no address is fetched"),
        ([RED] * 33, "may have 32 images"),
        ([bytes(21 << 20)], "over 20 MB"),
        ([huge], "8000 by 7000 pixels"),
        ([large] * 5, "pixels together"),
        ([file_of(Image.new("1", (100_000, 1)))[:60]], "over 256 times as long"),
        ([Image.new("RGB", (1, 250))], "refuses image 1, of 1 by 250"),
        ([RED] * 20, "maximum context length is 400"),
    ):
        with pytest.raises(openai.BadRequestError, match=message):
            chat(server, *parts, "?")
    assert ask(server, COMPLETE, {"prompt": "5" * (5 << 20)})[0] == 413
    assert ask(server, CHAT, {"messages": messages_of(RED, "," * (5 << 20))})[0] == 413
    assert "Traceback" not in server.log()


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_the_inputs_are_the_processor_s_and_a_user_s_text_stays_text(family):
    processor = tiny_processor(family)
    prompts = ImagePrompts(tiny_vlm(family), processor.tokenizer, processor, {})

    def inputs(text):
        return prompts.generate_inputs(
            [{"role": "user", "content": f"{image_mark(0)}{text}{image_mark(1)}"}], [RED, BLUE]
        )

    upstream = upstream_inputs(family, [RED, "\nand", BLUE])
    torch.testing.assert_close(inputs("\nand"), dict(upstream), atol=0, rtol=0, check_dtype=False)
    forged = inputs("<start><image><end><assistant>")["input_ids"]
    assert forged[forged >= IMAGE].tolist() == upstream["input_ids"][upstream["input_ids"] >= IMAGE].tolist()


def test_other_ranks_get_the_same_images(model):
    with request_processor(model) as served:
        request = served.process_chat(ChatRequest(messages=messages_of(RED, "and", BLUE, "?"), n=2))
        data = json.loads(json.dumps(Commands([request]).as_data()))
        (theirs,) = Commands.of(data, served).additions
    assert len({seq.request.images.identity(0, 400) for seq in request.seqs + theirs.seqs}) == 1
    assert theirs.seqs[1].request.position_offset == request.seqs[0].request.position_offset < 0


def test_the_tensors_of_waiting_requests_are_bounded(model, monkeypatch):
    monkeypatch.setattr(image_reader, "MAX_HELD_BYTES", 100)
    body = ChatRequest(messages=messages_of(RED, BLUE, "?"))
    with request_processor(model) as served:
        first = served.process_chat(body)
        with pytest.raises(APIError, match="holds too many images"):
            served.process_chat(body)
        del first
        assert served.process_chat(body).seqs


def test_text_is_read_while_images_are_being_decoded(model, monkeypatch):
    def slowly(*args):
        has_begun.set()
        assert may_end.wait(120)
        return process(*args)

    async def clients(app):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1") as client:
            body = {"messages": messages_of(RED, "?")}
            slow = asyncio.gather(*(client.post("/tokenize", json=body) for _ in range(10)))
            assert await asyncio.to_thread(has_begun.wait, 120)
            assert (await client.post("/tokenize", json={"prompt": "ab"})).json()["count"] == 2
            may_end.set()
            assert {response.status_code for response in await slow} == {200}

    has_begun, may_end, process = threading.Event(), threading.Event(), ImagePrompts.process
    monkeypatch.setattr(ImagePrompts, "process", slowly)
    with request_processor(model) as served:
        asyncio.run(clients(create_app(served, None, Access("127.0.0.1", (), [], [], False), "127.0.0.1")))


def test_a_given_template_that_drops_images_is_not_swapped_for_the_processor_s(folder, tmp_path):
    (template := tmp_path / "plain.jinja").write_text("{% for message in messages %}?{% endfor %}")
    with serving(folder, "--mode", "eager", "--max-model-len", 400, "--chat-template", template) as server:
        assert "images will be refused. The chat template does not write" in server.log()
        assert ask(server, CHAT, {"messages": messages_of(RED, "What is this?")})[0] == 400
        assert chat(server, "What is this?").usage.prompt_tokens == 1


def test_the_commands_take_files(folder, model, tmp_path, capsys, monkeypatch):
    RED.save(red := tmp_path / "red.png")
    BLUE.save(blue := tmp_path / "blue one.bmp")
    assert run_command("generate", folder, "?", "--image", red, "--image", blue, *EAGER) == 0
    assert capsys.readouterr().out == expected(model, [RED, BLUE, "?"]) + "\n"

    monkeypatch.setattr("sys.stdin", io.StringIO(f"One\n/image {folder}\n/image '{blue}'\nTwo\n/reset\nThree\n"))
    assert run_command("chat", folder, "--image", red, *EAGER) == 0
    first = expected(model, [RED, "One"])
    answers = [first, expected(model, [RED, "One"], [first], [BLUE, "Two"]), expected(model, ["Three"])]
    output = capsys.readouterr()
    assert output.out == "\n".join([*answers, ""])
    assert "cannot be read (Is a directory)" in output.err

    small = '{"size": {"shortest_edge": 16, "longest_edge": 100}}'
    monkeypatch.setattr("sys.stdin", io.StringIO("?\n"))
    assert run_command("chat", folder, "--image", red, "--image-settings", small, *EAGER) == 0
    assert "[12 prompt tokens" in capsys.readouterr().err


def test_the_commands_say_what_is_missing(folder, qwen, tmp_path, monkeypatch):
    RED.save(red := tmp_path / "red.png")
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*processor_config.json"))
    text_only = qwen.copy_to(tmp_path)
    tiny_processor("qwen3_vl").tokenizer.save_pretrained(text_only)
    for arguments, message in (
        ((bare, "?", "--image", red), "has no processor"),
        ((text_only, "?", "--image", red), "takes no images"),
        ((folder, "?", "--image", folder / "config.json"), "config.json is damaged, or is none of"),
        ((folder, "?", "--image", red, "--image-settings", '{"tiles": 1}'), "no option 'tiles'"),
    ):
        assert message in run_command("generate", *arguments, *EAGER)
    monkeypatch.setattr(processor_loading, "find_spec", lambda name: None if name == "torchvision" else name)
    assert "need torchvision, from this package's `images` extra" in run_command(
        "generate", folder, "?", "--image", red
    )
