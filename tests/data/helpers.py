from types import SimpleNamespace

from lit_ft import FineTuneData
from lit_ft.processing.inputs import InputSpec
from tests import tiny


def load(train, tokenizer=None, stage="train", rows="examples", **options):
    """A data module with its sets read, as for a model that is only a tokenizer."""
    data = FineTuneData(**{stage: train, **options})
    spec = InputSpec(tokenizer or tiny.tokenizer(), rows=rows)
    data.load(SimpleNamespace(input_spec=lambda _: spec), ("train", "val", "predict"))
    return data


def sequences(data, stage="train"):
    return [sequence for one in data.sets[stage] for index in range(len(one)) for sequence in one.group(index)]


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
        texts.append("".join(("⟦{}⟧" if on else "{}").format(data.spec.tokenizer.decode(ids)) for on, ids in stretches))
    return texts
