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
from unittest.mock import patch

import torch
import transformers
from common import in_own_process, print_table, report
from gpu_step import LLAMA, MODELS
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lit_ft import CausalLM, cli
from lit_ft.common.batch import MAIN, Batch
from lit_ft.compute import activation_checkpointing, engine, head, network
from lit_ft.compute.budget import usable_memory
from lit_ft.compute.cuda.attention import FLASH, KernelMask
from lit_ft.compute.memory import MemoryConfig
from lit_ft.models import experts
from lit_ft.models.source import ModelSource
from lit_ft.modules.step import TrainingStep
from lit_ft.parallel import FSDP2Strategy, FSDPBackend, backend_for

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
LORA, QLORA = {"lora": {"r": 16}}, {"lora": {"r": 16}, "quantize": "nf4"}
CASES = [  # the model, the recipe and its options, an example's tokens, a device's GB, and the devices
    ("Llama-3.1-8B", "QLoRA", QLORA, 4096, 16, 1),
    ("Llama-3.1-8B", "LoRA", LORA, 4096, 24, 1),
    ("Qwen3-30B-A3B", "QLoRA", QLORA, 4096, 24, 1),
    ("Gemma-3-12B", "QLoRA", QLORA, 4096, 24, 1),
    ("Llama-3.1-8B", "LoRA, offloaded", {**LORA, "activation_offload": True}, 131072, 80, 1),
    ("Llama-3.1-70B", "full, fsdp", {}, 4096, 80, 32),
    ("Llama-3.1-70B", "QLoRA, fsdp", QLORA, 4096, 48, 2),
]
FAKE = FakeTensorMode(allow_non_fake_inputs=True)


