"""The speed benchmarks take their rows and their random models from this module."""

import json
from functools import partial

from common import MODEL, rows

NAMES = ["maths", "instructions", "labels", "tools"]
# No change to lit-ft was chosen by its time on these, or on the random models `convolutions` and `gemma`.
UNTUNED = ["answers", "intents"]


def _maths(count):
    """Return GSM8K's questions with their worked answers."""
    return [(row["question"] + "\n", row["answer"]) for row in rows("gsm8k/train.jsonl", count)]


def _instructions(count):
    """Return instructions, each with the input and the output of its first instance."""
    examples = []
    for task in rows("instructions/user_oriented_instructions.jsonl", count):
        instance = task["instances"][0]
        examples.append((f"{task['instruction']}\n{instance['input']}\n", instance["output"]))
    return examples


def _classification(task, count):
    """Return the prompts of a classification task, with their labels."""
    return [(row["prompt"], " " + row["completion"]) for row in rows(f"continual/{task}/train.jsonl", count)]


def _answers(count):
    """Return distinct questions, each with an answer that was preferred."""
    preferred = {row["prompt"] + "\n": row["chosen"] for row in rows("preferences/qa_feedback/pairs.jsonl", 328)}
    return list(preferred.items())[:count]


def _tools(count):
    """Return requests that follow a long list of tools, each with the call that answers it."""
    examples = []
    for row in rows("chat/drone_training.jsonl", count):
        system, user, reply = row["messages"]
        prompt = f"{system['content']}\n{json.dumps(row['tools'])}\n{user['content']}\n"
        examples.append((prompt, json.dumps(reply["tool_calls"][0]["function"])))
    return examples


# Each workload's reader of (prompt, completion) tuples, and its number of rows.
_WORKLOADS = {
    "maths": (_maths, 48),
    "instructions": (_instructions, 48),
    "labels": (partial(_classification, "banking77"), 192),
    "tools": (_tools, 16),
    "answers": (_answers, 16),
    "intents": (partial(_classification, "snips"), 192),
}


def pairs(workload, share=1):
    """Return the named workload's rows of a prompt and a completion. `share` scales their number."""
    read, count = _WORKLOADS[workload]
    return [{"prompt": prompt, "completion": completion} for prompt, completion in read(int(count * share))]


_SMALL = {
    "hidden_size": 512,
    "num_hidden_layers": 12,
    "head_dim": 64,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "intermediate_size": 1536,
    "tie_word_embeddings": True,
    "vocab_size": 49152,
}
_DELTA = {
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
}
_MAMBA = {
    "mamba_n_heads": 16,
    "mamba_d_state": 128,
    "num_local_experts": 0,
    "shared_intermediate_size": 1536,
    "mamba_chunk_size": 64,  # Granite's 256 would pad the peer's short sequences
}
# Each random model's `model_type` and config.
RANDOM_MODELS = {
    "large-vocabulary": ("qwen3", {**_SMALL, "vocab_size": 151936}),
    "hybrid": ("qwen3_5_text", {**_SMALL, **_DELTA, "num_hidden_layers": 24}),
    "experts": ("qwen3_moe", {**_SMALL, "num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 384}),
    "mamba": ("granitemoehybrid", {**_SMALL, **_MAMBA, "layer_types": ["mamba", "mamba", "mamba", "attention"] * 3}),
    "convolutions": ("lfm2", {**_SMALL, "layer_types": ["conv", "conv", "full_attention"] * 4}),
    "gemma": ("gemma3_text", {**_SMALL, "sliding_window": 512}),
}


def random_model(name, folder):
    """Save the named model with random weights in `folder`, and return the folder.

    Each is of about SmolLM2-135M's size or less. Time doesn't depend on the weights' values.
    """
    import transformers

    family, sizes = RANDOM_MODELS[name]
    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder
