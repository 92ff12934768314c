"""A prompt with images goes through the compiled step, and gives the twin's answer."""

from collections import Counter
from functools import cache

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from accelerate_awq import accelerate_awq, explain, quantize
from accelerate_awq.engine import Request, Sequence, StopRules
from accelerate_awq.engine.execution import image_encoder
from accelerate_awq.model_patches.images import tower
from accelerate_awq.model_patches.images.prompt import (
    Image,
    UnsupportedImages,
    place_images,
    placeholder_runs,
    split_images,
    tower_arguments,
)
from support.drafters import always_drafting
from support.graphs import simulated_graphs
from support.models import (
    GREEDY,
    assert_same_generation,
    engine_of,
    last_request,
    open_engine,
    prompt,
    sequence,
    tally,
    tiny,
    twin_of,
)
from support.vision import IMAGE, image_inputs, tiny_vlm

FAMILIES = ["idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4"]


@cache
def pair(family):
    """A chunk is shorter than an image."""
    model = accelerate_awq(quantize(tiny_vlm(family), method="rtn"), max_prefill_tokens=11)
    return model, twin_of(model)


def check(family, *rows, without=(), **options):
    model, twin = pair(family)
    inputs = {name: x for name, x in image_inputs(family, *rows).items() if name not in without}
    output = assert_same_generation(model, twin, inputs.pop("input_ids"), **inputs, **options)
    assert last_request(model).eager_prompt is None
    assert not last_request(model).eager
    return output.logits[0]


def tower_calls(model):
    return engine_of(model)._runner.image_encoder.stats().num_encoded


def image_sequence(engine, model, inputs, **request):
    token_ids = inputs["input_ids"][0].tolist()
    images = split_images(tower_arguments(model, inputs), placeholder_runs(token_ids, IMAGE))
    placed = engine.accept_images(place_images(model, token_ids, images, has_token_types=True))
    return Sequence(token_ids, Request(stop=StopRules(16), **request).with_images(placed))


