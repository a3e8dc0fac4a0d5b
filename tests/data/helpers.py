import importlib.util
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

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
    """Every encoded sequence of a stage's data sets, in order."""
    groups = [dataset.group(index) for dataset in data.sets[stage] for index in range(len(dataset))]
    return [sequence for group in groups for sequence in group]


def marked(train, tokenizer=None, **options):
    """Each sequence as text, with what is trained in brackets."""
    data = load(train, tokenizer, **options)
    texts = []
    for sequence in sequences(data):
        stretches = []
        for token, label in zip(sequence.input_ids, sequence.labels, strict=True):
            assert label in (token, -100)
            is_trained = label != -100
            if not stretches or stretches[-1][0] != is_trained:
                stretches.append((is_trained, []))
            stretches[-1][1].append(token)

        text = ""
        for is_trained, ids in stretches:
            decoded = data.spec.tokenizer.decode(ids)
            text += f"⟦{decoded}⟧" if is_trained else decoded
        texts.append(text)
    return texts


def templates():
    """The chat templates that `trl` ships, by name."""
    trl = importlib.util.find_spec("trl")
    return {path.stem: path for path in sorted(Path(trl.origin).parent.glob("chat_templates/*.jinja"))} if trl else {}


def with_template(name):
    """The tiny tokenizer with a family's template and control tokens."""
    template = (templates() or pytest.skip("needs trl"))[name].read_text(encoding="utf-8")
    tokenizer = tiny.tokenizer(chat_template=template)
    control = r"<[|｜][^<>\s]+[|｜]>|<(?:start|end)_of_\w+>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]"
    tokenizer.add_tokens(sorted(set(re.findall(control, template))), special_tokens=True)
    return tokenizer


def trained_parts(texts):
    """The stretches that `marked` put in brackets."""
    return [stretch for text in texts for stretch in re.findall("⟦(.*?)⟧", text, re.S)]
