"""Tiny random models that take images, with prompts as their processors make them."""

import base64
import io

import torch
import transformers
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

IMAGE, START, END = 250, 252, 253

_TEXT = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 256, "head_dim": 32}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
_TEXT |= {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
_VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIGLIP = _VISION | {"image_size": 16, "patch_size": 2}
_QWEN_VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128}
_QWEN_VISION |= {"patch_size": 2}
_QWEN = {"image_token_id": IMAGE, "video_token_id": 251, "vision_start_token_id": START, "vision_end_token_id": END}
_RECURRENT = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_RECURRENT |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_value_heads": 4}
_PER_LAYER = {"global_head_dim": 64, "vocab_size_per_layer_input": 256, "hidden_size_per_layer_input": 32}

VISION_FAMILIES = {  # the settings of the text, of the tower and of the whole
    "idefics3": ({}, _SIGLIP, {"image_token_id": IMAGE, "scale_factor": 2, "pad_token_id": 0}),
    "qwen2_5_vl": ({"rope_parameters": _MROPE}, _QWEN_VISION | {"window_size": 8, "fullatt_block_indexes": [1]}, _QWEN),
    "qwen3_vl": ({"rope_parameters": _MROPE}, _QWEN_VISION | {"deepstack_visual_indexes": [0, 1]}, _QWEN),
    "qwen3_5": (_RECURRENT | {"rope_parameters": _MROPE | {"partial_rotary_factor": 1.0}}, _QWEN_VISION, _QWEN),
    "gemma3": (_WINDOWS, _SIGLIP, {"image_token_index": IMAGE, "mm_tokens_per_image": 16}),
    "gemma4": (
        _WINDOWS | _PER_LAYER | {"use_bidirectional_attention": "vision"},
        _VISION
        | {
            "num_key_value_heads": 2,
            "head_dim": 16,
            "position_embedding_size": 16,
            "patch_size": 2,
            "pooling_kernel_size": 2,
        },
        {"image_token_id": IMAGE},
    ),
    "paligemma": (
        {},
        _SIGLIP | {"patch_size": 4},
        {"image_token_index": IMAGE, "projection_dim": 128, "hidden_size": 128},
    ),
}


def tiny_vlm(family):
    """In float32, with weights large enough for every part to matter."""
    text, vision, whole = VISION_FAMILIES[family]
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=_TEXT | text, vision_config=dict(vision), **whole)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn_like(parameter) * 0.1
            parameter.copy_(noise if parameter.ndim > 1 else parameter + noise)
            if family == "gemma4" and "q_norm" in name:  # it does not scale its scores, so one key would win them all
                parameter *= 0.2
    return model


def image_inputs(family, *rows):
    """Each row lists numbers of text tokens, and names of images. An image has 16 tokens. Padding is on the left."""
    texts = [[token for index, part in enumerate(row) for token in _tokens(part, index)] for row in rows]
    width = max(map(len, texts))
    input_ids = torch.tensor([[0] * (width - len(text)) + text for text in texts])
    names = [part for row in rows for part in row if isinstance(part, str)]
    inputs = {"input_ids": input_ids, "attention_mask": (input_ids != 0).long()}
    token_types = (input_ids == IMAGE).long()
    if family.startswith("qwen"):
        inputs |= {"pixel_values": _pixels(names, 64, 24).flatten(0, 1), "mm_token_type_ids": token_types}
        return inputs | {"image_grid_thw": torch.tensor([[1, 4, 16] if name < "b" else [1, 8, 8] for name in names])}
    if family == "gemma4":
        grid = torch.cartesian_prod(torch.arange(8), torch.arange(8)).expand(len(names), -1, -1)
        return inputs | {
            "pixel_values": _pixels(names, 64, 12),
            "image_position_ids": grid,
            "mm_token_type_ids": token_types,
        }
    pixels = _pixels(names, 3, 16, 16)
    if family == "idefics3":
        counts = [sum(isinstance(part, str) for part in row) for row in rows]
        pixels = torch.nn.utils.rnn.pad_sequence(pixels.split(counts), batch_first=True)
        inputs["pixel_attention_mask"] = torch.ones_like(pixels[:, :, 0], dtype=torch.long)
    else:
        inputs["token_type_ids"] = token_types
    return inputs | {"pixel_values": pixels}


def _tokens(part, seed):
    if isinstance(part, str):
        return [START, *[IMAGE] * 16, END]
    return torch.randint(3, 240, (part,), generator=torch.Generator().manual_seed(seed)).tolist()


def _pixels(names, *shape):
    seeds = [int.from_bytes(name.encode(), "big") for name in names]
    return torch.stack([torch.rand(shape, generator=torch.Generator().manual_seed(seed)) * 2 - 1 for seed in seeds])


def tiny_processor(family):
    """transformers' own, for `tiny_vlm`. Its tokens are characters and two newlines. Needs torchvision."""
    names = ["<image>", "<video>", "<start>", "<end>", "<user>", "<assistant>"]  # from 250 on
    characters = ["\n", "\n\n", *map(chr, range(32, 127)), *map(chr, range(0x100, 0x100 + IMAGE - 97))]
    backend = Tokenizer(models.BPE({text: index for index, text in enumerate(characters + names)}, [("\n", "\n")]))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(names)
    image = "<start>" if family == "gemma3" else "<start><image><end>"
    parts = f"{{% for p in m.content %}}{{{{ p.text if p.type == 'text' else '{image}' }}}}{{% endfor %}}"
    content = f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{parts}{{% endif %}}"
    role = "{{ '<assistant>' if m.role == 'assistant' else '<user>\\n' }}"
    template = f"{{% for m in messages %}}{role}{content}{{% endfor %}}<assistant>"
    named = {"image_token": "<image>", "video_token": "<video>", "boi_token": "<start>", "eoi_token": "<end>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, extra_special_tokens=named)
    if family == "gemma3":
        images = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
        return transformers.Gemma3Processor(images, tokenizer, template, image_seq_length=16)
    images = transformers.Qwen2VLImageProcessor(patch_size=2, size={"shortest_edge": 16, "longest_edge": 400})
    return transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor(), template)


def drawing(colour, shape="circle", size=(96, 64)):
    from PIL import Image, ImageDraw

    picture = Image.new("RGB", size, "white")
    x, y, radius = size[0] // 2, size[1] // 2, min(size) // 3
    draw = ImageDraw.Draw(picture)
    (draw.ellipse if shape == "circle" else draw.rectangle)((x - radius, y - radius, x + radius, y + radius), colour)
    return picture


def file_of(picture, format="PNG", **options):
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"
