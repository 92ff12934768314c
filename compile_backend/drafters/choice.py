"""Which drafter a model gets: the one that `draft` or `assistant_model` names, or else its own MTP layer."""

import os
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from transformers import PreTrainedModel

from accelerate_awq.config import EngineConfig
from accelerate_awq.custom_ops.cpu.threads import sleeping_waits_on
from accelerate_awq.custom_ops.runtime import fallback_log
from accelerate_awq.custom_ops.runtime.notices import first_line, long_step
from accelerate_awq.drafters.assistant import Assistant, check_assistant, is_assistant
from accelerate_awq.drafters.draft_model import DraftModel, check_fit
from accelerate_awq.drafters.eagle import EagleHead, is_eagle
from accelerate_awq.drafters.mtp import MtpLayer, is_known_kind
from accelerate_awq.engine import Drafter
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.errors import CheckpointError
from accelerate_awq.model_patches.loading.mtp_tensors import MtpTensors, keep_mtp_tensors
from accelerate_awq.model_patches.loading.pretrained import load_pretrained
from accelerate_awq.model_patches.loading.settings import optional_file, read_json
from accelerate_awq.model_patches.parallel import ranks

_made_from: WeakKeyDictionary[nn.Module, Drafter] = WeakKeyDictionary()
_own_layers: WeakKeyDictionary[nn.Module, Drafter | None] = WeakKeyDictionary()  # by their targets


def drafter_for(target: PreTrainedModel, config: EngineConfig) -> Drafter | None:
    """Raises `ValueError` if `config.draft` does not fit `target`."""
    stored = keep_mtp_tensors(target)
    if config.draft is not None:
        if config.mode == "eager":
            problem = f"The drafter {_name(config.draft)} needs a compiled step."
            raise ValueError(f'{problem} Leave `draft` or mode="eager" out.')
        return named_drafter(config.draft, target)
    if stored is None or not config.speculate or config.mode == "eager":
        return None
    if target not in _own_layers:
        _own_layers[target] = _own_layer(stored, target)
    return _own_layers[target]


def named_drafter(given: Any, target: PreTrainedModel) -> Drafter:
    """From a model, or a name or path."""
    if not isinstance(given, PreTrainedModel | str | os.PathLike):
        raise ValueError(f"draft is a {type(given).__name__}. Give a transformers model, or its name or path.")
    name = _name(given)
    if ranks.is_tensor_parallel(target):
        raise ValueError(f"A model that is split over ranks cannot take the drafter {name}. Leave `draft` out.")
    if not isinstance(given, PreTrainedModel):
        file = optional_file(name, "config.json", {})
        settings = {} if file is None else read_json(file)
        if is_eagle(settings):
            with sleeping_waits_on(target.device):
                return EagleHead(name, settings, target)
        _refuse_other_heads(name, settings)
        given = load_pretrained(name, dtype=target.dtype, device_map=target.device)
    (check_assistant if is_assistant(given) else check_fit)(given, name, target)
    if given not in _made_from:
        with sleeping_waits_on(target.device):
            _made_from[given] = Assistant(given, name, target) if is_assistant(given) else DraftModel(given, name)
    return _made_from[given]


def _own_layer(stored: MtpTensors, target: PreTrainedModel) -> Drafter | None:
    """Nobody has asked for it, so whatever is wrong with it costs only a warning."""
    reason = _why_not_tried(stored, target)
    if reason is not None:
        fallback_log.record(stored, f"{MtpLayer.name} is not used, because {reason}", warns=False)
        return None
    try:
        with long_step("Rounding the MTP layer"), sleeping_waits_on(target.device):
            return MtpLayer(stored, target)
    except Exception as error:  # a family's classes raise all sorts on a config that they do not expect
        cause = str(error) if isinstance(error, CheckpointError) else f"it failed with {first_line(error)}"
        fallback_log.record(stored, f"{MtpLayer.name} is not used, because {cause}")
        return None


def _why_not_tried(stored: MtpTensors, target: PreTrainedModel) -> str | None:
    """What is known before the time and memory for a rounded copy are spent."""
    if ranks.is_tensor_parallel(target) or any(map(hf_compat.dispatch_hook, target.modules())):
        return "the model is not on one device"
    if stored.damage is None and not is_known_kind(stored.tensors):
        return "it is of an unknown kind"
    return None


def _refuse_other_heads(name: str, settings: dict[str, Any]) -> None:
    is_block_drafter = "dflash_config" in settings or "target_layer_ids" in settings
    kind = settings.get("speculators_model_type") or ("block" if is_block_drafter else None)
    if kind is not None:
        cure = "Give a draft model, an EAGLE-3 head or a Gemma 4 assistant."
        raise ValueError(f"The drafter {name} is of the kind {kind!r}, which is not supported. {cure}")


def _name(given: Any) -> str:
    if isinstance(given, PreTrainedModel):
        return given.name_or_path or type(given).__name__
    return os.path.expanduser(str(given))
