"""Checkpoints with random codes, packed as other tools pack them, by code that shares nothing with our formats."""

import copy
import re
from dataclasses import dataclass, replace

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from support.models import edit_config, edit_tensors

LINEAR = r"(layers|\.h)\.\d+\..*(proj|c_attn|c_fc|w[123])$"


@dataclass(frozen=True)
class Packing:
    layout: str = "gptq"  # or gptq_v2, gemm, symmetric or asymmetric; the last two are compressed-tensors'
    bits: int = 4
    group: int = 32
    g_idx: str | None = None  # "sorted" or "shuffled"

    def but(self, **changes):
        return replace(self, **changes)

    def words(self, values):
        """Along the first axis, the lowest bits first."""
        count = 32 // self.bits
        values = torch.cat((values, values.new_zeros(-len(values) % count, values.shape[1])))
        return (values.unflatten(0, (-1, count)) << self.bits * torch.arange(count)[:, None]).sum(1).int()

    def layer(self, outputs, inputs):
        """A layer's tensors, and the weight that they stand for."""
        groups, middle = -(-inputs // self.group), 2 ** (self.bits - 1)
        g_idx = (torch.randperm(inputs) if self.g_idx == "shuffled" else torch.arange(inputs)) // self.group
        codes = torch.randint(2 * middle, (inputs, outputs))
        zeros = middle + torch.randint(-2, 2, (groups, outputs)) * (self.layout != "symmetric")
        scales = ((torch.rand(groups, outputs) + 0.5) * 0.15 / middle).half()
        weight = ((codes - zeros[g_idx]) * scales[g_idx].float()).T
        if self.layout == "gemm":
            places = torch.arange(outputs).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
            qweight, qzeros = (self.words(each.T[places]).T for each in (codes, zeros))
            return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, weight
        if "gptq" in self.layout:
            qzeros = self.words(zeros.T - int(self.layout == "gptq")).T
            tensors = {"qweight": self.words(codes), "qzeros": qzeros, "scales": scales}
            return tensors | ({"g_idx": g_idx.int()} if self.g_idx else {}), weight
        tensors = {"packed": self.words(codes).T, "scale": scales.T, "shape": torch.tensor([outputs, inputs])}
        tensors |= {"zero_point": self.words(zeros.T)} if self.layout == "asymmetric" else {}
        tensors |= {"g_idx": g_idx.int()} if self.g_idx else {}
        return {f"weight_{name}": tensor for name, tensor in tensors.items()}, weight


def settings_for(*packings):
    first, *others = packings
    if first.layout.endswith("symmetric"):
        groups = {
            f"group_{index}": {
                "targets": ["Linear"],
                "weights": {"num_bits": each.bits, "group_size": each.group, "symmetric": each.layout == "symmetric"}
                | {"strategy": "group", "actorder": "group" if each.g_idx else None},
            }
            for index, each in enumerate(packings)
        }
        return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}
    method = {"quant_method": "awq"} if first.layout == "gemm" else {"quant_method": "gptq", "format": first.layout}
    dynamic = {f"+:rule {index}": {"bits": x.bits, "group_size": x.group} for index, x in enumerate(others)}
    return method | {"bits": first.bits, "group_size": first.group, "dynamic": dynamic}


def write_checkpoint(model, folder, usual, special=None, settings=None):
    """Pack the decoder's linear layers as `usual`, and those that match a key of `special` as its value says.

    Returns the stock model with the same weights.
    """
    special = special or {}
    torch.manual_seed(0)
    model.save_pretrained(folder)
    packed = {}
    with edit_tensors(folder) as tensors:
        for name, view in _matrices(tensors, model.config.model_type):
            path, _, leaf = name.rpartition(".")
            default = usual if re.search(LINEAR, path) and not re.search("vis(ion|ual)", path) else None
            packing = next((given for pattern, given in special.items() if re.search(pattern, path)), default)
            if packing is None or leaf != "weight" or view.ndim != 2:
                packed[name] = view
            else:
                stored, weight = packing.layer(*view.shape)
                view.copy_(weight)
                packed |= {f"{path}.{part}": tensor for part, tensor in stored.items()}
    twin = copy.deepcopy(type(model).from_pretrained(folder, attn_implementation="eager"))  # not mapped from the file
    with edit_tensors(folder) as tensors:
        tensors.clear()
        tensors |= {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in packed.items()}
    with edit_config(folder) as config:
        config["quantization_config"] = settings or settings_for(usual, *filter(None, special.values()))
    return twin


def _matrices(tensors, family):
    """Views of the tensors as quantisers see them: the outputs first, and each expert by itself."""
    for name, tensor in tensors.items():
        if (match := re.fullmatch(r"(.*\.experts)\.(gate_up|up|down)_proj(_bias)?", name)) is None:
            yield name, tensor.T if re.search(r"\.c_\w+\.weight", name) else tensor
            continue
        for index, own in enumerate(tensor):
            own = own.T if own.ndim == 2 and family in ("gpt_oss", "llama4", "llama4_text") else own
            halves = (own[::2], own[1::2]) if family == "gpt_oss" else own.chunk(2)
            for part, view in zip(("gate", "up"), halves, strict=True) if match[2] == "gate_up" else [(match[2], own)]:
                yield f"{match[1]}.{index}.{part}_proj.{'bias' if match[3] else 'weight'}", view


_TEXT = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 256, "head_dim": 32}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
_TEXT |= {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
_VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_PICTURE = {"image_size": 16, "patch_size": 4}
WRAPPERS = {
    "gemma3": ({}, _VISION | _PICTURE),
    "gemma4": (
        {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
        | {"global_head_dim": 64, "vocab_size_per_layer_input": 256, "hidden_size_per_layer_input": 32},
        _VISION | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
    ),
    "qwen3_5": (
        {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16, "linear_value_head_dim": 16}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
        {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128},
    ),
    "llama4": (
        {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size_mlp": 128},
        _VISION | _PICTURE | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
    ),
    "mllama": (
        {"num_hidden_layers": 3, "cross_attention_layers": [1]},
        _VISION | _PICTURE | {"num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 64},
    ),
}


def tiny_wrapper(family):
    """A language model beside a vision tower."""
    text, vision = WRAPPERS[family]
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=_TEXT | text, vision_config=dict(vision))
    return AutoModelForImageTextToText.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
