"""A checkpoint's own MTP layer drafts with no setting, and stays with the model."""

import copy
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import DynamicCache, modeling_layers

from accelerate_awq import accelerate_awq, explain, load, quantize
from accelerate_awq.custom_ops.runtime.notices import FallbackWarning
from accelerate_awq.engine import SamplingParams
from support.architectures import tiny_architecture
from support.drafters import (
    always_drafting,
    answers,
    assert_logits_match,
    assert_lossless,
    cheap_rows,
    mtp_names,
    put_on_grid,
    stock,
    write_counter,
    write_with_mtp,
)
from support.models import edit_config, edit_tensors, engine_of, last_request, open_engine, prompt, sequence
from support.processes import run_command
from support.vision import image_inputs, tiny_vlm

NAME = "the model's MTP layer"
FAMILIES = ["qwen3_5_text", "qwen3_next", "glm4_moe", "deepseek_v3", "nemotron_h"]
START = torch.tensor([[3, 4, 5]])


def layer_of_transformers(twin, family):
    """Its loader knows the layer's number in the published models, and Qwen's names from another family."""
    config = twin.config
    config.num_mtp_layers = 1
    config.mtp_layer_types = ["full_attention"]
    twin._keys_to_ignore_on_load_unexpected = [r"^mtp\.", rf"model\.layers\.{config.num_hidden_layers}\."]
    theirs = modeling_layers.MtpModel.from_pretrained(twin)
    return lambda ids, states: theirs.forward_layer(
        0, states, torch.arange(ids.shape[1])[None] + 1, None, input_ids=ids
    )


def layer_by_equations(twin, family, folder, blocks):
    """transformers has none for Nemotron-H. These are the steps of vLLM's `nemotron_h_mtp.py`."""
    tensors = load_file(folder / "model.safetensors")
    projection, *norms = (tensors[f"{name}.weight"] for name in mtp_names(family, 0)[1])

    def normed(x, weight):
        return torch.rms_norm(x, (128,), weight, twin.config.layer_norm_epsilon)

    def layer(ids, states):
        x = torch.cat((normed(twin.get_input_embeddings()(ids), norms[0]), normed(states, norms[1])), -1) @ projection.T
        mask = torch.full((ids.shape[1],) * 2, -torch.inf).triu(1)[None, None]
        for block in blocks:
            x = block(x, attention_mask=mask)
        return normed(x, norms[2])

    return layer


@pytest.mark.parametrize("family", FAMILIES)
def test_its_logits_are_the_reference_s_and_it_changes_no_token(tmp_path, family):
    if family != "nemotron_h" and not hasattr(getattr(modeling_layers, "MtpModel", None), "forward_layer"):
        pytest.skip("this transformers cannot run an MTP layer by itself")
    blocks = write_with_mtp(family, tmp_path)
    model = quantize(stock(tmp_path), method="rtn")
    twin = copy.deepcopy(model).dequantize()
    is_known = family != "nemotron_h"
    layer = (
        layer_of_transformers(stock(tmp_path), family)
        if is_known
        else layer_by_equations(twin, family, tmp_path, blocks)
    )

    def reference(text, drafted):
        states = twin.get_decoder()(torch.tensor([text[:-1]])).last_hidden_state
        for count in range(len(drafted) + 1):
            last = layer(torch.tensor([text[1:] + drafted[:count]]), states)[:, -1:]
            states = torch.cat((states, last), 1)
        return twin.lm_head(last)[0, 0]

    assert_logits_match(accelerate_awq(model), reference)
    if family != "qwen3_next":
        assert_lossless(model, NAME)


def test_in_a_model_for_images_it_drafts_for_text_and_the_logits_keep_their_bits(tmp_path):
    tiny_vlm("qwen3_5").save_pretrained(tmp_path)
    with edit_tensors(tmp_path) as tensors:
        last = {key: x for key, x in tensors.items() if "language_model.layers.1." in key}
        tensors |= {f"mtp.layers.0.{key.partition('layers.1.')[2]}": x.clone() for key, x in last.items()}
        projection, *norms = mtp_names("qwen3_5", 2)[1]
        tensors |= {f"{projection}.weight": torch.eye(128, 256)} | {f"{x}.weight": torch.zeros(128) for x in norms}
    model = quantize(load(tmp_path, device_map="cpu", dtype=torch.bfloat16, speculate=False), method="rtn")

    def run(**options):
        with always_drafting(), open_engine(accelerate_awq(model, **options)) as engine:
            engine.add([seq := sequence(prompt(9)[0].tolist(), 16, SamplingParams(top_logprobs=3))])
            tokens = [output.token for _ in range(16) for output in engine.step()]
            assert seq.finish_reason == "length"
            return tokens

    assert run(speculate=False) == run()
    inputs = image_inputs("qwen3_5", [3, "a", 4])
    drafted = engine_of(model).stats().acceptance[NAME].num_drafted
    with always_drafting():
        model.generate(**inputs, max_new_tokens=8)
    assert last_request(model).on_engine
    assert engine_of(model).stats().acceptance[NAME].num_drafted == drafted > 0


