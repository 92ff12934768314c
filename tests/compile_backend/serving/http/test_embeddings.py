"""`/v1/embeddings`, against sentence-transformers on the twin."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModel

from accelerate_awq.model_patches.loading.sentence_config import SentenceConfig, Stage
from accelerate_awq.serving.embeddings.batcher import Batcher
from accelerate_awq.serving.embeddings.pooling import Pooler
from accelerate_awq.serving.embeddings.protocol import EmbeddingsRequest, response_body
from accelerate_awq.serving.embeddings.texts import Text, TextEncoder
from support.markup import byte_tokenizer
from support.models import edit_config, tiny
from support.processes import run_command
from support.servers import ask, send, serving, wait_for

st = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")

ROUTE = "/v1/embeddings"
TEXTS = ["the weather", "a", "What Is the name of a longer text than that? " * 3, "Größe ☃"]
CONTEXT = 512


def save(folder, *later, is_chat=False, **options):
    """A checkpoint as sentence-transformers writes it."""
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.chat_template = tokenizer.chat_template if is_chat else None
    tokenizer.save_pretrained(folder)
    tiny(
        "llama", num_hidden_layers=1, vocab_size=len(tokenizer), max_position_embeddings=CONTEXT
    ).model.save_pretrained(folder)
    st.SentenceTransformer(modules=[modules.Transformer(str(folder)), *later], **options).save(
        str(folder), create_model_card=False
    )


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Its config names a language model, whose head it lacks, as some published ones do."""
    root = tmp_path_factory.mktemp("embeddings")
    save(root / "float", modules.Pooling(128, "lasttoken"), modules.Dense(128, 48), modules.Normalize())
    run_command("quantize", root / "float", root / "awq", "--method", "rtn")
    twin = st.SentenceTransformer(str(root / "float"), device="cpu")
    rounded = AutoModel.from_pretrained(root / "awq", dtype=torch.float32).dequantize()
    twin[0].auto_model.load_state_dict(rounded.state_dict())
    with edit_config(root / "awq") as config:
        config["architectures"] = ["LlamaForCausalLM"]
    with serving(root / "awq", "--max-queue", 8) as server:
        yield server, twin
        assert not re.search("Traceback|eager", server.log())


def embed(server, given, **options):
    answer = server.client.embeddings.create(model="tiny", input=given, **options)
    assert [item.index for item in answer.data] == list(range(len(answer.data)))
    return torch.tensor([item.embedding for item in answer.data])


def assert_same(vectors, twin, texts, **options):
    torch.testing.assert_close(vectors, twin.encode(texts, convert_to_tensor=True, **options), atol=1e-3, rtol=0)


def test_the_client_gets_the_twin_s_vectors(served):
    server, twin = served
    ids = twin.tokenizer(TEXTS)["input_ids"]
    assert_same(embed(server, TEXTS), twin, TEXTS)
    assert_same(embed(server, TEXTS, encoding_format="float"), twin, TEXTS)
    assert_same(embed(server, TEXTS[1]), twin, TEXTS[1:2])
    assert_same(embed(server, ids), twin, TEXTS)
    assert_same(embed(server, ids[0]), twin, TEXTS[:1])
    assert_same(embed(server, TEXTS, dimensions=16), twin, TEXTS, truncate_dim=16, normalize_embeddings=True)
    assert server.client.embeddings.create(model="tiny", input=TEXTS).usage.total_tokens == sum(map(len, ids))
    assert [(card.id, card.max_model_len) for card in server.client.models.list()] == [("tiny", CONTEXT)]


def test_clients_that_share_batches_get_their_own(served):
    server, twin = served
    requests = [[f"{client} {text}" for text in TEXTS * 5] for client in range(6)]
    with ThreadPoolExecutor(6) as pool:
        for texts, vectors in zip(requests, pool.map(lambda own: embed(server, own), requests), strict=True):
            assert_same(vectors, twin, texts)


