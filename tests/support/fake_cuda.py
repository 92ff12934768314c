"""Compile a model for a CUDA device that is not there. This patches private parts of torch: use a process of its own.

As a program it prints, as JSON, what Inductor made of the step of each family that it is given.
"""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, graph
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from accelerate_awq import accelerate_awq
from accelerate_awq.benchmark.shapes import SHAPES, shape_config
from accelerate_awq.compiler.backend import compile_graph
from accelerate_awq.custom_ops import ops, torch_compat
from accelerate_awq.custom_ops.ops.samples import Samples
from accelerate_awq.custom_ops.runtime.chips import chip_named
from accelerate_awq.custom_ops.runtime.tensor_trees import map_tensors
from accelerate_awq.custom_ops.triton.launching import diverting
from accelerate_awq.custom_ops.triton.offline import offline_driver
from accelerate_awq.custom_ops.triton.tunable_kernels import TUNABLE_KERNELS
from accelerate_awq.engine.kv_cache.block_pool import BlockPool
from accelerate_awq.engine.kv_cache.managers import MANAGERS
from accelerate_awq.model_patches.adapters import LoraAdapters
from accelerate_awq.model_patches.layers.experts import pack_experts, separate_experts
from accelerate_awq.model_patches.layers.linear import AwqLinear
from accelerate_awq.model_patches.layers.stock_experts import stock_experts
from accelerate_awq.model_patches.paged import attention
from accelerate_awq.model_patches.paged.cache_specs import FullAttentionSpec, LayerSpec, RecurrentSpec, StateSpec
from accelerate_awq.model_patches.paged.decoder import Decoder
from accelerate_awq.model_patches.paged.kv_cache import KVCache
from accelerate_awq.model_patches.paged.latent import HeadWeights, latent_layers, with_head_weights
from accelerate_awq.model_patches.paged.lora import CurrentBatch, Stack, with_stacks

TRACED_ROWS = 3  # with older transformers, one row would become a constant
EXPERTS = "qwen3-30b-a3b"
CHIP = chip_named("sm_80")
_CACHE_SIZED = r"empty_strided_cuda\(\((?:\d, \w+, 16, \d+|\w+, 262144|\w+, 4, 6144)\)"
OPTIONS = {
    "compile_threads": 1,
    "force_disable_caches": True,
    "joint_graph_constant_folding": False,
    "use_static_cuda_launcher": False,
}
SHAPE = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 32000,
}
wrappers, cuda_graphs, fixed_sizes = [], [], []


class Compiled(BaseException):
    """Stops Dynamo before it runs what it has compiled."""


def install():
    card = SimpleNamespace(
        name="fake",
        gcnArchName="fake",
        major=8,
        minor=0,
        warp_size=32,
        total_memory=40 << 30,
        multi_processor_count=CHIP.processors,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
    )
    for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
        owner.get_device_properties = lambda device=None: card
    torch.cuda.current_device = CudaInterface.current_device = lambda: 0
    CudaInterface.is_available = lambda: True
    triton.runtime.driver.set_active(offline_driver(CHIP))
    triton_helpers.set_driver_to_gpu = lambda: None
    triton_heuristics.CachingAutotuner.precompile = lambda self, *_, **__: self._precompile_worker()
    graph.GraphLowering.save_output_code = wrappers.append

    compile_fx.cudagraphify = lambda function, *_, **__: cuda_graphs.append(function) or function


def meta_model(family, layers, quantized=True):
    with torch.device("meta"):
        if family in SHAPES:  # its layers repeat, so a few hold every kind
            config = shape_config(family)
            config.num_hidden_layers, config.layer_types = layers, getattr(config, "layer_types", [])[-layers:]
        else:
            config = AutoConfig.for_model(family, num_hidden_layers=layers, **SHAPE)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
        separate_experts(model, stock_experts(model))
    for path, module in list(model.model.named_modules()):
        if quantized and isinstance(module, torch.nn.Linear):
            weight = Samples("meta", torch.float16, "rows").weight(module.in_features, module.out_features, 128)
            model.model.set_submodule(path, AwqLinear(weight, None if module.bias is None else module.bias.data))
    pack_experts(model)
    return model


def move_to_fake_cuda(model):
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is not None:
                    fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda:0")
                    tensors[name] = torch.nn.Parameter(fake) if tensors is module._parameters else fake