@pytest.mark.parametrize("form", ["fused", "packed"])
def test_its_experts_may_be_fused_or_packed(tmp_path, form):
    """The layer is a copy of the model's last, so both must end up with the same 4-bit experts."""
    original = put_on_grid(tiny_architecture("qwen3_5_moe_text"))
    model = quantize(copy.deepcopy(original), method="rtn")
    model.save_pretrained(tmp_path)
    with edit_tensors(tmp_path) as tensors:
        source = original.state_dict() if form == "fused" else tensors
        last = {key: x.clone() for key, x in source.items() if "layers.1." in key}
        tensors |= {f"mtp.layers.0.{key.partition('layers.1.')[2]}": x for key, x in last.items()}
        projection, *norms = mtp_names("qwen3_5", 2)[1]
        tensors |= {f"{projection}.weight": torch.eye(128, 256)} | {f"{x}.weight": torch.zeros(128) for x in norms}
    loaded = load(tmp_path, device_map="cpu", dtype=torch.float32)
    own = loaded.generate.engines.config.draft.network(loaded).model.model.layers[0].mlp
    x = torch.randn(1, 3, 128)
    torch.testing.assert_close(own(x), model.model.layers[1].mlp(x))
    assert type(own.experts).__name__ == "AwqExperts"


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("counter")
    write_counter(folder / "float")
    quantize(stock(folder / "float"), method="rtn").save_pretrained(folder / "rounded")
    return folder


@pytest.fixture(scope="module")
def model(counter):
    return accelerate_awq(stock(counter / "rounded"))


@pytest.fixture(autouse=True)
def any_cpu():
    with cheap_rows():
        yield


def tokens_per_step(model, **options):
    assert model.generate(START, max_new_tokens=100, **options)[0].tolist() == list(range(3, 106))
    return last_request(model).tokens_per_step


def test_a_model_that_never_repeats_itself_gains_from_its_own_layer_and_only_if_that_is_wired_rightly(model, tmp_path):
    assert tokens_per_step(accelerate_awq(model)) > 1.8
    counts = engine_of(model).stats().acceptance[NAME]
    assert counts.num_accepted == counts.num_drafted
    report = explain(model)
    assert f"{NAME} ({counts.num_accepted} of {counts.num_drafted} accepted)" in report
    assert tokens_per_step(accelerate_awq(model, speculate=False)) == 1
    write_counter(tmp_path, is_miswired=True)
    assert tokens_per_step(accelerate_awq(quantize(stock(tmp_path), method="rtn"))) < 1.1


def test_it_stays_right_in_batches_after_pre_emption_and_behind_a_cached_prefix(model):
    expected, _ = answers(accelerate_awq(model, speculate=False), 4, SamplingParams(0.4), 40)
    with always_drafting():
        before = copy.copy(answers(accelerate_awq(model), 1)[1].acceptance[NAME])
        actual, stats = answers(model, 4, SamplingParams(0.4), 40, cache_tokens=160)
    counts = stats.acceptance[NAME]
    assert (actual, stats.num_preemptions > 0) == (expected, True)
    (prepared,) = engine_of(model)._speculator._prepared.values()
    assert prepared.cache.coordinator.text_pool.num_blocks == 160 // 16
    assert counts.num_accepted - before.num_accepted > 0.8 * (counts.num_drafted - before.num_drafted) > 0
    with always_drafting():
        model.generate(torch.arange(100)[None], max_new_tokens=40)
        model.generate(torch.arange(120)[None], max_new_tokens=40)
    assert (last_request(model).cached, last_request(model).tokens_per_step > 3.5) == (112, True)


class Skipping:
    """A grammar that forbids every tenth number."""

    def bitmask(self, draft):
        allowed = next((index for index, token in enumerate(draft) if token % 10 == 0), len(draft))
        bits = (torch.arange(256) % 10 != 0).view(8, 32).long() << torch.arange(32)
        return bits.sum(1).int().expand(allowed + 1, -1).contiguous().numpy()

    def accept(self, token_id):
        assert token_id % 10

    def forced(self):
        return []


def test_a_grammar_cuts_its_drafts(model):
    def run(**options):
        with open_engine(accelerate_awq(model, **options)) as engine:
            engine.add([seq := sequence([3, 4], 40, SamplingParams(1.0), 5, grammar=Skipping())])
            engine.complete([seq])
        return seq.output_ids, seq.stats.num_steps

    (expected, steps), (actual, fewer) = run(speculate=False), run()
    assert (actual, len(actual), fewer < steps / 1.5) == (expected, 40, True)