class Peak(TorchDispatchMode):
    """The most bytes that fake tensors have held at once. The batch stays real, as it stays on the host."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak = weakref.WeakKeyDictionary(), 0

    def note(self, values):
        for value in tree_leaves(values):
            if isinstance(value := getattr(value, "_local_tensor", value), FakeTensor):
                self.storages[value.untyped_storage()] = None
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_large = (
            not any(isinstance(one, torch.Tensor) for one in tree_leaves(args))
            and args
            and isinstance(args[0], list | tuple)
        )
        with FAKE if is_large and torch.Size(args[0]).numel() > 2**19 else contextlib.nullcontext():
            result = function(*args, **kwargs or {})
        if not (function.is_view or function._schema.is_mutable):
            self.note(result)
        return result


class FlashMask(KernelMask):
    def attend(self, *arguments):
        return self.kernel(FLASH)(*arguments)


def fake_model(source, dtype, placement):
    """As loading does it: each tensor is placed as soon as it is there."""
    from bitsandbytes import functional

    functional.name2qmap["dynamic"] = functional.create_dynamic_map()  # it reads real values
    model = source._empty(dtype)
    for name, _ in list(model.named_parameters()) if placement else ():
        path, _, key = name.rpartition(".")
        with FAKE:
            empty = torch.empty(model.get_parameter(name).shape, dtype=dtype)
            setattr(model.get_submodule(path), key, torch.nn.Parameter(empty))
            if placement.quantize and empty.ndim > 1 and ".layers." in name:
                quantize(model, path, key, placement)
    model.tie_weights()
    return model


def quantize(model, path, key, placement):
    from bitsandbytes.functional import quantize_4bit
    from bitsandbytes.nn import Linear4bit

    plain = model.get_submodule(path)
    if experts.is_stack(plain, key):
        shape = getattr(plain, key).shape
        setattr(plain, key, torch.nn.Parameter(torch.empty(1, shape[0] * shape[1], shape[2], dtype=torch.bfloat16)))
        experts.quantize(plain, key, "nf4")
        getattr(plain, key).ds_shape, plain.packed_shapes[key] = shape, ("nf4", shape)
    elif isinstance(plain, torch.nn.Linear):  # bitsandbytes' own kind of parameter can't be fake
        with unset_fake_temporarily():
            layer = Linear4bit(plain.in_features, plain.out_features, False, placement.compute_dtype, device="meta")
        packed, state = quantize_4bit(plain.weight.data, compress_statistics=True, quant_type="nf4")
        layer.weight = torch.nn.Parameter(packed, requires_grad=False)
        layer.weight.quant_state, layer.weight.compress_statistics, layer.weight.quant_type = state, True, "nf4"
        model.set_submodule(path, layer)
        model.is_loaded_in_4bit = True


def sharding_backend(ranks):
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


def trace(folder, options, tokens, memory, ranks):
    module, backend = (
        CausalLM(folder, tokenizer="protein", **options),
        sharding_backend(ranks) if ranks > 1 else backend_for(None),
    )
    backend.own_part = None
    with (
        patch.object(ModelSource, "model", fake_model),
        patch.object(torch.nn.Module, "_apply", lambda self, *_, **__: self),
    ):
        ours = engine.Engine(module.builder, torch.bfloat16, backend, is_lazy=True)
    peak = Peak()
    with peak:
        for owner in ours.network.modules():
            for key, parameter in list(owner.named_parameters(recurse=False)):
                if not isinstance(parameter, FakeTensor):
                    setattr(owner, key, torch.nn.Parameter(FAKE.from_tensor(parameter.data), parameter.requires_grad))
        with patch.object(module.builder, "cast"):
            ours.place(torch.bfloat16, backend)
    setting = MemoryConfig(
        "cuda", torch.bfloat16, module.optim, backend.sharding, longest=tokens, batch_tokens=8 * tokens
    )
    with patch.object(engine, "free_memory", lambda *_: usable_memory("cuda", memory * 1e9)):
        ours.budget(module.memory, setting)
    ours.network.route = network.Route.PACKED
    ours.network.fusions.find(ours.network.model, None, True)
    trainer = SimpleNamespace(precision="bf16-mixed", estimated_stepping_batches=2, accumulate_grad_batches=1)
    trainer.lightning_module, trainer.callbacks = module, []
    step = TrainingStep(ours, module.objective, module.optim, trainer)
    ids = torch.randint(1000, (min(8, ours.pass_tokens // tokens + 1), tokens))
    batch = Batch.of({"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids})
    batch.step_totals = {MAIN: batch.totals}
    states = [
        getattr(one, "quant_state", None) or getattr(getattr(one, "weight", None), "quant_state", None)
        for one in ours.network.modules()
    ]
    peak.storages.clear()
    peak.peak = 0
    peak.note([*ours.network.parameters(), *ours.network.buffers(), *(state.absmax for state in states if state)])
    with (
        peak,
        patch.dict(head._CHUNK_LOGITS, cpu=head.chunk_logits("cuda")),
        patch.object(head, "_CPU_CACHE_LOGITS", 2**40),
        patch.object(experts, "with_fillers", lambda *routing: routing),
        patch.object(network.Network.run_packed, "__defaults__", (FlashMask, None)),
        patch.object(activation_checkpointing, "to_host", lambda tensor: (tensor.shape, tensor.dtype)),
        patch.object(activation_checkpointing, "from_host", lambda saved: torch.empty(saved[0], dtype=saved[1])),
    ):
        for parameter in step.trainable.values():  # as after a first step
            step.optimizer.state[parameter] = {name: torch.zeros_like(parameter) for name in ("first", "second")}
        with torch.autocast("cpu", torch.bfloat16):
            loss = step.loss(batch, 0, 0)
        loss.backward()
    assert all(parameter.grad is not None for parameter in step.trainable.values())
    return peak.peak


def run(name, _, options, tokens, memory, ranks):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(printed := io.StringIO()):
        transformers.AutoConfig.for_model(**CONFIGS[name], max_position_embeddings=131072).save_pretrained(folder)
        model = json.dumps({"pretrained": folder, "tokenizer": "protein", **options})
        where = [f"--trainer.devices={ranks}", f"--trainer.strategy={'fsdp' if ranks > 1 else 'auto'}"]
        cli.main(
            ["plan", f"--model={model}", f"--data.max_length={tokens}", f"--device_memory={memory}GB", "--json", *where]
        )
        traced = trace(folder, options, tokens, memory, ranks)
    report(traced=traced, **json.loads(printed.getvalue()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", type=int, help="Run only this one, and print its raw figures.")
    if (only := parser.parse_args().case) is not None:
        return run(*CASES[only])
    os.environ["HF_HUB_OFFLINE"], lines = "1", []
    for number, (name, recipe, _, tokens, memory, ranks) in enumerate(CASES):
        [found] = in_own_process(__file__, "--case", number)
        sizes = (f"{size / 1e9:.1f}" for size in (found["traced"], found["device_bytes"]["total"]))
        lines.append([name, recipe, f"{tokens:,}", f"{ranks} × {memory}", found["checkpointed_blocks"], *sizes])
    return print_table(
        ["model", "recipe", "tokens", "devices, GB", "blocks repeated", "traced GB", "planned GB"], lines
    )


if __name__ == "__main__":
    main()