def test_a_large_request_holds_up_no_other_and_ends_with_its_client(served):
    server, twin = served
    busy = [send(server, ROUTE, {"input": [[5] * 500] * 600}) for _ in range(8)]
    wait_for(server, requests=8)
    assert_same(embed(server, TEXTS[:1]), twin, TEXTS[:1])
    busy.append(send(server, ROUTE, {"input": [[5] * 500] * 600}))
    wait_for(server, requests=9)  # so none has ended
    assert ask(server, ROUTE, {"input": "a"})[0] == 429
    for connection in busy:
        connection.close()
    wait_for(server, requests=0)
    assert_same(embed(server, TEXTS[:1]), twin, TEXTS[:1])
    assert server.log().count("status=499") == 9


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"input": []}, 400, "1 to 2048 inputs"),
        ({"input": ["a"] * 2049}, 400, "1 to 2048 inputs"),
        ({"input": ["a", ""]}, 400, "Input 1 must have tokens"),
        ({"input": [[9999]]}, 400, "with ids under"),
        ({"input": ["a", [1]]}, 400, "input"),
        ({"input": "z" * 513}, 400, "context length is 512"),
        ({"input": "z" * 3_000_000}, 400, "context length is 512"),
        ({"input": [[5] * 500] * 601}, 400, "300000 tokens"),
        ({"input": "a", "dimensions": 49}, 400, "48 dimensions"),
        ({"input": "a", "encoding_format": "int8"}, 400, "encoding_format"),
        ({"input": "a", "model": "other"}, 404, "only the model 'tiny'"),
    ],
    ids=range(11),
)
def test_what_is_past_a_limit_is_refused(served, body, status, message):
    found, answer = ask(served[0], ROUTE, body)
    assert found == status
    assert message in answer["error"]["message"]


def test_it_asks_for_the_key_and_names_its_route(served):
    assert ask(served[0], ROUTE, {"input": "a"}, Authorization="Bearer wrong")[0] == 401
    assert ROUTE in ask(served[0], "/v1/chat/completions", {})[1]["error"]["message"]


def test_only_the_model_s_thread_computes_with_torch():
    class NoOps(TorchDispatchMode):  # in this thread
        def __torch_dispatch__(self, func, *_, **__):
            raise AssertionError(f"{func} could leave this thread an OpenMP team")

    async def answer():
        with batcher.running():
            vectors = await asyncio.wait_for(batcher.embed([Text([5, 6]), Text([7])]), 120)
        return response_body(EmbeddingsRequest(input="a", dimensions=2), "tiny", vectors, 3, normalizes=True)

    model = tiny("llama", num_hidden_layers=1).model
    config = SentenceConfig({}, {}, [Stage("Pooling", {"pooling_mode": "mean"}, None)])
    batcher = Batcher(model, Pooler(config, model.device), 1)
    with NoOps():
        body = asyncio.run(answer())
    vectors = torch.tensor([item["embedding"] for item in json.loads(body)["data"]])
    torch.testing.assert_close(vectors.norm(dim=1), torch.ones(2))


def vectors_in_process(folder):
    config, model = SentenceConfig.find(str(folder)), AutoModel.from_pretrained(folder)
    tokenizer = st.SentenceTransformer(str(folder), device="cpu").tokenizer
    texts = TextEncoder(tokenizer, config, len(tokenizer), CONTEXT).encode(TEXTS)
    return torch.from_numpy(Batcher(model, Pooler(config, model.device), 1).vectors_of(texts))


@pytest.mark.parametrize(("includes_prompt", "is_chat"), [(True, False), (False, False), (True, True)])
def test_every_pooling_mode_after_a_default_prompt(tmp_path, includes_prompt, is_chat):
    pooling = modules.Pooling(128, modules.Pooling.POOLING_MODES[::-1], include_prompt=includes_prompt)
    save(tmp_path, pooling, is_chat=is_chat, prompts={"query": "Find: "}, default_prompt_name="query", truncate_dim=700)
    assert_same(vectors_in_process(tmp_path), st.SentenceTransformer(str(tmp_path), device="cpu"), TEXTS)


def test_the_config_of_older_releases(tmp_path):
    save(tmp_path, modules.Pooling(128), modules.Normalize())
    listing = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Gone", "Normalize")]
    switches = {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False, "pooling_mode_max_tokens": True}
    files = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(listing)
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": 128, **switches},
        "sentence_bert_config.json": {"max_seq_length": CONTEXT, "do_lower_case": True},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    assert_same(vectors_in_process(tmp_path), st.SentenceTransformer(str(tmp_path), device="cpu"), TEXTS)


def test_a_config_that_cannot_be_followed_is_refused(tmp_path):
    save(tmp_path, modules.Pooling(128), modules.LayerNorm(128))
    assert "a module of the kind LayerNorm" in run_command("serve", tmp_path, "--port", 0)
    (tmp_path / "modules.json").unlink()
    assert "no sentence-transformers config" in run_command("serve", tmp_path, "--port", 0)
