"""An adapter of which anything would be dropped or left at its start values is refused, wherever it is given."""

import pytest
from safetensors.torch import load_file, save_file

from accelerate_awq import load, quantize
from support.models import number_tokenizer, tiny
from support.processes import run_command

peft = pytest.importorskip("peft")

FAULTS = {
    "another tree": (lambda key: [key.replace("model.layers", "model.text_half.layers")], "no place for .*text_half"),
    "a further layer": (lambda key: [key, key.replace("layers.1", "layers.2")], "no place for .*layers.2"),
    "a missing layer": (lambda key: [] if "layers.1" in key else [key], "no values for .*layers.1"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_is_refused_by_name(tmp_path, fault):
    base, adapter, (keys_for, cause) = tmp_path / "base", tmp_path / "adapter", FAULTS[fault]
    quantize(tiny("llama"), method="rtn").save_pretrained(base)
    number_tokenizer().save_pretrained(base)
    peft.get_peft_model(load(base), peft.LoraConfig(r=4, target_modules=["q_proj"])).save_pretrained(adapter)
    tensors = load_file(file := adapter / "adapter_model.safetensors")
    save_file({new: tensor.clone() for key, tensor in tensors.items() for new in keys_for(key)}, file)

    refusal = f"The adapter {adapter} does not fit"
    with pytest.raises(ValueError, match=f"{refusal}.*{cause}"):
        load(adapter)
    assert refusal in run_command("generate", adapter, "5")
    assert refusal in run_command("serve", base, "--port", 0, "--lora", f"a={adapter}")
