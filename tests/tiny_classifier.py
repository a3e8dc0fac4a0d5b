"""Build tiny classifiers and generated rows for them, and score those rows in plain transformers."""

import random

import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests import tiny

CLASSES = ["blue", "cat", "sun"]
LR = 0.05
SGD = {"name": "sgd", "lr": LR, "schedule": "constant", "warmup": 0, "weight_decay": 0}
ENCODERS = {
    "distilbert": {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4, "dropout": 0, "attention_dropout": 0}
    | {"seq_classif_dropout": 0},
    "bert": {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    | {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
}
LABELS = {
    "single_label_classification": lambda index: CLASSES[index % 3],
    "multi_label_classification": lambda index: [name for bit, name in enumerate(CLASSES) if index >> bit & 1],
    "regression": lambda index: index % 5 / 2 - 0.75,
}


def word_tokenizer():
    """Return a tokenizer like BERT's, which has no end token and puts `[CLS]` and `[SEP]` around a text."""
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *tiny.WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep")}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles)


def save_encoder(family, folder):
    """Save a tiny masked language model, which has neither a score head nor a pooler, and return its folder."""
    config = transformers.AutoConfig.for_model(family, vocab_size=32, initializer_range=0.2, **ENCODERS[family])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return str(folder)


def save_with_head(base, folder, problem="single_label_classification"):
    """Save the model in `base` as a stock classifier with a random head, and return its folder."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    head = {"num_labels": 1} if problem in ("regression", "reward") else {"id2label": dict(enumerate(CLASSES))}
    if problem != "reward":
        head["problem_type"] = problem
    with torch.random.fork_rng():
        torch.manual_seed(0)
        load(base, pad_token_id=tokenizer.pad_token_id, **head).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def load(folder, **options):
    """Load a stock classifier in plain transformers."""
    options = {"dtype": torch.float32, "attn_implementation": "eager", **options}
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder, **options)


def rows(count, problem="single_label_classification", seed=0):
    """Generate rows whose texts are of uneven length and share prefixes. Each has its class as its last word."""
    rng = random.Random(seed)
    return [
        {
            "id": row["id"],
            "text": f"{row['prompt']} {rng.choice(tiny.WORDS)} {CLASSES[index % 3]}".strip(),
            "label": LABELS[problem](index),
        }
        for index, row in enumerate(tiny.rows(count, seed))
    ]


def scores(model, tokenizer, texts):
    """Return the scores of some texts, (texts, outputs), from one forward pass for each."""
    return torch.cat([model(input_ids=torch.tensor([tokenizer.encode(text)])).logits for text in texts])


def label_loss(model, tokenizer, batch):
    """Return the mean of the losses that the model itself computes for each labelled row."""
    losses = []
    for row in batch:
        label = row["label"]
        if isinstance(label, str):
            label = CLASSES.index(label)
        elif isinstance(label, list):
            label = [float(name in label) for name in CLASSES]
        losses.append(model(input_ids=torch.tensor([tokenizer.encode(row["text"])]), labels=torch.tensor([label])).loss)
    return torch.stack(losses).mean()


def pair_loss(model, tokenizer, batch, margin=0.0, centering=0.0):
    """Return the mean Bradley–Terry loss of some pairs."""
    chosen, rejected = (
        scores(model, tokenizer, [row["prompt"] + row[side] for row in batch])[:, 0] for side in ("chosen", "rejected")
    )
    margins = torch.tensor([row.get("margin", margin) for row in batch])
    return (F.softplus(rejected - chosen + margins) + centering * (chosen + rejected) ** 2).mean()
