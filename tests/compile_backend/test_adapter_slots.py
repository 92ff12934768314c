"""Adapters are a step's data: rows choose their own, and only a new shape is a new graph."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from accelerate_awq import accelerate_awq, explain, quantize
from accelerate_awq.serving.adapters import load_adapters
from support.graphs import simulated_graphs
from support.models import (
    GREEDY,
    assert_same_generation,
    compilations,
    engine_of,
    last_request,
    open_engine,
    prompt,
    sequence,
    summary,
    tally,
    tiny,
    unwrapped,
)

peft = pytest.importorskip("peft")

ADAPTERS = {
    "wide": {"r": 8, "target_modules": "all-linear"},
    "narrow": {"r": 3, "target_modules": ["v_proj", "up_proj"], "alpha_pattern": {"up_proj": 2}},
    "other": {"r": 8, "target_modules": ["q_proj", "down_proj"], "use_rslora": True},
}
MIXED = ["narrow", "__base__", "wide", "narrow"]


def lora(**settings):
    return peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)


def small():
    return quantize(tiny("llama", num_hidden_layers=1), method="rtn")


def add(model, name):
    torch.manual_seed(len(name))
    model.add_adapter(name, lora(**ADAPTERS[name]))
    return model.eval()


def adapted(base):
    torch.manual_seed(0)
    return add(peft.get_peft_model(base, lora(**ADAPTERS["wide"]), "wide"), "narrow")


def pair():
    return accelerate_awq(adapted(small())), adapted(small().dequantize())


def up_proj(model):
    return unwrapped(model).model.layers[0].mlp.up_proj


@pytest.fixture(scope="module")
def shared():
    return pair()


def test_no_change_of_adapter_traces_anything():
    model, twin = pair()
    answers = set()
    for change in (
        lambda each: None,
        lambda each: each.set_adapter("narrow"),
        lambda each: up_proj(each).set_scale("narrow", 9),
        lambda each: up_proj(each).lora_B["narrow"].weight.data.neg_(),
        lambda each: add(each, "other").set_adapter("other"),
        lambda each: each.base_model.disable_adapter_layers(),
    ):
        change(model), change(twin)
        with torch.compiler.set_stance("fail_on_recompile" if answers else "default"):
            answers.add(str(assert_same_generation(model, twin, prompt(7)).sequences))
        assert tally(model) == (15, {})
    assert len(answers) == 6
    assert len(unwrapped(model).generate.engines._entries) == 1
    assert "adapters     wide, other, narrow: chosen for each row, on 7 layers, up to rank 8" in explain(model)


def test_the_graph_is_saved_for_a_model_with_other_adapters_of_that_shape(shared):
    shared[0].generate(prompt(7), max_new_tokens=2)
    model = accelerate_awq(peft.get_peft_model(small(), lora(r=8, lora_alpha=3, target_modules="all-linear")).eval())
    assert "of them by an earlier process" in explain(model)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=str)
def test_adapter_names_give_each_row_its_own(shared, options):
    model, twin = shared
    text = prompt(40).expand(4, -1)  # whose blocks rows with one adapter share
    model.generate(text, max_new_tokens=2)
    before = compilations(model)
    found = assert_same_generation(model, twin, text, adapter_names=MIXED, **options).sequences
    assert len(found.unique(dim=0)) == 3
    assert (tally(model), compilations(model)) == ((15, {}), before)
    assert summary(model).ops == {"norm_linears": 3, "paged_attention": 1, "linear_residual": 2, "add_lora": 4}


def test_adapter_names_that_do_not_fit_get_peft_s_error():
    model = accelerate_awq(adapted(small()))
    with pytest.raises(ValueError, match="Length of `adapter_names`"):
        model.generate(prompt(7, 2), max_new_tokens=2, adapter_names=MIXED)


def test_each_adapter_finds_only_its_own_prefix(shared):
    model, _ = shared
    for is_known in (False, True):
        for name in MIXED[:3]:
            model.generate(prompt(150, seed=5), max_new_tokens=1, adapter_names=[name])
            assert (last_request(model).cached > 0) == is_known


def test_an_adapter_that_is_in_use_keeps_its_slot_while_others_come():
    model, twin = pair()
    expected = [twin.generate(prompt(7), adapter_names=[name], **GREEDY)[0].tolist() for name in ("wide", "narrow")]
    with open_engine(unwrapped(model)) as engine, ThreadPoolExecutor(1) as other:
        seq = sequence(prompt(7)[0].tolist(), 16)
        engine.add([seq])
        engine.complete([seq], 3)
        model.set_adapter("narrow")
        assert other.submit(model.generate, prompt(7), **GREEDY).result()[0].tolist() == expected[1]
        engine.complete([seq])
    assert seq.token_ids.tolist() == expected[0]


def test_calls_that_overlap_keep_no_slots_for_an_adapter_s_former_selves():
    model, twin = pair()
    with open_engine(unwrapped(model)) as engine:
        for scale in range(2, 8):
            for each in (model, twin):
                up_proj(each).set_scale("wide", scale)
            assert torch.equal(model.generate(prompt(7), **GREEDY), twin.generate(prompt(7), **GREEDY))
        assert all(len(stack.a) <= 2 for stack in engine._model.adapters.stacks.values())


def test_recorded_steps_follow_the_rows_adapters_and_their_training():
    with simulated_graphs() as graphs:
        model, twin = pair()

        def compare(names):
            options = GREEDY | {"adapter_names": names}
            assert torch.equal(model.generate(prompt(7, 4), **options), twin.generate(prompt(7, 4), **options))

        for names in (["wide"] * 4, MIXED, MIXED, MIXED):  # the second needs a further slot
            compare(names)
        recorded, replayed = graphs.recorded, graphs.replayed
        for each in (model, twin):
            up_proj(each).lora_B["wide"].weight.data.neg_()
        compare(MIXED[::-1])
        assert graphs.recorded == recorded
        assert graphs.replayed > replayed + 8
        assert explain(model).endswith("fallbacks    none")


def test_a_layer_that_does_not_see_one_row_for_each_token_keeps_peft_s_code():
    def doubling(base):
        class Doubling(type(base.model.layers[0].mlp)):
            def forward(self, x):
                return super().forward(torch.stack((x, -x))).sum(0)

        base.model.layers[0].mlp.__class__ = Doubling
        return adapted(base)

    model, twin = (doubling(tiny("llama", num_hidden_layers=1)) for _ in range(2))
    assert_same_generation(accelerate_awq(model), twin, prompt(7), max_new_tokens=4)
    assert tally(model) == (3, {})
    assert "part of the graph, because with stacks of them" in explain(model)


def test_several_active_adapters_are_fused_as_part_of_the_graph():
    model, twin = pair()
    for each in (model, twin):
        each.base_model.set_adapter(["wide", "narrow"])
    assert_same_generation(model, twin, prompt(7), max_new_tokens=4)
    assert summary(model).ops["add_lora"] >= 4
    assert not engine_of(model)._model.adapters.stacks
    assert "part of the graph, because model.layers.0.self_attn.v_proj has several active" in explain(model)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"lora_bias": True}, "an adapter with a bias"),
        ({"modules_to_save": ["lm_head"]}, "ModulesToSaveWrapper"),
        ({"bias": "all"}, "changes the model's own .*bias"),
    ],
    ids=str,
)
def test_the_server_refuses_an_adapter_that_would_change_the_others_answers(tmp_path, settings, reason):
    trained = peft.get_peft_model(tiny("qwen2", num_hidden_layers=1), lora(target_modules=["q_proj"], **settings))
    unwrapped(trained).model.layers[0].self_attn.k_proj.bias.data += 1
    trained.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"cannot share a batch.*{reason}.*a server of its own"):
        load_adapters(tiny("qwen2", num_hidden_layers=1), {"a": str(tmp_path)})
