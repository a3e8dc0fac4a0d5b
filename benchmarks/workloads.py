"""The rows that speed is measured on."""

import json

from common import MODEL, rows

NAMES = ["maths", "instructions", "labels", "tools"]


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
    else:
        found = []
        for row in rows("chat/drone_training.jsonl", int(16 * share)):
            system, user, reply = row["messages"]
            prompt = f"{system['content']}\n{json.dumps(row['tools'])}\n{user['content']}\n"
            found.append((prompt, json.dumps(reply["tool_calls"][0]["function"])))
    return [{"prompt": prompt, "completion": completion} for prompt, completion in found]


def large_vocabulary_model(folder):
    """A small Qwen3 with its real vocabulary of 151,936, and random weights: time doesn't depend on their values."""
    import transformers

    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 12, "head_dim": 64}
    config = transformers.Qwen3Config(**sizes, num_attention_heads=8, num_key_value_heads=4, tie_word_embeddings=True)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder
