import pytest
import torch

from accelerate_awq import explain
from accelerate_awq.custom_ops.devices import Device, Kernel, Kernels, device_for, register_device
from accelerate_awq.custom_ops.ops import OPS
from accelerate_awq.custom_ops.weights.layouts import Layout, Packed
from accelerate_awq.custom_ops.weights.packing import QuantizedWeight, pack_nibbles
from accelerate_awq.model_patches.layers.linear import awq_layers
from support.devices import registered
from support.models import summary, tally
from support.processes import run_python


class Bytes(Layout):
    """One byte for each code, outputs first: nothing like the built-in layouts."""

    name = "test-bytes"

    def pack(self, weight):
        return Packed(weight.codes().T.contiguous(), weight.scales.T.contiguous(), weight.zeros.T.contiguous())

    def unpack(self, packed, group_size, out_features):
        return QuantizedWeight(pack_nibbles(packed.qweight.T), packed.zeros.T, packed.scales.T, group_size)


def layouts(model):
    return {layer.layout for layer in awq_layers(model).values()}


def test_a_model_moves_to_another_package_s_device_and_back_after_generating(qwen):
    model, calls = qwen.load(), []
    assert qwen.continues(model)

    def matmul(*arguments):
        calls.append(arguments[1].dtype)
        return OPS["awq_matmul"].reference(*arguments)

    kernels = Kernels("a counting matmul", {"awq_matmul": Kernel(matmul)})
    with registered(Device("abacus", lambda where: where.type == "cpu", Bytes(), lambda: kernels)):
        model.to("cpu")
        assert layouts(model) == {"test-bytes"}
        assert qwen.continues(model)
        calls.clear()
        assert qwen.continues(model)
        assert calls == [torch.uint8] * 14 * 16  # its one kernel ran inside every fused op
        assert tally(model) == (15, {})
        assert summary(model).without_kernel + summary(model).left_to_torch == summary(model).ops
        assert "abacus" in explain(model)
        assert "a counting matmul" in explain(model)

    assert qwen.error(model) < 2e-3  # the weights carry their layout, so they are right even before they are repacked
    assert qwen.continues(model)
    assert layouts(model) == {"panels"}
    assert not summary(model).without_kernel


def test_a_device_without_a_record_gets_the_references(qwen):
    assert device_for(torch.device("meta")).name == "generic"
    assert layouts(qwen.load().to("meta")) == {"rows"}


@pytest.mark.parametrize(("hip", "name"), [(None, "CUDA"), ("6.4", "ROCm")])
def test_rocm_is_told_from_cuda(monkeypatch, hip, name):
    monkeypatch.setattr(torch.version, "hip", hip)
    assert device_for.__wrapped__(torch.device("cuda", 1)).name == name


def test_a_layout_name_cannot_be_taken_twice():
    impostor = Bytes()
    impostor.name = "rows"
    with pytest.raises(ValueError, match="'rows' is taken"):
        register_device(Device("impostor", lambda _: False, impostor))


def test_a_device_registers_through_an_entry_point(tmp_path):
    (tmp_path / "slide_rule.py").write_text(
        "from accelerate_awq.custom_ops.devices import Device\n"
        "DEVICE = Device('slide rule', lambda where: where.type == 'meta')\n"
    )
    info = tmp_path / "slide_rule-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: slide-rule\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[accelerate_awq.devices]\nrule = slide_rule:DEVICE\n")
    code = "import torch, accelerate_awq.custom_ops.devices as d; print(d.device_for(torch.device('meta')).name)"
    assert run_python("-c", code, PYTHONPATH=tmp_path).stdout.strip() == "slide rule"
