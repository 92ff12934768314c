"""Sample checkpoints, tiny random models, and their dequantised stock twins."""

import copy
import inspect
import json
import shutil
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from accelerate_awq import load
from accelerate_awq.custom_ops.runtime import fallback_log
from accelerate_awq.custom_ops.runtime.notices import FallbackWarning
from accelerate_awq.engine import FOREVER, Request, SamplingParams, Sequence, StopRules

CHECKPOINTS = Path(__file__).parents[1] / "checkpoints"
GPTQ_SAMPLES = sorted(path.name for path in CHECKPOINTS.glob("*-gptq*"))
SAMPLES = sorted(path.name for path in CHECKPOINTS.iterdir() if path.is_dir() and path.name not in GPTQ_SAMPLES)
GREEDY = {"do_sample": False, "max_new_tokens": 16}
# Older transformers computes the rotary's angles with a batched matmul, for which one token gets a graph of its own.
STEP_GRAPHS = 1 + (" @ " in inspect.getsource(LlamaRotaryEmbedding))


class Sample:
    def __init__(self, name):
        self.path = CHECKPOINTS / name
        expected = load_file(self.path / "expected.safetensors")
        self.input_ids, self.logits, self.greedy = expected["input_ids"], expected["logits"], expected["greedy"]

    def load(self, **options):
        return load(self.path, **{"dtype": torch.float32, "device_map": "cpu"} | options)

    @cached_property
    def model(self):
        return self.load()

    @cached_property
    def twin(self):
        return twin_of(self.model)

    def error(self, model):
        """The largest error in the prompt's logits."""
        with torch.no_grad():
            return (model(self.input_ids.to(model.device)).logits.float().cpu() - self.logits).abs().max().item()

    def continues(self, model):
        output = model.generate(self.input_ids.to(model.device), **GREEDY)
        return torch.equal(output[:, self.input_ids.shape[1] :].cpu(), self.greedy)

    def copy_to(self, folder):
        return shutil.copytree(self.path, folder / self.path.name)


@contextmanager
def edit_config(folder):
    config = json.loads((folder / "config.json").read_text())
    yield config
    (folder / "config.json").write_text(json.dumps(config))


@contextmanager
def edit_tensors(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    yield tensors
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


def tiny(family, **changes):
    """A float32 model whose norms and biases are random too, with weights large enough for attention to matter."""
    settings = {
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 256,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": None,
        "initializer_range": 0.1,
    }
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **settings | changes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += torch.randn_like(parameter) * 0.2
    return model


def tiny_vision_model():
    """Qwen2.5-VL, in which a picture of 4 by 4 patches takes the place of four tokens 250."""
    text = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "vocab_size": 256}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    text |= {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [4, 6, 6]}
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128}
    vision |= {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [0], "initializer_range": 0.1}
    tokens = {"image_token_id": 250, "video_token_id": 251, "vision_start_token_id": 252, "vision_end_token_id": 253}
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen2_5_vl", text_config=text, vision_config=vision, **tokens)
    return AutoModelForImageTextToText.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()


def number_tokenizer(size=256):
    """Its tokens are the numbers under `size`. In a conversation 2 starts the user's turn, and 3 the model's."""
    tokenizer = Tokenizer(models.WordLevel({str(number): number for number in range(size)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    turns = "{% for m in messages %}{{ 3 if m.role == 'assistant' else 2 }} {{ m.content }} {% endfor %}"
    template = turns + "{% if add_generation_prompt %}3{% endif %}"
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)


def stop_tokenizer():
    """For stop strings: transformers spells each token after this one."""
    (tokenizer := number_tokenizer()).add_tokens("abcdef")
    return tokenizer


def number_texts(count, seed=0):
    """Texts of 128 tokens for `number_tokenizer`."""
    return [" ".join(map(str, row)) for row in prompt(128, count, seed).tolist()]


def twin_of(model):
    """The same weights in stock, unquantised, eager transformers."""
    twin = copy.deepcopy(model)
    for name in ("generate", "generate_batch", "forward"):
        vars(twin).pop(name, None)
    return twin.dequantize() if getattr(twin, "is_quantized", False) else twin


def unwrapped(model):
    return getattr(model, "get_base_model", lambda: model)()


def last_request(model):
    return unwrapped(model).generate.last_request


def tally(model):
    """(tokens from compiled steps, {reason: eager steps}) of the last request, after its first token."""
    last = last_request(model)
    return last.compiled + last.accepted, dict(last.eager)


@contextmanager
def warns_once(model, reason):
    """The calls within fall from the compiled step, with one warning. A shared model forgets that it has warned."""
    pool = unwrapped(model).generate.engines
    fallback_log.clear(pool)
    with pytest.warns(FallbackWarning, match=reason) as caught:
        yield
    fallback_log.clear(pool)
    assert sum(warning.category is FallbackWarning for warning in caught) == 1


def batch_fallback(model):
    """Why the last `generate_batch` was not ours, or not compiled."""
    return next(iter(fallback_log.reasons(model.generate)), None)


def engine_of(model):
    """The one that it used last, or None if it can have none."""
    return unwrapped(model).generate.engines._entries[-1].engine


def sequence(tokens, count=FOREVER, sampling=SamplingParams(), seed=0, **request):  # noqa: B008
    return Sequence(tokens, Request(sampling, StopRules(count), seed, **request))


@contextmanager
def open_engine(model, **options):
    """Its engine, with these options for as long as the block lasts."""
    pool = model.generate.engines
    with mock.patch.object(pool, "config", replace(pool.config, **options)), pool.session() as session:
        yield session.engine


def summary(model):
    return engine_of(model)._model.summary


def compilations(model):
    return sum(entry.engine._model.num_compiled for entry in unwrapped(model).generate.engines._entries)


def assert_same_generation(model, twin, input_ids, tolerance=2e-3, **options):
    """The call that users make gives the twin's tokens, and one that asks for logits gives the twin's logits.

    The two take different loops. The users' comes last, so `tally` speaks of it. It samples with other random numbers
    than transformers, so a sample is only compared in the first.
    """

    def generate(candidate, **extra):
        torch.manual_seed(0)
        return candidate.generate(input_ids, **GREEDY | options | extra)

    actual, expected = (generate(each, return_dict_in_generate=True, output_logits=True) for each in (model, twin))
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(torch.stack(actual.logits), torch.stack(expected.logits), atol=tolerance, rtol=0)
    steps = tally(model)
    sequences = generate(model)
    if not options.get("do_sample"):
        assert torch.equal(sequences, expected.sequences)
        assert tally(model) == steps
    return actual


def prompt(length, batch=1, seed=0):
    return torch.randint(3, 256, (batch, length), generator=torch.Generator().manual_seed(seed))


class Tokens:
    """A streamer that keeps what it gets."""

    def __init__(self):
        self.chunks = []

    def put(self, value):
        self.chunks.append(value.tolist())

    def end(self):
        self.chunks.append("end")
