import copy

import pytest
import torch

from accelerate_awq import accelerate_awq, quantize
from support.models import tiny


def test_a_4_bit_model_is_cast_by_half_and_float_and_its_copy_by_itself(qwen):
    model = qwen.load()
    other = copy.deepcopy(model)
    assert other.half() is other
    assert (model.dtype, other.dtype) == (torch.float32, torch.float16)
    assert other.float().dtype == torch.float32
    assert qwen.error(other) < 0.2


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_4_bit_weights_count_as_parameters(family):
    model = tiny(family)
    before = model.num_parameters(), model.num_parameters(exclude_embeddings=True)
    accelerate_awq(quantize(model, method="rtn"))
    assert (model.num_parameters(), model.num_parameters(exclude_embeddings=True)) == before
    assert model.num_parameters(only_trainable=True) < before[0] / 2