def compile_until_it_would_run(function, arguments, compiler, **options):
    def backend(module, inputs):
        compiler(module, inputs)
        fixed_sizes[:] = [int(size) for size in inputs if isinstance(size, torch.SymInt) and size.node.expr.is_number]
        raise Compiled

    wrappers.clear()
    cuda_graphs.clear()
    torch._dynamo.reset()
    try:
        with torch.no_grad():
            torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(*arguments, **options)
    except Compiled:
        return
    raise AssertionError("nothing was compiled")


def specs_of(config):
    """What the engine's probe would find."""
    if hasattr(config, "kv_lora_rank"):
        latents = FullAttentionSpec((1, config.kv_lora_rank), (1, config.qk_rope_head_dim), torch.float16)
        return [LayerSpec(latents)] * config.num_hidden_layers
    window = getattr(config, "sliding_window", None) or 0
    shape = config.num_key_value_heads, config.head_dim
    keys = LayerSpec(FullAttentionSpec(shape, shape, torch.float16, sliding_window=window))
    if "linear_attention" not in getattr(config, "layer_types", ()):
        return [keys] * config.num_hidden_layers
    state = (config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim)
    inputs = (2 * config.linear_num_key_heads * state[1] + state[0] * state[2], config.linear_conv_kernel_dim)
    states = (StateSpec(True, 0, inputs, torch.float16), StateSpec(False, 0, state, torch.float32))
    return [
        LayerSpec(recurrent=RecurrentSpec(states)) if kind == "linear_attention" else keys
        for kind in config.layer_types
    ]


def empty_stacks(model):
    def empty(*shape):
        return torch.empty((1, *shape), dtype=torch.float16, device="cuda:0")

    layers = {path: layer for path, layer in model.named_modules() if hasattr(layer, "lora_A")}
    shapes = LoraAdapters(layers, []).shapes if layers else {}
    return {path: Stack(empty(rank, inputs), empty(outputs, rank)) for path, (rank, inputs, outputs) in shapes.items()}


def empty_head_weights(layer):
    shapes = (layer.qk_nope_head_dim, layer.kv_lora_rank), (layer.kv_lora_rank, layer.v_head_dim)
    return HeadWeights(*(torch.empty((layer.num_heads, *x), dtype=torch.float16, device="cuda:0") for x in shapes))


def compile_ours(model, tokens=1, seqs=1):
    """The fused graph, after Inductor has compiled it."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        move_to_fake_cuda(model)
        cache = KVCache(specs_of(model.config), 7, torch.device("cuda:0"))
        wide = (torch.empty(size, dtype=torch.int64, device="cuda:0") for size in (tokens, tokens, seqs))
        narrow = (torch.empty(size, dtype=torch.int32, device="cuda:0") for size in (seqs, seqs + 1))
        groups = []
        for group in cache.groups:
            specs = MANAGERS[group.kind](BlockPool(group, None)).input_specs(tokens, seqs, 64)
            groups.append(
                {name: torch.empty(size, dtype=kind, device="cuda:0") for name, (size, kind) in specs.items()}
            )
        batch = attention.ForwardBatch(*wide, *narrow, tuple(groups))
        head_weights = {path: empty_head_weights(layer) for path, layer in latent_layers(model).items()}
        stacks = empty_stacks(model)
        if stacks:
            batch = batch._replace(adapter_ids=torch.empty_like(batch.input_ids))
    for stack in stacks.values():
        torch_compat.mark_varying(stack.a, (0,))
        torch_compat.mark_varying(stack.b, (0,))
    for _, tensor, dims in batch.named_tensors():
        torch_compat.mark_varying(tensor, dims)
    for _, tensor, dim in cache.named_tensors():
        torch_compat.mark_varying(tensor, (dim,))
    stand_in, head = Decoder(model).proxy({})
    head.logits_indices = batch.logits_indices
    current = CurrentBatch()
    current.batch = batch
    stand_in = with_stacks(stand_in, stacks, current)
    arguments = with_head_weights(attention.with_paged_attention(stand_in), head_weights), cache.layers, batch
    calls = []

    def compiler(module, inputs):
        original = torch_compat.compile_with_inductor

        def noting(fused, *rest):
            calls.extend(node for node in fused.graph.nodes if node.target in ops.BY_TARGET)
            return original(fused, *rest)

        torch_compat.compile_with_inductor = noting
        try:
            compile_graph(module, inputs, "reduce-overhead", OPTIONS, is_step=True)
        finally:
            torch_compat.compile_with_inductor = original

    with torch_compat.tracing_steps():
        compile_until_it_would_run(attention.paged_forward, arguments, compiler)
    return calls


class _Work(TorchDispatchMode):
    """Notes torch's own kernels."""

    def __init__(self, launches):
        super().__init__()
        self.launches = launches

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and "empty" not in op.__name__:
            self.launches.append(op.__name__)
        return op(*args, **(kwargs or {}))


