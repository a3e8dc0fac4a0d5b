"""Build tiny models, a tiny tokenizer and generated rows, and compare the weights that training gives."""

import functools
import json
import random
from pathlib import Path

import peft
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
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)
NOT_PACKABLE = {"bloom": "ALiBi", "mamba": "recurrent"}


@functools.cache
def _trained_tokenizer():
    """Train a byte-level BPE tokenizer on `WORDS`, and return it as JSON."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([" ".join(WORDS), *WORDS, "\n\n"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer.to_str()


def tokenizer(**options):
    """Return a new tiny tokenizer, which adds a start token and has no pad token, as Llama's does."""
    options = {"bos_token": "<s>", "eos_token": "</s>", **options}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(_trained_tokenizer()), **options)


def model(family="llama", **changes):
    """Build a tiny model of a family, with the same random weights every time. `changes` go to its config."""
    ids = {"vocab_size": len(tokenizer()), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, **{**(FAMILIES | _RELATIVES)[family], **ids, **changes})
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config)


def save(family, folder, **changes):
    """Save a tiny model and the tiny tokenizer in `folder`, and return the folder as a string."""
    model(family, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def save_chat_model(folder):
    """Save a tiny Llama whose tokenizer has a chat template, and return the folder as a string."""
    model().save_pretrained(folder)
    tokenizer(chat_template=CHAT_TEMPLATE).save_pretrained(folder)
    return str(folder)


def save_adapter(base, folder, **options):
    """Save a LoRA adapter that is not zero for the model in `base`, and return its folder as a string."""
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **options)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
    return str(folder)


def rows(count, seed=0, longest=12):
    """Generate rows of very uneven lengths, whose completions have at most `longest` words.

    Most prompts begin with one of two prefixes, and the last prompt repeats the first.
    """
    rng = random.Random(seed)

    def words(most):
        return "".join(f" {word}" for word in rng.choices(WORDS, k=rng.randint(1, most)))

    prefixes = ["the red cat sat on a very blue mat and", "the red dog ran", ""]
    generated = [
        {"id": f"r{i}", "prompt": rng.choice(prefixes) + words(6), "completion": words(longest)} for i in range(count)
    ]
    generated[-1]["prompt"] = generated[0]["prompt"]
    return generated


def write_jsonl(path, rows):
    """Write the rows to a JSONL file, and return its path as a string."""
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def write_task(folder, seed, count=12):
    """Write a task's folder with `count` training, two validation and four test rows, and return its path."""
    Path(folder).mkdir()
    generated = rows(count + 6, seed, longest=2)
    for stage, stage_rows in (("train", generated[6:]), ("val", generated[:2]), ("test", generated[2:6])):
        write_jsonl(Path(folder, f"{stage}.jsonl"), stage_rows)
    return str(folder)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def trainer(folder=None, **options):
    """Return a quiet trainer for one epoch on the CPU. Without a folder it writes nothing, which is quicker."""
    defaults = {"accelerator": "cpu", "max_epochs": 1}
    if folder:
        defaults |= {"default_root_dir": str(folder), "logger": False, "enable_progress_bar": False}
    else:
        defaults["barebones"] = True
    return Trainer(**(defaults | options))


def weights(module):
    """Return copies of the module's trained weights by name, whole and on every rank."""
    backend = module.engine.backend
    gathered = backend.broadcast(backend.gather(module.engine.weights()))
    return {name: tensor.clone() for name, tensor in gathered.items()}


def exported(folder):
    """Return the tensors, by name, of the model that a run exported into `folder/model`."""
    tensors = {}
    for path in Path(folder, "model").glob("*.safetensors"):
        tensors.update(load_file(path))
    return tensors


def largest_difference(first, second):
    """Return the largest absolute difference between two dicts of tensors that have the same names."""
    assert first.keys() == second.keys()
    gaps = torch.stack([(first[name].float() - second[name].float()).abs().max() for name in first])
    assert not gaps.isnan().any()  # NaN would pass a test for a gap and one against it alike
    return float(gaps.max())


def update_error(start, actual, expected):
    """Return how far an update is from the expected update, as a share of the expected update's size.

    Each argument is a dict of weights by name. No update at all gives 1.
    """
    assert start.keys() == actual.keys() == expected.keys()

    def distance_from_expected(tensors):
        return torch.cat([(expected[name].double() - tensors[name].double()).flatten() for name in start]).norm()

    error = distance_from_expected(actual)
    size = distance_from_expected(start)
    assert size > 0 and not error.isnan()
    return float(error / size)
