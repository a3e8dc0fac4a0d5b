"""A row of each format that a release read gives the tokens that the release gave it, unless those were wrong."""

import functools
from pathlib import Path

import pytest

from tests import tiny
from tests.compatibility.make_tokens import CASES, encode, make_model
from tests.data.io.conftest import offline_datasets  # noqa: F401

FILES = Path(__file__).with_name("files")
STORED = {release: tiny.read_jsonl(FILES / release / "tokens.jsonl") for release in ("v1", "v2")}
ASKED = "[user]the cat</s>[assistant]"
ASKED_PLAINLY = "### User:\nthe cat\n\n### Assistant:\n"

# What the first sequence of a case is now, by the releases that read it wrongly. Trained tokens are in brackets.
CORRECTED = {
    ("v1", "messages with a loss flag", "chat"): f"{ASKED}ran</s>{ASKED}⟦sat</s>⟧",
    ("v1", "messages with a loss flag", "base"): f"<s>{ASKED_PLAINLY}ran</s>\n\n{ASKED_PLAINLY}⟦sat</s>⟧",
    ("v1", "choices to score", "chat"): "<s>the sun is⟦ red⟧",
    ("v1", "choices to score", "base"): "<s>the sun is⟦ red⟧",
    ("v1 v2", "choices with a letter", "chat"): "[user]the sun is\nA. red\nB. blue\n</s>[assistant]⟦B</s>⟧",
    ("v1", "choices with an index", "chat"): "[user]the sun is\n0. red\n1. blue\n</s>[assistant]⟦1</s>⟧",
    ("v1 v2", "hub date", "base"): "<s>the⟦2024-05-01</s>⟧",
    ("v1 v2", "hub number", "base"): "<s>the⟦007</s>⟧",
    ("v1 v2", "prefill", "chat"): f"{ASKED}sat⟦ on</s>⟧",
    ("v1 v2", "end token", "base"): "<s>⟦the cat</s>⟧",
    ("v1 v2", "repeated prompt", "base"): "<s>one:⟦ two</s>⟧",
    ("v2", "messages in a cell", "chat"): f"{ASKED}⟦sat</s>⟧",
    ("v2", "pair of transcripts", "chat"): f"{ASKED}⟦the cat sat</s>⟧",
    ("v2", "pair with a system prompt", "chat"): f"[system]be</s>{ASKED}⟦sat</s>⟧",
}
EXPECTED_TEXTS = {
    (release, name, kind): text for (releases, name, kind), text in CORRECTED.items() for release in releases.split()
}


@functools.cache
def text_model(kind, objective_name):
    return make_model(kind, objective_name)


def marked(tokenizer, input_ids, labels):
    pieces = [
        tokenizer.decode(token) if label == -100 else f"⟦{tokenizer.decode(token)}⟧"
        for token, label in zip(input_ids, labels, strict=True)
    ]
    return "".join(pieces).replace("⟧⟦", "")


@pytest.mark.parametrize(("name", "kind"), [(name, kind) for name, case in CASES.items() for kind in case.models])
@pytest.mark.slow
@pytest.mark.usefixtures("offline_datasets")
def test_a_row_gets_the_tokens_that_each_release_gave_it(name, kind):
    case = CASES[name]
    model = make_model(kind, None) if kind == "vision" else text_model(kind, case.objective)
    sequences = encode(case, model)
    sequences_by_release = {
        release: row["sequences"]
        for release, rows in STORED.items()
        for row in rows
        if (row["case"], row["model"]) == (name, kind)
    }
    assert sequences_by_release

    for release, stored in sequences_by_release.items():
        corrected_text = EXPECTED_TEXTS.get((release, name, kind))
        if corrected_text is None:
            assert sequences == stored, release
        else:
            _, input_ids, labels = sequences[0]
            assert sequences != stored and marked(model.tokenizer, input_ids, labels) == corrected_text, release
