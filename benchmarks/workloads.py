"""The rows that speed is measured on."""

import json

from common import MODEL, rows

NAMES = ["maths", "instructions", "labels", "tools"]
# No change to lit-ft was chosen by its time on these, or on the random models `convolutions` and `gemma`.
UNTUNED = ["answers", "intents"]


def pairs(workload, share=1):
    if workload == "maths":
        found = [(row["question"] + "\n", row["answer"]) for row in rows("gsm8k/train.jsonl", int(48 * share))]
    elif workload == "instructions":
        tasks = rows("instructions/user_oriented_instructions.jsonl", int(48 * share))
        found = [(f"{t['instruction']}\n{t['instances'][0]['input']}\n", t["instances"][0]["output"]) for t in tasks]
    elif workload == "labels":
        found = [
            (r["prompt"], " " + r["completion"]) for r in rows("continual/banking77/train.jsonl", int(192 * share))
        ]
    elif workload == "answers":
        best = {row["prompt"] + "\n": row["chosen"] for row in rows("preferences/qa_feedback/pairs.jsonl", 328)}
        found = list(best.items())[: int(16 * share)]
    elif workload == "intents":
        found = [(r["prompt"], " " + r["completion"]) for r in rows("continual/snips/train.jsonl", int(192 * share))]
    else:
        found = []
        for row in rows("chat/drone_training.jsonl", int(16 * share)):
            system, user, reply = row["messages"]
            prompt = f"{system['content']}\n{json.dumps(row['tools'])}\n{user['content']}\n"
            found.append((prompt, json.dumps(reply["tool_calls"][0]["function"])))
    return [{"prompt": prompt, "completion": completion} for prompt, completion in found]


_SMALL = {"hidden_size": 512, "num_hidden_layers": 12, "head_dim": 64, "num_attention_heads": 8}
_SMALL |= {"num_key_value_heads": 4, "intermediate_size": 1536, "tie_word_embeddings": True, "vocab_size": 49152}
_DELTA = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
_DELTA |= {"linear_num_key_heads": 8, "linear_num_value_heads": 8}
_MAMBA = {"mamba_n_heads": 16, "mamba_d_state": 128, "num_local_experts": 0, "shared_intermediate_size": 1536}
_MAMBA |= {"mamba_chunk_size": 64}  # Granite's 256 would pad the peer's short rows
RANDOM_MODELS = {
    "large-vocabulary": ("qwen3", {**_SMALL, "vocab_size": 151936}),
    "hybrid": ("qwen3_5_text", {**_SMALL, **_DELTA, "num_hidden_layers": 24}),
    "experts": ("qwen3_moe", {**_SMALL, "num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 384}),
    "mamba": ("granitemoehybrid", {**_SMALL, **_MAMBA, "layer_types": ["mamba", "mamba", "mamba", "attention"] * 3}),
    "convolutions": ("lfm2", {**_SMALL, "layer_types": ["conv", "conv", "full_attention"] * 4}),
    "gemma": ("gemma3_text", {**_SMALL, "sliding_window": 512}),
}


def random_model(name, folder):
    """Of about SmolLM2-135M's size or less. Time doesn't depend on the weights' values."""
    import transformers

    family, sizes = RANDOM_MODELS[name]
    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder
