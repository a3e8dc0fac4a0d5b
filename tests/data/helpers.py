from types import SimpleNamespace

from lit_ft import FineTuneData
from tests import tiny


def load(train, tokenizer=None, stage="train", **options):
    """A data module with its sets read, as for a model that is only a tokenizer."""
    data = FineTuneData(**{stage: train, **options})
    data.load(
        SimpleNamespace(tokenizer=tokenizer or tiny.tokenizer(), context_length=None, image_processing=None),
        ("train", "val", "predict"),
    )
    return data


def sequences(data, stage="train"):
    return [one.sequence(index) for one in data.sets[stage] for index in range(len(one))]


def marked(train, tokenizer=None, **options):
    """Each sequence as text, with what is trained in brackets."""
    data, texts = load(train, tokenizer, **options), []
    for sequence in sequences(data):
        stretches = []
        for token, label in zip(sequence.input_ids, sequence.labels, strict=True):
            assert label in (token, -100)
            if not stretches or stretches[-1][0] != (label != -100):
                stretches.append((label != -100, []))
            stretches[-1][1].append(token)
        texts.append("".join(("⟦{}⟧" if on else "{}").format(data.tokenizer.decode(ids)) for on, ids in stretches))
    return texts
