"""The peak memory of real training steps on fake tensors, beside what `lit-ft plan` says. It needs no GPU or download.

The tensors have a large model's shapes and no values. They take a GPU's chunks of logits and FlashAttention, but not
the compiled elementwise kernels, which need less. The allocator's gaps and CUDA's own memory are not counted.
"""

import argparse
import contextlib
import io
import json
import os
import tempfile
import weakref
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
import transformers
from common import print_table, report, run_in_child_process
from gpu_step import LLAMA, MODELS
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lit_ft import CausalLM, cli
from lit_ft.common.batch import MAIN, Batch
from lit_ft.compute import activation_checkpointing, head, memory_plan, network
from lit_ft.compute.budget import usable_memory
from lit_ft.compute.cuda.attention import FLASH, KernelMask
from lit_ft.compute.engine import Engine
from lit_ft.compute.memory import MemoryConfig
from lit_ft.compute.routes import RouteChoice
from lit_ft.models import experts
from lit_ft.models.loaded import LoadedModel
from lit_ft.models.source import ModelSource
from lit_ft.models.spec import Purpose
from lit_ft.parallel import FSDP2Strategy, FSDPBackend, backend_for
from lit_ft.training.step import TrainingStep

LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
CONFIGS = {
    "Llama-3.1-8B": MODELS["8B"],
    "Llama-3.1-70B": LLAMA | LLAMA_70B,
    "Qwen3-30B-A3B": {
        **{"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48},
        **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "moe_intermediate_size": 768},
        **{"num_experts": 128, "num_experts_per_tok": 8},
    },
    "Gemma-3-12B": {
        **{"model_type": "gemma3_text", "vocab_size": 262208, "hidden_size": 3840, "intermediate_size": 15360},
        **{"num_hidden_layers": 48, "num_attention_heads": 16, "num_key_value_heads": 8, "sliding_window": 1024},
    },
}
LORA = {"lora": {"r": 16}}
QLORA = {**LORA, "quantize": "nf4"}


class Case(NamedTuple):
    """A fit to trace: the model, its options and their name, an example's tokens, and the devices."""

    model: str
    recipe: str
    options: dict
    tokens: int
    device_gb: int
    ranks: int


CASES = [
    Case("Llama-3.1-8B", "QLoRA", QLORA, 4096, 16, 1),
    Case("Llama-3.1-8B", "LoRA", LORA, 4096, 24, 1),
    Case("Qwen3-30B-A3B", "QLoRA", QLORA, 4096, 24, 1),
    Case("Gemma-3-12B", "QLoRA", QLORA, 4096, 24, 1),
    Case("Llama-3.1-8B", "LoRA, offloaded", {**LORA, "activation_offload": True}, 131072, 80, 1),
    Case("Llama-3.1-70B", "full, fsdp", {}, 4096, 80, 32),
    Case("Llama-3.1-70B", "QLoRA, fsdp", QLORA, 4096, 48, 2),
]
BATCH_SIZE = 8
FAKE = FakeTensorMode(allow_non_fake_inputs=True)
LARGEST_REAL_TENSOR = 2**19  # a new tensor with more values is made fake


class Peak(TorchDispatchMode):
    """Tracks the most bytes that fake tensors hold at once. The batch stays real, as it stays on the host."""

    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakKeyDictionary()
        self.peak = 0

    def restart(self, tensors):
        """Forget the peak so far, and count only these tensors as alive."""
        self.storages.clear()
        self.peak = 0
        self.note(tensors)

    def note(self, values):
        """Count the fake tensors among nested values for as long as they live, and update the peak."""
        for value in tree_leaves(values):
            local = getattr(value, "_local_tensor", value)  # a DTensor's shard
            if isinstance(local, FakeTensor):
                self.storages[local.untyped_storage()] = None
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        with FAKE if creates_large_tensor(args) else contextlib.nullcontext():
            result = function(*args, **kwargs or {})
        if not (function.is_view or function._schema.is_mutable):
            self.note(result)
        return result


def creates_large_tensor(args):
    """Return whether an operator's arguments are those of a factory, such as `torch.empty`, with a large shape."""
    if not args or any(isinstance(argument, torch.Tensor) for argument in tree_leaves(args)):
        return False
    return isinstance(args[0], list | tuple) and torch.Size(args[0]).numel() > LARGEST_REAL_TENSOR


class FlashMask(KernelMask):
    """A mask that takes FlashAttention on any device."""

    def attend(self, *arguments):
        return self.kernel(FLASH)(*arguments)


