"""The calibrated method, on tiny models in which a few channels are far larger than the rest."""

import copy
import json
import tracemalloc

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from accelerate_awq import explain, quantize
from accelerate_awq.custom_ops.runtime.disk_cache import cache_folder
from accelerate_awq.model_patches import quantize as quantizing
from accelerate_awq.model_patches.layers.experts import separate_experts
from accelerate_awq.model_patches.layers.linear import awq_layers
from accelerate_awq.model_patches.layers.stock_experts import stock_experts
from accelerate_awq.model_patches.quantize import awq, corpus
from accelerate_awq.model_patches.quantize.blocks import decoder_blocks, record_calls, wide_copy
from accelerate_awq.model_patches.quantize.folds import find_stages
from accelerate_awq.model_patches.quantize.hessian import Aim, Hessian
from accelerate_awq.model_patches.quantize.progress import Progress
from support.families import FAMILIES, tiny_of
from support.models import number_texts, number_tokenizer, prompt, tiny, tiny_vision_model

CPU = torch.device("cpu")
TEXTS = number_texts(16)
ROWS = [row for row in FAMILIES if " " not in row]

pytestmark = pytest.mark.filterwarnings("ignore:Quantising has ruined")


def with_outliers(model):
    """Three channels of every norm in the blocks, and of the embeddings, grow; the weights that read them shrink."""
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 5::50] *= 8
        for block in decoder_blocks(model).values():
            for name, weight in block.named_parameters():
                if weight.shape == (128,) and name.endswith("weight"):
                    weight[5::50] *= 2
                elif weight.ndim > 1 and weight.shape[-1] == 128:
                    weight[..., 5::50] /= 4
    return model


def calibrated(model, texts=TEXTS):
    return quantize(model, number_tokenizer(), calibration=texts, device="cpu")


def logits(model):
    with torch.no_grad():
        return model(prompt(16, batch=16, seed=7)).logits


@pytest.mark.parametrize("row", [*ROWS, "qwen2_5_vl"])
def test_every_family_comes_out_closer_than_with_plain_rounding(tmp_path, row):
    original = with_outliers(tiny_of(row) if row in FAMILIES else tiny_vision_model())
    ours, plain = calibrated(copy.deepcopy(original)), quantize(copy.deepcopy(original), method="rtn")
    assert awq_layers(ours).keys() == awq_layers(plain).keys()
    errors = [(logits(model) - logits(original)).square().mean() for model in (ours, plain)]
    assert errors[0] < 0.8 * errors[1]

    ours.save_pretrained(tmp_path)
    loader = AutoModelForCausalLM if row in FAMILIES else AutoModelForImageTextToText
    loaded = loader.from_pretrained(tmp_path, attn_implementation="eager")
    torch.testing.assert_close(logits(loaded), logits(ours), atol=1e-4, rtol=0)


GATED = {"input_layernorm", "v_proj", "post_attention_layernorm", "up_proj"}
PRODUCERS = {
    "llama": GATED,
    "gemma2": {"input_layernorm", "v_proj", "pre_feedforward_layernorm", "up_proj"},
    "phi3": {"input_layernorm", "qkv_proj", "post_attention_layernorm", "gate_up_proj"},
    "olmo2": {"v_proj", "up_proj"},  # its norms come after the layers
    "cohere": {"input_layernorm", "v_proj", "up_proj"},
    "gpt_neox": {"input_layernorm", "query_key_value", "post_attention_layernorm"},  # no scale passes through GELU
    "mixtral": GATED - {"up_proj"} | {"w3"},
}


