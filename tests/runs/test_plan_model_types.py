"""`plan` on the unchanged default config of every causal model type that transformers has."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lit_ft import CausalLM, FineTuneData
from lit_ft.common.errors import UsageError
from lit_ft.compute.memory import MemoryConfig, MemoryEstimator
from lit_ft.models.factory import load_skeleton
from lit_ft.models.spec import Purpose
from lit_ft.parallel import PlannedStrategy, Sharding
from lit_ft.runs.dry_run import trainer_overrides
from lit_ft.runs.plan import FitPlan, Hardware
from tests import architectures, tiny


def figures(folder, **options):
    hardware = Hardware("cuda", 1e15, 1, torch.bfloat16, Sharding())
    trainer = tiny.trainer(**trainer_overrides(PlannedStrategy(Sharding(), 1, "bf16-mixed")))
    model = CausalLM(folder, tokenizer=tiny.tokenizer(), **options)
    return FitPlan(model, FineTuneData(), hardware, trainer).figures()


def transformers_can_build(folder):
    with suppress(Exception), torch.device("meta"):
        transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
        return True
    return False


@pytest.mark.slow
def test_plan_takes_every_default_config_that_transformers_can_build_and_refuses_the_others():
    planned = set()
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            config = transformers.AutoConfig.for_model(model_type)
        except Exception:
            continue  # the type has no default config
        config.save_pretrained(model_type)
        try:
            sizes = figures(model_type)["device_bytes"]
        except UsageError as error:
            assert not transformers_can_build(model_type), error
            continue
        assert min(sizes.values()) > 0, model_type
        planned.add(model_type)
    assert planned >= set(architectures.ALL)


def test_a_dense_gemma_4_trains():
    folder = architectures.save("gemma4_text", "base")
    assert json.loads(Path(folder, "config.json").read_text())["top_k_experts"] is None
    module = CausalLM(folder)
    start = tiny.weights(module)
    tiny.trainer().fit(module, FineTuneData(tiny.rows(2)))
    assert tiny.largest_difference(start, tiny.weights(module)) > 0


@pytest.mark.slow
def test_plan_allocates_no_experts_however_large_they_are():
    architectures.config("mixtral", intermediate_size=2**40).save_pretrained("huge")
    assert figures("huge")["device_bytes"]["weights"] > 2**50


def test_plan_counts_tied_embeddings_once():
    folder = tiny.save("qwen3", "tied")
    assert figures(folder)["device_bytes"]["weights"] == 4 * tiny.model("qwen3").num_parameters()


def test_plan_counts_a_saved_adapter_as_it_counts_a_new_one(llama):
    options = {"lora": {"r": 2, "use_dora": True}, "special_tokens": {"extra": ["<new>"]}}
    module = CausalLM(llama, **options)
    module.model.save_pretrained("adapter")
    trained = sum(weight.numel() for weight in module.model.parameters() if weight.requires_grad)
    assert figures(llama, **options)["device_bytes"]["gradients"] == 4 * trained
    assert figures("adapter")["device_bytes"]["gradients"] == 4 * trained


def test_the_flops_of_gemma_4_count_the_experts_that_a_token_is_routed_to():
    def flops(top_k):
        experts = {"enable_moe_block": True, "num_experts": 4, "moe_intermediate_size": 16, "top_k_experts": top_k}
        architectures.config("gemma4_text", **experts).save_pretrained("moe")
        skeleton = load_skeleton(CausalLM("moe", tokenizer=tiny.tokenizer()).spec, Purpose.TRAIN, torch.float32)
        return MemoryEstimator(skeleton, MemoryConfig("cpu", torch.float32)).flops(1, 0)

    one_expert_in_each_layer = 4 * 3 * 32 * 16
    assert flops(3) - flops(2) == 6 * one_expert_in_each_layer