def fake_model(source, dtype, placement):
    """Build a model of fake weights. As in real loading, each tensor is quantized as soon as it is there."""
    from bitsandbytes import functional

    functional.name2qmap["dynamic"] = functional.create_dynamic_map()  # it reads real values
    model = source._build_on_meta_device(dtype)
    names = [name for name, _ in model.named_parameters()] if placement else []
    for name in names:
        path, _, key = name.rpartition(".")
        with FAKE:
            empty = torch.empty(model.get_parameter(name).shape, dtype=dtype)
            setattr(model.get_submodule(path), key, torch.nn.Parameter(empty))
            if placement.quantize and empty.ndim > 1 and ".layers." in name:
                quantize(model, path, key, placement)
    model.tie_weights()
    return model


def quantize(model, path, key, placement):
    """Replace the weight `key` of the submodule at `path` with a fake one that has the size of its NF4 form."""
    from bitsandbytes.functional import quantize_4bit
    from bitsandbytes.nn import Linear4bit

    module = model.get_submodule(path)
    if experts.is_fused_weight(module, key):
        shape = getattr(module, key).shape
        setattr(module, key, torch.nn.Parameter(torch.empty(1, shape[0] * shape[1], shape[2], dtype=torch.bfloat16)))
        experts.quantize(module, key, "nf4")
        getattr(module, key).ds_shape = shape
        module.packed_shapes[key] = ("nf4", shape)
    elif isinstance(module, torch.nn.Linear):  # bitsandbytes' own kind of parameter can't be fake
        with unset_fake_temporarily():
            layer = Linear4bit(module.in_features, module.out_features, False, placement.compute_dtype, device="meta")
        packed, state = quantize_4bit(module.weight.data, compress_statistics=True, quant_type="nf4")
        layer.weight = torch.nn.Parameter(packed, requires_grad=False)
        layer.weight.quant_state = state
        layer.weight.compress_statistics = True
        layer.weight.quant_type = "nf4"
        model.set_submodule(path, layer)
        model.is_loaded_in_4bit = True


def sharding_backend(ranks):
    """Return the FSDP backend of rank 0 in a fake process group, whose collectives do nothing."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    strategy = FSDP2Strategy()
    strategy.parallel_devices = [torch.device("cpu")]
    strategy.cluster_environment = SimpleNamespace(
        global_rank=lambda: 0, local_rank=lambda: 0, world_size=lambda: ranks
    )
    strategy._device_mesh = init_device_mesh("cpu", (ranks,), mesh_dim_names=("data_parallel",))
    backend = FSDPBackend(strategy)
    backend.all_gather_object = lambda value: [value]
    return backend


def build_engine(module, backend, peak):
    """Return an engine whose parameters, those of its adapters too, are fake and sharded."""
    backend.future_shard_of = None
    with (
        patch.object(ModelSource, "model", fake_model),
        patch.object(torch.nn.Module, "_apply", lambda self, *_, **__: self),
    ):
        fake_engine = Engine.build(module.spec, backend, Purpose.EXPORT, torch.bfloat16)  # which places nothing

    with peak:
        for owner in fake_engine.network.modules():
            for key, parameter in list(owner.named_parameters(recurse=False)):
                if not isinstance(parameter, FakeTensor):
                    setattr(owner, key, torch.nn.Parameter(FAKE.from_tensor(parameter.data), parameter.requires_grad))
        with patch.object(LoadedModel, "cast"):
            fake_engine.move_to(backend, torch.bfloat16)
    return fake_engine


def prepare_as_on_gpu(fake_engine, module, case):
    """Choose the pass size, the checkpointed blocks, packing and the fused layers as a run on the case's GPUs would."""
    sharding = fake_engine.backend.sharding
    config = MemoryConfig(
        "cuda",
        torch.bfloat16,
        module.optim,
        sharding,
        longest_tokens=case.tokens,
        batch_tokens=BATCH_SIZE * case.tokens,
    )
    with (
        patch.object(memory_plan, "free_memory", lambda *_: usable_memory("cuda", case.device_gb * 1e9)),
        patch.object(Engine, "_choose_route", lambda *_: RouteChoice(network.Route.PACKED)),
        patch.object(Engine, "_fuse_layers"),
    ):
        fake_engine.prepare("auto", training=True, memory=(module.memory, config), quietly=True)
    fake_engine.network.fusions.find(fake_engine.network.model, None, True)


