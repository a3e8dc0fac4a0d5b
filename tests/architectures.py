"""Build tiny models of current architectures, by shrinking each one's default config."""

import torch
import transformers

from tests import tiny

# A config takes those of these sizes that its default has. One that is null there stays null, as users will have it.
_SMALL = {
    **dict.fromkeys(("hidden_size", "n_embd"), 32),
    **dict.fromkeys(("num_hidden_layers", "n_layer"), 4),
    **dict.fromkeys(("num_attention_heads", "n_head"), 4),
    **dict.fromkeys(("num_key_value_heads", "num_experts_per_tok", "top_k_experts", "linear_num_key_heads"), 2),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "linear_num_value_heads"), 4),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "num_dense_layers"), 1),
    **dict.fromkeys(("intermediate_size", "intermediate_size_mlp", "shared_intermediate_size"), 48),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "q_lora_rank", "kv_lora_rank"), 16),
    **dict.fromkeys(("head_dim", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "global_head_dim"), 8),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "hidden_size_per_layer_input"), 8),
    **dict.fromkeys(("sliding_window", "attention_chunk_size"), 5),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), len(tiny.tokenizer())),
}
# Besides sizes, only what makes a run repeatable, its gradients large, and its tokens those of the tiny tokenizer.
_FOR_TESTS = {
    **dict.fromkeys(("attention_dropout", "residual_dropout", "embedding_dropout", "hidden_dropout"), 0.0),
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_LATENT = {"num_key_value_heads": 4}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}

# The families that can be packed, and then the hybrids, each with what its config needs besides `_SMALL`.
PACKED = {
    **{name: {} for name in ("llama", "mistral", "qwen2", "qwen3", "phi3", "granite", "olmo2", "glm4", "gemma2")},
    **{name: {} for name in ("smollm3", "starcoder2", "seed_oss", "apertus", "ernie4_5", "ministral3", "gpt_neox")},
    **dict.fromkeys(("gemma3_text", "cohere2", "olmo3", "exaone4", "gpt_oss"), _WINDOWS),
    **{name: {} for name in ("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "glm4_moe", "granitemoe", "minimax_m2")},
    "deepseek_v3": _LATENT,
    "gemma4_text": {**_WINDOWS, "num_kv_shared_layers": 2, "initializer_range": 0.02},
    "gemma3n_text": {**_WINDOWS, "num_kv_shared_layers": 2, "laurel_rank": 4, "activation_sparsity_pattern": [0.5] * 4},
}
HYBRIDS = {
    **{name: {} for name in ("qwen3_5_text", "qwen3_next")},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_multiple_of": 16},
    "granitemoehybrid": {**_MAMBA, "layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4, "mamba_dt_rank": 4, "num_experts": 1},
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 64},
    "nemotron_h": {
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 4,
        "n_groups": 1,
        "chunk_size": 8,
        "layers_block_type": ["mamba", "moe", "attention", "mlp"],
        "moe_shared_expert_intermediate_size": 16,
    },
}
# Llama 4 scales its queries by their position in the sequence, so it can't be packed.
_PADDED = {"llama4_text": {"no_rope_layers": [1, 0] * 2, "floor_scale": 4, "interleave_moe_layer_step": 2}}
ALL = PACKED | HYBRIDS | _PADDED


def config(family, **changes):
    """Return a tiny config of a family in `ALL`, with `changes` on top."""
    default = transformers.AutoConfig.for_model(family).to_dict()
    small = {name: value for name, value in _SMALL.items() if default.get(name)}
    for_tests = {name: value for name, value in _FOR_TESTS.items() if name in default}
    return transformers.AutoConfig.for_model(family, **{**small, **for_tests, **ALL[family], **changes})


def model(family, **changes):
    """Build a tiny model of a family, with the same random weights every time."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config(family, **changes))


def save(family, folder, **changes):
    """Save a tiny model and the tiny tokenizer in `folder`, and return the folder as a string."""
    model(family, **changes).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)