def test_it_drafts_behind_a_caller_s_cache_and_a_prompt_of_embeddings_does_without_it(model):
    cache = DynamicCache(config=model.config)
    accelerate_awq(model)(START[:, :2], past_key_values=cache)
    assert tokens_per_step(model, past_key_values=cache) > 1.8
    output = model.generate(inputs_embeds=model.get_input_embeddings()(START), max_new_tokens=20)
    assert output[0].tolist() == list(range(6, 26))


def test_rows_with_an_adapter_get_drafts_and_the_adapter_s_tokens(counter):
    peft = pytest.importorskip("peft")
    model = stock(counter / "rounded")
    torch.manual_seed(0)
    model.add_adapter(
        peft.LoraConfig(r=4, lora_alpha=400, target_modules=["down_proj", "up_proj"], init_lora_weights=False)
    )
    expected = model.eval().generate(START, max_new_tokens=40)
    assert expected[0].tolist() != list(range(3, 46))
    with always_drafting():
        assert torch.equal(accelerate_awq(model).generate(START, max_new_tokens=40), expected)
    assert engine_of(model).stats().acceptance[NAME].num_drafted > 0


def test_the_commands_and_saving_keep_it_also_once_the_source_is_gone(counter, tmp_path):
    assert run_command("quantize", counter / "float", tmp_path / "a", "--method", "rtn") == 0
    assert run_command("convert", tmp_path / "a", tmp_path / "b") == 0
    loaded = load(tmp_path / "b", mode="eager")
    shutil.rmtree(tmp_path / "b")
    for _ in range(2):
        loaded.save_pretrained(tmp_path / "c")
    accelerate_awq(stock(counter / "float"), speculate=False).save_pretrained(tmp_path / "d")
    original = {key: x for key, x in load_file(counter / "float/model.safetensors").items() if "layers.3." in key}
    for folder in ("c", "d"):
        saved = load_file(tmp_path / folder / "model.safetensors")
        torch.testing.assert_close({key: saved[key] for key in original}, original, rtol=0, atol=0)


def test_it_is_found_in_a_file_of_its_own_and_partly_packed_whatever_the_config_says(counter, tmp_path):
    folder = shutil.copytree(counter / "rounded", tmp_path / "a")
    with edit_tensors(folder) as tensors:
        own = {key: tensors.pop(key) for key in list(tensors) if "layers.3." in key}
        own = {key: x for key, x in own.items() if ".mlp." not in key}
        own |= {key.replace("layers.0.", "layers.3."): x.clone() for key, x in tensors.items() if "layers.0.mlp" in key}
    save_file(own, folder / "model_mtp.safetensors")
    with edit_config(folder) as config:
        config["num_nextn_predict_layers"] = 0
    assert tokens_per_step(load(folder, device_map="cpu")) > 1.8


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda tensors: tensors.pop("model.layers.3.eh_proj.weight"), "it lacks join.projection.weight"),
        (lambda tensors: tensors["model.layers.3.mlp.up_proj.weight"].fill_(torch.nan), "up_proj.weight holds NaN"),
        (lambda tensors: tensors.update({"model.layers.3.hnorm.weight": torch.ones(3)}), r"has the shape \[3\]"),
        (lambda tensors: tensors.update({"model.layers.3.x.qweight": torch.ones(3, 3)}), "is packed in no way"),
    ],
    ids=["missing", "nan", "shape", "packing"],
)
def test_a_damaged_one_costs_one_warning(counter, tmp_path, damage, cause):
    folder = shutil.copytree(counter / "rounded", tmp_path / "a")
    with edit_tensors(folder) as tensors:
        damage(tensors)
    with pytest.warns(FallbackWarning, match=f"{NAME} is not used, because .*{cause}") as caught:
        model = load(folder, device_map="cpu")
    assert sum(warning.category is FallbackWarning for warning in caught) == 1
    assert model.generate.engines.config.draft is None
    assert f"fallback     {NAME} is not used" in explain(accelerate_awq(model, mode="eager"))


def test_a_damaged_file_of_its_own_loses_nothing_that_the_others_hold(counter, tmp_path):
    folder = shutil.copytree(counter / "rounded", tmp_path / "a")
    (folder / "model_mtp.safetensors").write_bytes(b"cut short")
    with pytest.warns(FallbackWarning, match=f"{NAME} is not used, because .*model_mtp.safetensors"):
        load(folder, device_map="cpu").save_pretrained(tmp_path / "b")
    assert load_file(tmp_path / "b/model.safetensors").keys() == load_file(folder / "model.safetensors").keys()


def test_without_memory_to_prepare_it_the_model_runs_alone(counter):
    model = accelerate_awq(stock(counter / "rounded"))
    failing = mock.patch.object(model.generate.engines.config.draft, "network", side_effect=torch.OutOfMemoryError)
    with failing, pytest.warns(FallbackWarning, match=f"{NAME} is not used, because .*OutOfMemoryError"):
        assert tokens_per_step(model) == 1
    assert last_request(model).on_engine