def most_launches_inside(node, batch):
    """What an op launches with the configuration, among all but dequantising, that launches most."""
    tunable = TUNABLE_KERNELS[ops.BY_TARGET[node.target].name]

    def concrete(tensor):
        sizes = [size if isinstance(size, int) else size.node.hint for size in tensor.shape]
        if not isinstance(tensor.shape[0], int):  # the rows, or the one slot of a stack of adapters
            sizes[0] = max(sizes[0] + batch - TRACED_ROWS, 1)
        return torch.empty(sizes, dtype=tensor.dtype, device="meta")

    args = map_tensors(concrete, torch.fx.node.map_arg(node.args, lambda source: source.meta["example_value"]))
    options = []
    for config in tunable.candidates(args, CHIP):
        launches = []
        with diverting(lambda kernel, *_, noted=launches: noted.append(kernel.fn.__name__)), _Work(launches):
            tunable.run(config, CHIP, args)
        options += [launches] * (str(config) != "dequantize")
    return max(options, key=len)


def wrapper():
    """The lines that one replay runs."""
    code = wrappers[-1]
    return code[
        re.search(r"def (call|partition_0)\(", code).start() : code.index(
            "def get_args" if "def get_args" in code else "def benchmark"
        )
    ]


def wrapper_calls():
    lines = re.findall(r"^ +(?:buf\d+ = )?(\w+\.run|extern_kernels\.\w+|torch\.ops\.[\w.]+)\(", wrapper(), re.M)
    return ["inductor" if line.endswith(".run") else line.removesuffix(".default").rpartition(".")[2] for line in lines]


def on_the_host():
    return re.findall(r"\.item\(\)|empty_strided_cpu|cpp_fused", wrapper())


def describe_forward(backend):
    """`torch.compile(model, backend=backend, mode="reduce-overhead", fullgraph=True)` on a user's own forward."""
    model = accelerate_awq(meta_model("llama", 1))
    with FakeTensorMode(allow_non_fake_inputs=True):
        move_to_fake_cuda(model)
        input_ids = torch.empty((1, 8), dtype=torch.int64, device="cuda:0")
    compiler = torch._TorchCompileInductorWrapper("reduce-overhead", None, False)
    if backend != "inductor":
        compiler = torch._TorchCompileWrapper(backend, "reduce-overhead", None, False)
    with torch._inductor.config.patch(OPTIONS):
        compile_until_it_would_run(model, (input_ids,), compiler, use_cache=False)
    counts = {"graphs": len(wrappers), "cuda graphs": len(cuda_graphs)}
    return counts | {"on_the_host": on_the_host(), "calls": wrapper_calls()}


def describe(family, tokens=TRACED_ROWS, seqs=TRACED_ROWS, has_adapter=False):
    model = meta_model(family, 2)
    if has_adapter:
        from peft import LoraConfig, inject_adapter_in_model

        inject_adapter_in_model(LoraConfig(r=16, target_modules="all-linear"), model)
    nodes = compile_ours(model, tokens, seqs)
    calls = wrapper_calls()
    found = {
        "graphs": len(wrappers),
        "fixed_sizes": list(fixed_sizes),
        "on_the_host": on_the_host(),
        "cache_sized_buffers": re.findall(_CACHE_SIZED, wrapper()),
        "masks": wrapper().count("torch.bool)"),
        "calls": calls,
    }
    if (
        tokens == seqs and calls.count("paged_attention") == 2
    ):  # from one layer's attention to the next is exactly one layer
        first, second = (index for index, call in enumerate(calls) if "paged_attention" in call)
        ours = iter(nodes[[node.target for node in nodes].index(ops.paged_attention) :])
        layer = [(call, next(ours) if call in TUNABLE_KERNELS else None) for call in calls[first:second]]
        for batch in (1, 4):
            inside = ([call] if node is None else most_launches_inside(node, batch) for call, node in layer)
            found[f"layer at batch {batch}"] = [launch for launches in inside for launch in launches]
    return found


if __name__ == "__main__":
    install()
    results = {family: describe(family) for family in sys.argv[1:]}
    results |= {backend: describe_forward(backend) for backend in ("inductor", "awq")}
    results |= {"experts": describe(EXPERTS), "experts' prompt": describe(EXPERTS, tokens=2048, seqs=4)}
    results["adapters"] = describe("llama", has_adapter=True)
    print(json.dumps(results | {"prompts": describe(sys.argv[1], tokens=96, seqs=4)}))