@pytest.mark.parametrize("row", PRODUCERS)
@torch.no_grad()
def test_folds_are_found_and_leave_the_float_output_unchanged(row):
    model = tiny_of(row)
    separate_experts(model, stock_experts(model))
    [(states, calls)] = record_calls(model, [prompt(32)[0]], CPU)
    block = wide_copy(next(iter(decoder_blocks(model).values())), CPU)
    layers = [path for path, module in block.named_modules() if isinstance(module, torch.nn.Linear)]
    expected = calls[0].on(block, states)
    folds = [f for stage in find_stages(block, layers, lambda: calls[0].on(block, states), states) for f in stage.folds]
    assert {fold.producer.rpartition(".")[2] for fold in folds} == PRODUCERS[row]
    for fold in folds:
        scales = torch.randn(int(fold.channels.max()) + 1).exp()[fold.channels]
        for name, weight in fold.weights_after(block, scales).items():
            block.get_parameter(name).copy_(weight)
    torch.testing.assert_close(calls[0].on(block, states), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_model_keeps_its_dtype_and_gains_as_much(dtype):
    original = with_outliers(tiny_of("gemma")).to(dtype)
    ours, plain = calibrated(copy.deepcopy(original)), quantize(copy.deepcopy(original), method="rtn")
    assert ours.model.layers[0].input_layernorm.weight.dtype == dtype
    errors = [(logits(model).float() - logits(original)).square().mean() for model in (ours, plain)]
    assert errors[0] < 0.8 * errors[1]
    assert "KL divergence" in explain(ours)


@pytest.mark.parametrize(("change", "searched"), [(None, 1), ("text", 2), ("weights", 2), ("damage", 2)])
def test_an_interrupted_run_resumes_unless_its_work_is_stale(monkeypatch, change, searched):
    model, texts, before = tiny("llama"), TEXTS, logits(tiny("llama"))
    write, search, written, searches = Progress.write, awq._BlockSearch, [], []

    def write_and_stop(self, tensors):
        write(self, tensors)
        written.append(cache_folder() / self._entries[-1])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Progress, "write", write_and_stop)
        with pytest.raises(KeyboardInterrupt):
            calibrated(model)
    assert torch.equal(logits(model), before)

    [saved] = written
    if change == "text":
        texts = TEXTS[:-1]
    elif change == "weights":
        model.model.layers[0].mlp.up_proj.weight.data[0, 0] += 1
    elif change == "damage":
        saved.write_bytes(saved.read_bytes()[:-1] + b"?")
    fresh = copy.deepcopy(model)
    monkeypatch.setattr(awq, "_BlockSearch", lambda *arguments: searches.append(1) or search(*arguments))
    calibrated(model, texts)
    assert len(searches) == searched
    assert saved.exists() == (change in ("text", "weights"))
    saved.unlink(missing_ok=True)
    whole = logits(calibrated(fresh, texts))
    errors = [float((each - before).square().mean()) for each in (logits(model), whole)]
    assert torch.equal(logits(model), whole) if change else errors[0] == pytest.approx(errors[1], rel=0.2)


def test_a_ruined_model_does_not_pass_unnoticed(monkeypatch):
    rounding = quantizing.round_to_nearest
    monkeypatch.setattr(quantizing, "round_to_nearest", lambda weight, size: rounding(weight.flip(0), size))
    with pytest.warns(UserWarning, match="ruined this model: perplexity"):
        quantize(tiny("llama", initializer_range=0.3, pad_token_id=None), number_tokenizer(), method="rtn")


@pytest.mark.parametrize(
    ("texts", "message"),
    [([], "has 0 tokens"), (TEXTS[:2], "has 256 tokens, and at least 512"), ([5], "Entry 1"), ("5 6", "a list")],
)
def test_bad_calibration_text_is_refused(texts, message):
    model = tiny("llama")
    with pytest.raises((ValueError, TypeError), match=message):
        calibrated(model, texts)
    assert not awq_layers(model)


def test_the_shipped_texts_are_enough_and_apart():
    [held_out], [text] = (corpus.read_documents(corpus.HELD_OUT.with_stem(s)) for s in ("held_out", "calibration"))
    assert not any(paragraph in text for paragraph in held_out.split("\n") if paragraph)
    assert sum(map(len, corpus.calibration_windows(number_tokenizer(), None, 512))) > 4096