def answer(model, inputs):
    return model.generate(**inputs, **GREEDY)[0, inputs["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_its_twin_and_tells_pictures_apart(family):
    model, _ = pair(family)
    first = check(family, [105, "a", 20])
    assert last_request(model).on_engine
    assert last_request(model).cached == 128  # from the call for logits
    assert tower_calls(model) == 1
    assert not torch.allclose(check(family, [105, "aa", 20]), first, atol=0.01)  # the same ids
    check(family, [5, "a", 20, "b", 3], [9], [2, "b", "a", 4])
    assert tower_calls(model) == 3
    assert "3 calls of the tower, of which 3 are cached" in explain(model)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_later_image_leaves_the_blocks_before_it(family):
    model, twin = pair(family)
    answer(model, image_inputs(family, [21, "c", 20, "d", 9]))
    for row, cached in (([21, "c", 20, "e", 9], 48), ([21, "d", 20, "d", 9], 16), ([21, "c", 8], 32)):
        inputs = image_inputs(family, row)  # the last hit ends inside an image
        assert answer(model, inputs) == answer(twin, inputs)
        assert last_request(model).cached == cached


@pytest.mark.parametrize(("family", "name"), [("gemma3", "token_type_ids"), ("gemma4", "mm_token_type_ids")])
def test_without_token_types_an_image_is_causal_as_in_transformers(family, name):
    assert not torch.allclose(check(family, [5, "a", 20], without=[name]), check(family, [5, "a", 20]), atol=0.01)


def test_beams_and_samples_share_their_row_s_images():
    model, twin = pair("qwen3_vl")
    inputs = image_inputs("qwen3_vl", [5, "a", 6], [3, "b", 4])
    beams = GREEDY | {"num_beams": 2, "max_new_tokens": 4}
    assert torch.equal(model.generate(**inputs, **beams), twin.generate(**inputs, **beams))
    assert last_request(model).eager_prompt is None
    samples = model.generate(**inputs, max_new_tokens=16, do_sample=True, top_k=1, num_return_sequences=2)
    assert torch.equal(samples, twin.generate(**inputs, **GREEDY).repeat_interleave(2, 0))


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_images_run_beside_text_with_one_call_of_the_tower_in_a_step(family):
    model, twin = pair(family)
    inputs = image_inputs(family, [3, "f", "g", "h", 4])
    with open_engine(model, max_prefill_tokens=64) as engine:
        text = sequence(prompt(6)[0].tolist(), 16, speculate=False)
        engine.add([text])
        engine.step()
        pictures = image_sequence(engine, model, inputs)
        engine.add([pictures])
        for _ in range(3):
            before = tower_calls(model), len(text.token_ids)
            engine.step()
            assert tower_calls(model) <= before[0] + 1
            assert len(text.token_ids) == before[1] + 1
        engine.withdraw([pictures])  # as when it is pre-empted
        engine.add([pictures])
        engine.complete([text, pictures])
    assert pictures.output_ids == answer(twin, inputs)
    assert text.output_ids == answer(twin, {"input_ids": prompt(6)})


def test_features_are_bounded_and_kept_apart_by_client_and_by_weights(monkeypatch):
    model, twin = pair("idefics3")
    inputs = image_inputs("idefics3", [3, "i", "j", "k", 4])
    monkeypatch.setattr(image_encoder, "MAX_CACHE_BYTES", 2 * 16 * 128 * 4)
    assert answer(model, inputs) == answer(twin, inputs)
    assert engine_of(model)._runner.image_encoder.stats().num_cached == 2
    inputs = image_inputs("idefics3", [4, "k", 4])
    before = tower_calls(model)
    with open_engine(model) as engine:
        for scope, calls in (("", 0), ("another", 1)):
            engine.add([seq := image_sequence(engine, model, inputs, cache_scope=scope)])
            engine.complete([seq])
            assert tower_calls(model) == before + calls
    for _ in range(2):  # there and back
        for each in (model, twin):
            each.model.vision_model.post_layernorm.weight.data.neg_()
        check("idefics3", [4, "k", 4])


def test_without_a_prefix_cache_only_one_call_s_rows_share_features():
    model, _ = pair("idefics3")
    row = [4, "m", 4]
    with open_engine(model, prefix_cache=False) as engine:  # as in a server
        answer(model, image_inputs("idefics3", [4, "n", 4]))  # which may be the first, and so the probe
        before = tower_calls(model)
        for _ in range(2):
            engine.add([seq := image_sequence(engine, model, image_inputs("idefics3", row))])
            engine.complete([seq])
        assert tower_calls(model) == before + 2
        answer(model, image_inputs("idefics3", row, [5, "m", 3]))
        assert tower_calls(model) == before + 3


def test_a_draft_changes_no_answer_about_an_image():
    model, twin = pair("qwen3_vl")
    inputs = image_inputs("qwen3_vl", [5, "a", 6])
    expected = answer(twin, inputs)
    with open_engine(model) as engine:
        engine.add([seq := image_sequence(engine, model, inputs, prediction=(*expected[:9], IMAGE, 7))])
        engine.complete([seq])
    assert seq.output_ids == expected
    assert seq.stats.num_steps < 15


def test_a_draft_model_drafts_for_text_and_leaves_an_image_prompt_alone():
    model, twin = pair("idefics3")
    rows = image_inputs("idefics3", [5, "a", 6], [29])
    with always_drafting():
        output = model.generate(**rows, **GREEDY, assistant_model=tiny("llama", num_hidden_layers=1))
    assert torch.equal(output, twin.generate(**rows, **GREEDY))
    assert (last_request(model).eager_prompt, last_request(model).on_engine) == (None, True)
    assert engine_of(model).stats().acceptance["LlamaForCausalLM"].num_drafted


def test_rows_with_their_own_adapters_share_an_image_and_no_block():
    peft = pytest.importorskip("peft")

    def adapted(base):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=4, target_modules=r".*text_model.*\.(v|down)_proj", init_lora_weights=False)
        return peft.get_peft_model(base, config, "one").eval()

    base = quantize(tiny_vlm("idefics3"), method="rtn")
    twin = adapted(twin_of(base))
    model = accelerate_awq(adapted(base))
    rows = image_inputs("idefics3", [5, "a", 20], [5, "a", 20])
    with twin.disable_adapter():
        expected = [twin.generate(**rows, **GREEDY)[0]]
    expected.append(twin.generate(**rows, **GREEDY)[1])
    assert not torch.equal(*expected)
    assert torch.equal(model.generate(**rows, **GREEDY, adapter_names=["__base__", "one"]), torch.stack(expected))
    assert (last_request(model).eager_prompt, tally(model), tower_calls(model)) == (None, (15, {}), 1)


def test_on_a_device_with_graphs_the_answer_after_an_image_is_replayed():
    with simulated_graphs() as graphs:
        model = accelerate_awq(quantize(tiny_vlm("idefics3"), method="rtn"), max_prefill_tokens=11, speculate=False)
        rows = image_inputs("idefics3", [3], [5, "a", 6, "b", 14])
        expected = twin_of(model).generate(**rows, **GREEDY)
        assert torch.equal(model.generate(**rows, **GREEDY), expected)
        with graphs.counting() as counts:
            assert torch.equal(model.generate(**rows, **GREEDY), expected)
    assert last_request(model).eager_prompt is None
    assert counts["replays"] >= 12


def test_a_prompt_that_the_step_cannot_take_gets_its_images_back():
    model, twin = pair("gemma3")
    inputs = image_inputs("gemma3", [5, "a", 6])
    inputs["attention_mask"][0, 2] = 0  # a hole, which a window counts
    with pytest.warns(match="holes"):
        assert answer(model, inputs) == answer(twin, inputs)
    assert "holes" in last_request(model).eager_prompt


def test_token_types_that_mark_text_keep_the_prompt_eager_and_say_so():
    model, twin = pair("gemma3")
    inputs = image_inputs("gemma3", [3, "a", 6])
    inputs["token_type_ids"][0, :2] = 1
    assert answer(model, inputs) == answer(twin, inputs)
    assert tally(model) == (15, {})
    assert "the prompt was eager, because the compiled step does not take these images: token_type_ids" in explain(
        model
    )


def test_a_mask_of_another_kind_is_found_out():
    model = tiny_vlm("paligemma")
    image = Image.of(tower_arguments(model, image_inputs("paligemma", ["a", 1])), 16)
    with pytest.raises(UnsupportedImages, match="neither causal nor open within the image"):
        tower.probe(model, image)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cpu_s_tower_multiplies_in_float32(dtype, monkeypatch):
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if any(word in func.__name__ for word in ("mm", "conv", "attention", "linear")):
                products[func.__name__, args[0].dtype] += 1
            return func(*args, **kwargs or {})

    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    for family in ("qwen3_vl", "gemma3"):
        model = tiny_vlm(family)
        image = Image.of(tower_arguments(model, image_inputs(family, ["a", 1])), 16)
        products = Counter()
        with torch.no_grad():
            expected = tower.encode(model, image).embeds
            model.to(dtype).set_attn_implementation("sdpa")
            with Products():
                embeds = tower.encode(model, image).embeds
        assert {kind for _, kind in products} == {torch.float32}, products
        assert embeds.dtype == dtype
        assert (embeds - expected).norm() < 0.05 * expected.norm()