def random_batch(sequences, tokens):
    """Return a step's only batch, of random sequences whose tokens are all trained."""
    ids = torch.randint(1000, (sequences, tokens))
    batch = Batch.from_collated({"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids})
    batch.step_totals = {MAIN: batch.totals}
    return batch


def tensors_at_rest(model):
    """Return the model's parameters, its buffers, and the scales of its quantized weights."""
    tensors = [*model.parameters(), *model.buffers()]
    for layer in model.modules():
        state = getattr(layer, "quant_state", None) or getattr(getattr(layer, "weight", None), "quant_state", None)
        if state:
            tensors.append(state.absmax)
    return tensors


@contextlib.contextmanager
def gpu_code_paths():
    """Have the head, the experts, attention and offloading take the memory that they take on a GPU."""
    with (
        patch.dict(head._CHUNK_LOGITS, cpu=head.logits_per_chunk("cuda")),
        patch.object(head, "_CPU_CACHE_LOGITS", head.logits_per_block("cuda")),
        patch.object(experts, "_routed_experts", lambda *_: None),  # as on a GPU, for a pass of many tokens
        patch.object(experts, "append_filler_tokens", lambda *routing: routing),
        patch.object(network.Network.run_packed, "__defaults__", (FlashMask, None)),
        patch.object(activation_checkpointing, "to_host", lambda tensor: (tensor.shape, tensor.dtype)),
        patch.object(activation_checkpointing, "from_host", lambda saved: torch.empty(saved[0], dtype=saved[1])),
    ):
        yield


def trace(folder, case):
    """Return the peak bytes of one training step of the case, on fake tensors."""
    module = CausalLM(folder, tokenizer="protein", **case.options)
    backend = sharding_backend(case.ranks) if case.ranks > 1 else backend_for(None)
    peak = Peak()
    fake_engine = build_engine(module, backend, peak)
    prepare_as_on_gpu(fake_engine, module, case)

    trainer = SimpleNamespace(
        precision="bf16-mixed",
        estimated_stepping_batches=2,
        accumulate_grad_batches=1,
        lightning_module=module,
        callbacks=[],
    )
    step = TrainingStep(fake_engine, module.objective, module.optim, trainer)
    batch = random_batch(min(BATCH_SIZE, fake_engine.pass_tokens // case.tokens + 1), case.tokens)

    peak.restart(tensors_at_rest(fake_engine.network))
    with peak, gpu_code_paths():
        for parameter in step.trainable.values():  # Adam's two moments, as after a first step
            step.optimizer.state[parameter] = {name: torch.zeros_like(parameter) for name in ("first", "second")}
        with torch.autocast("cpu", torch.bfloat16):
            loss = step.loss(batch, 0, 0)
        loss.backward()
    assert all(parameter.grad is not None for parameter in step.trainable.values())
    return peak.peak


def run(case):
    """Report the case's traced peak together with the figures of `lit-ft plan`."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(printed := io.StringIO()):
        transformers.AutoConfig.for_model(**CONFIGS[case.model], max_position_embeddings=131072).save_pretrained(folder)
        model = json.dumps({"pretrained": folder, "tokenizer": "protein", **case.options})
        options = [
            f"--model={model}",
            f"--data.max_length={case.tokens}",
            f"--device_memory={case.device_gb}GB",
            f"--trainer.devices={case.ranks}",
            f"--trainer.strategy={'fsdp' if case.ranks > 1 else 'auto'}",
        ]
        cli.main(["plan", *options, "--json"])
        traced = trace(folder, case)
    report(traced=traced, **json.loads(printed.getvalue()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", type=int, help="Run only this one, and print its raw figures.")
    arguments = parser.parse_args()
    if arguments.case is not None:
        run(CASES[arguments.case])
        return

    os.environ["HF_HUB_OFFLINE"] = "1"
    lines = []
    for number, case in enumerate(CASES):
        [figures] = run_in_child_process(__file__, "--case", number)
        devices = f"{case.ranks} × {case.device_gb}"
        sizes = [f"{size / 1e9:.1f}" for size in (figures["traced"], figures["device_bytes"]["total"])]
        lines.append([case.model, case.recipe, f"{case.tokens:,}", devices, figures["checkpointed_blocks"], *sizes])
    print_table(["model", "recipe", "tokens", "devices, GB", "checkpointed blocks", "traced GB", "planned GB"], lines)


if __name__ == "__main__":
    main()
