"""A checkpoint's tokenizer, with what transformers leaves for a processor or a base model to supply."""

import json
import os
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from accelerate_awq.model_patches.loading.files import PROCESSOR_FILES
from accelerate_awq.model_patches.loading.settings import optional_file, read_json, readable


def find_tokenizer(
    name: str, revision: str | None = None, trust_remote_code: bool | None = None
) -> PreTrainedTokenizerBase | None:
    name, hub = os.path.expanduser(name), {"revision": revision}
    tokenizer = _own_tokenizer(name, revision, trust_remote_code)
    if tokenizer is None and (adapter := optional_file(name, "adapter_config.json", hub)) is not None:
        name, hub = str(read_json(adapter).get("base_model_name_or_path")), {}
        tokenizer = _own_tokenizer(name, None, trust_remote_code)
    if tokenizer is not None and not tokenizer.chat_template:
        file = optional_file(name, "chat_template.json", hub)
        tokenizer.chat_template = None if file is None else read_json(file).get("chat_template")
    return tokenizer


def copy_processor(name: str, folder: Path, revision: str | None = None) -> None:
    """The settings for pictures and sound. Loading them as a processor would need packages that text does not."""
    for file in PROCESSOR_FILES:
        if (found := optional_file(os.path.expanduser(name), file, {"revision": revision})) is not None:
            (folder / file).write_text(json.dumps(read_json(found), indent=2) + "\n")


def _own_tokenizer(name: str, revision: str | None, trust_remote_code: bool | None) -> PreTrainedTokenizerBase | None:
    """None if the checkpoint has none. transformers then fails, or makes up one that knows only special tokens."""
    try:
        with readable(name) as place:
            tokenizer = AutoTokenizer.from_pretrained(place, revision=revision, trust_remote_code=trust_remote_code)
    except (OSError, ValueError, TypeError, ImportError):
        return None
    has_words = len(tokenizer) > len(tokenizer.all_special_ids)
    return tokenizer if has_words and tokenizer("a", add_special_tokens=False)["input_ids"] else None