TURNS = [{"role": "user", "content": "5"}, {"role": "assistant", "content": "é"}]
SHAREGPT = {"conversations": [{"from": "human", "value": "5"}, {"from": "gpt", "value": "é"}]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "content", "documents"),
    [
        ("a.txt", "é\r\nb", ["é\nb"]),
        ("a.JSONL", '"é"\r\n\r\n{"Text": "b"}\r\n', ["é", "b"]),
        ("a.jsonl", json.dumps({"messages": TURNS}) + "\n" + json.dumps(TURNS), [TURNS, TURNS]),
        ("a.json", json.dumps([SHAREGPT], indent=1), [TURNS]),
    ],
)
def test_calibration_files_as_people_save_them(tmp_path, encoding, name, content, documents):
    (tmp_path / name).write_bytes(content.encode(encoding))
    assert corpus.read_documents(tmp_path / name) == documents


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "is empty"),
        (b'"a"\n{"text": ', "Line 2 of .* is not JSON"),
        (b'"a"\n{"prompt": "b"}', "Line 2 of .* is neither text nor a conversation"),
        (b"caf\xe9", "not UTF-8"),
    ],
)
def test_a_bad_calibration_file_is_named(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        corpus.read_documents(tmp_path / "a.jsonl")


@pytest.mark.parametrize("is_lack", [True, False])
def test_one_token_with_a_huge_error_does_not_steer_the_correction(is_lack):
    torch.manual_seed(0)
    weight, rows = torch.randn(64, 64) / 8, torch.randn(512, 64)
    lack = rows @ torch.randn(64, 64) / 80

    def correction():
        return Hessian(weight, [rows], Aim([lack if is_lack else rows + lack], is_lack), 32).corrected - weight

    usual = correction()
    lack[0] *= 1000
    assert (correction() - usual).norm() < 0.05 * usual.norm()


def test_content_may_be_null_or_a_list_of_parts(tmp_path):
    parts = [{"type": "text", "text": "5"}, {"type": "image_url", "image_url": {"url": "a.png"}}, {"text": "6"}]
    turns = [{"role": "user", "content": parts}, {"role": "assistant", "content": None, "tool_calls": []}]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": [*turns, {"role": "assistant", "tool_calls": []}]}))
    [window] = corpus.windows(number_tokenizer(), corpus.read_documents(tmp_path / "a.jsonl"), 64, 64)
    assert window.tolist() == [2, 5, 6, 3, 3]


NUMBERED = [f"{number} é😀中 {'x' * (number % 150)}" for number in range(40_000)]  # 3.6 MB


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json"])
def test_a_large_file_is_read_only_in_part(tmp_path, name, encoding):
    if name == "a.json":
        content = json.dumps([{"text": line} for line in NUMBERED], ensure_ascii=False)
    else:
        content = "\r\n".join(NUMBERED if name == "a.txt" else (f'"{x}"' for x in NUMBERED))
    (tmp_path / name).write_bytes(content.encode(encoding))
    tracemalloc.start()
    documents = corpus.read_documents(tmp_path / name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * len(content) * 0.8  # the text alone would take four bytes a character
    lines = [line for text in documents for line in text.split("\n")[1:-1]] if name == "a.txt" else documents
    numbers = [int(line.split()[0]) for line in lines]
    assert lines == [NUMBERED[number] for number in sorted(set(numbers))]
    assert 4000 < len(lines) < 10_000
    assert name == "a.json" or numbers[-1] > 38_000


def test_a_large_text_is_tokenised_only_in_part():
    tokenizer, seen = number_tokenizer(), []
    text = "".join(f"{number} " * 10_000 for number in range(100, 200))
    windows = corpus.calibration_windows(lambda text, **kw: seen.append(text) or tokenizer(text, **kw), [text], 512)
    assert sum(map(len, seen)) < len(text) / 5
    assert sum(map(len, windows)) > 65_000
    assert (windows[0].max(), windows[-1].max() > 190) == (100, True)
