"""A tiny random model of any causal-LM architecture in transformers, and how it fares against its twin."""

import dataclasses
import warnings
from typing import NamedTuple

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from accelerate_awq import accelerate_awq, quantize
from accelerate_awq.custom_ops.runtime.notices import first_line
from support.models import batch_fallback, engine_of, last_request, prompt, twin_of

ARCHITECTURES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
STEPS = {"do_sample": False, "num_beams": 1, "max_new_tokens": 8, "eos_token_id": None, "use_cache": True}

_MAX_PARAMETERS = 40e6
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth num_blocks"
_DEPTHS += " num_encoder_layers num_decoder_layers num_global_layers num_layers_per_stack"
_SIZES = {  # each setting that a config has, and that is a number by default, takes its value
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
    2: f"{_DEPTHS} num_key_value_heads num_kv_heads swa_num_key_value_heads linear_num_key_heads num_query_groups"
    " num_experts_per_tok moe_topk moe_k top_k_experts index_n_heads indexer_n_heads zero_expert_num",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads"
    " num_encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads linear_num_value_heads"
    " linear_num_heads num_experts num_local_experts n_routed_experts moe_num_experts floor_scale index_topk",
    6: "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size",
    8: "mamba_n_heads mamba_num_heads n_mamba_heads chunk_size mamba_chunk_size",
    16: "qk_rope_head_dim rotary_dim state_size ssm_state_size mamba_d_state",
    32: "head_dim swa_head_dim d_head dim_head kv_channels linear_key_head_dim linear_value_head_dim linear_head_dim"
    " qk_nope_head_dim v_head_dim mamba_head_dim mamba_d_head index_head_dim indexer_head_dim laurel_rank",
    64: "kv_lora_rank q_lora_rank o_lora_rank moe_intermediate_size shared_expert_intermediate_size global_head_dim"
    " shared_intermediate_size moe_shared_expert_intermediate_size shared_experts_intermediate_size"
    " expert_ffn_hidden_size hidden_size_per_layer_input hc_lowrank ple_embed_dim ngram_vocab_size_base",
    128: "hidden_size d_model n_embd emb_dim embed_dim embedding_dim embedding_size word_embed_proj_dim lru_width"
    " input_embedding_size output_embedding_size out_hidden_size intermediate_size intermediate_size_mlp ffn_dim dff"
    " dim_ff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dense_intermediate_size feed_forward_size"
    " first_dense_intermediate_size mlp_only_intermediate_size",
    256: "vocab_size vocab_size_per_layer_input unpadded_vocab_size mamba_d_ssm",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_CONV = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]}
_SHARED = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
}
_CHANGES = {  # what the rules get wrong, or leave out
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma3n_text": _SHARED | {"activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2},
    "longcat_flash": {"head_dim": 16},
    "mamba2": {"num_heads": 8},
    "mllama": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "nemotron": {"num_key_value_heads": 2},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds_dim": [64, 64]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "linear_attention", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
    **dict.fromkeys(("gemma4", "gemma4_text"), _SHARED | {"global_head_dim": 64}),
    **{name: {"head_dim": 32} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **dict.fromkeys(("lfm2", "lfm2_moe"), _CONV),
    **dict.fromkeys(("qwen4_exp", "qwen4_exp_text"), _INDEXER),
}


class Verdict(NamedTuple):
    kind: str  # "compiled", "served", "eager", "no twin", "wrong" or "crashed"
    why: str = ""


def tiny_config(kind, changes=()):
    """Small sizes, and one layer of each type that the default config lists."""
    default, settings = kind(), {}
    for name in (field.name for field in dataclasses.fields(kind)):
        given, declared = vars(default).get(name), getattr(kind, name, None)
        if isinstance(given, PreTrainedConfig):
            is_text = given is default.get_text_config(decoder=True)
            settings[name] = tiny_config(type(given), changes if is_text else ())
        elif name in _SIZE_OF and type(declared) is int:
            settings[name] = _SIZE_OF[name]
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id") and given is not None:
            settings[name] = 0 if name == "pad_token_id" else 1
        elif name == "is_decoder":
            settings[name] = True
    depth = vars(default).get("num_hidden_layers")
    lists = {
        name: x for name, x in vars(default).items() if isinstance(x, list) and len(x) == depth and hasattr(kind, name)
    }
    if lists:
        types = [str(row) for row in zip(*lists.values(), strict=True)]
        kept = sorted({types.index(row) for row in types})[:4]
        kept = kept * 2 if len(kept) == 1 else kept
        settings |= {name: [x[index] for index in kept] for name, x in lists.items()} | {"num_hidden_layers": len(kept)}
    if "kv_lora_rank" in settings and "num_key_value_heads" in settings:
        settings["num_key_value_heads"] = 4
    return kind(**settings | (dict(changes) if default.get_text_config(decoder=True) is default else {}))


def tiny_architecture(name, **changes):
    """In float32, with weights large enough for every part to matter."""
    config = tiny_config(CONFIG_MAPPING[name], _CHANGES.get(name, {}) | changes)
    auto = AutoModelForImageTextToText if name in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES else AutoModelForCausalLM
    with torch.device("meta"):
        if (count := auto.from_config(config).num_parameters()) > _MAX_PARAMETERS:
            raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            noise = torch.randn_like(parameter) * 0.1
            parameter.copy_(noise if parameter.ndim > 1 else parameter + noise)
    return model


def judge(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            model = tiny_architecture(name)
            if not _answer(model, prompt(9), with_logits=True)[1].isfinite().all():
                return Verdict("no twin", "its logits are not finite")
        except Exception as error:
            return Verdict("no twin", first_line(error))
        try:
            return compare(accelerate_awq(quantize(model, method="rtn")))
        except Exception as error:
            return Verdict("crashed", first_line(error))


def _answer(model, ids, with_logits=False):
    options = {"return_dict_in_generate": True, "output_logits": True} if with_logits else {}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **STEPS, **options)
    tokens = (output.sequences if with_logits else output)[0, ids.shape[1] :].tolist()
    return (tokens, torch.stack(output.logits)) if with_logits else tokens


def compare(model):
    twin, prompts = twin_of(model), [prompt(9), prompt(4, seed=1)]
    (tokens, logits), (_, actual) = (_answer(each, prompts[0], with_logits=True) for each in (twin, model))
    if not (error := (actual - logits).abs().max() / logits.abs().max()) < 1e-3:
        return Verdict("wrong", f"the logits are {error:.2%} off")
    if _answer(model, prompts[0]) != tokens:
        return Verdict("wrong", "generate gives other tokens")
    request, batch = last_request(model), model.generate_batch([ids[0].tolist() for ids in prompts], **STEPS)
    if [result.generated_tokens for result in batch.values()] != [tokens, _answer(twin, prompts[1])]:
        return Verdict("wrong", "generate_batch gives other tokens")
    if why := batch_fallback(model) or next(iter(request.eager), None):
        return Verdict("eager" if engine_of(model) is None else "served", why)
    return Verdict("compiled", engine_of(model)._model.own_attention_reason or "")
