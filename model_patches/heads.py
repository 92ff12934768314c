"""Decoders that do not generate: those with no head, and those with a classifier's."""

from transformers import PreTrainedModel


def is_for_forward_only(model: PreTrainedModel) -> bool:
    has_lm_head = model.can_generate() or model.get_output_embeddings() is not None
    return model.main_input_name == "input_ids" and not (has_lm_head or model.config.is_encoder_decoder)


def in_task_head(model: PreTrainedModel, name: str) -> bool:
    """Whether this tensor belongs to a head that is made for a task, and so starts fresh if a checkpoint lacks it."""
    is_outside_decoder = model.base_model is not model and not name.startswith(f"{model.base_model_prefix}.")
    return is_outside_decoder and is_for_forward_only(model)
