"""Tiny models, a tiny tokenizer and generated rows."""

import functools
import json
import random
from pathlib import Path

import torch
import transformers
from lightning import Trainer
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

WORDS = "the cat dog sat ran on under a mat hill red blue one two three sun moon is was and not very".split()  # noqa: SIM905
_COMMON = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.1}
_LLAMA = {**_COMMON, "intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 512}
_NO_DROPOUT = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.1}

# Each has something that a careless fast path gets wrong.
FAMILIES = {
    "llama": _LLAMA,
    "gpt2": {**_COMMON, **_NO_DROPOUT, "n_positions": 512},  # absolute positions, transposed weights
    "opt": {**_COMMON, "ffn_dim": 48, "word_embed_proj_dim": 16, "dropout": 0.0},  # offset positions, a narrow head
    "mistral": {**_LLAMA, "sliding_window": 5},
    "gemma2": {
        **_LLAMA,
        "head_dim": 8,
        "sliding_window": 6,
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 2.0,
    },
    "cohere": {**_LLAMA, "logit_scale": 0.3},
    "granite": {**_LLAMA, "logits_scaling": 3.0, "attention_multiplier": 0.7, "embedding_multiplier": 2.0},
    "phi": _LLAMA,  # a head with a bias
    "qwen3": {**_LLAMA, "head_dim": 8, "tie_word_embeddings": True},
    "mixtral": {**_LLAMA, **_EXPERTS},
    "gpt_oss": {**_LLAMA, **_EXPERTS, "head_dim": 8, "sliding_window": 5, "max_position_embeddings": 131072},  # sinks
    "bloom": _COMMON,  # ALiBi
    "lfm2": {**_LLAMA, "layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}
_RELATIVES = {"qwen2": _LLAMA}  # its biases matter to fused blocks only
NOT_PACKABLE = {"bloom": "ALiBi", "mamba": "recurrent"}


@functools.cache
def _trained_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([" ".join(WORDS), *WORDS, "\n\n"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer.to_str()


def tokenizer(**options):
    """Adds a start token and has no pad token, as Llama's does."""
    options = {"bos_token": "<s>", "eos_token": "</s>", **options}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(_trained_tokenizer()), **options)


def model(family="llama", **changes):
    ids = {"vocab_size": len(tokenizer()), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, **{**(FAMILIES | _RELATIVES)[family], **ids, **changes})
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config)


def save(family, folder, **changes):
    model(family, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def rows(count, seed=0, longest=12):
    """Of very uneven lengths. Most begin with one of two prefixes, and one prompt comes twice."""
    rng = random.Random(seed)

    def words(most):
        return "".join(f" {word}" for word in rng.choices(WORDS, k=rng.randint(1, most)))

    prefixes = ["the red cat sat on a very blue mat and", "the red dog ran", ""]
    made = [
        {"id": f"r{i}", "prompt": rng.choice(prefixes) + words(6), "completion": words(longest)} for i in range(count)
    ]
    made[-1]["prompt"] = made[0]["prompt"]
    return made


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def write_task(folder, seed, count=12):
    Path(folder).mkdir()
    made = rows(count + 6, seed, longest=2)
    for stage, part in (("train", made[6:]), ("val", made[:2]), ("test", made[2:6])):
        write_jsonl(Path(folder, f"{stage}.jsonl"), part)
    return str(folder)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def trainer(folder=None, **options):
    """Without a folder it writes nothing, which is quicker."""
    quiet = {"default_root_dir": str(folder), "logger": False, "enable_progress_bar": False}
    return Trainer(**{"accelerator": "cpu", "max_epochs": 1, **(quiet if folder else {"barebones": True}), **options})


def weights(module):
    backend = module.engine.backend
    return {name: tensor.clone() for name, tensor in backend.broadcast(backend.gather(module.engine.weights())).items()}


def exported(folder):
    return {
        name: tensor for path in Path(folder, "model").glob("*.safetensors") for name, tensor in load_file(path).items()
    }


def largest_difference(first, second):
    assert first.keys() == second.keys()
    gaps = torch.stack([(first[name].float() - second[name].float()).abs().max() for name in first])
    assert not gaps.isnan().any()  # NaN would pass a test for a gap and one against it alike
    return float(gaps.max())


def update_error(start, found, expected):
    """How far an update is from the expected one, as a share of that one's size. No update at all gives 1."""
    assert start.keys() == found.keys() == expected.keys()
    error, size = (
        torch.cat([(expected[name].double() - other[name].double()).flatten() for name in start]).norm()
        for other in (found, start)
    )
    assert size > 0 and not error.isnan()
    return float(error / size)
