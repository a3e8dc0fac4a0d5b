import random

import pytest
import torch

from lit_ft import CausalLM, FineTuneData, UsageError
from tests import reference, tiny


def questions(count):
    rng = random.Random(0)

    def words():
        return "".join(f" {word}" for word in rng.choices(tiny.WORDS, k=rng.randint(1, 3)))

    made = [
        {"prompt": "the" + words(), "choices": list({words(): 0 for _ in range(2 + at % 3)})} for at in range(count)
    ]
    return [{**row, "answer": rng.randrange(len(row["choices"]))} for row in made]


@torch.no_grad()
def test_accuracies_are_those_of_one_sequence_at_a_time(llama):
    rows, model, tokenizer, hits = questions(40), reference.load(llama), tiny.tokenizer(), []
    for row in rows:
        start, scores = len(tokenizer.encode(row["prompt"])), []
        for choice in row["choices"]:
            ids = torch.tensor(tokenizer.encode(row["prompt"] + choice))
            scores.append(model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[start - 1 :].sum())
        lengths = torch.tensor([len(choice) - 1 for choice in row["choices"]])
        best_choices = [torch.stack(scores).argmax(), (torch.stack(scores) / lengths).argmax()]
        hits.append([int(choice) == row["answer"] for choice in best_choices])
    trainer, saved = tiny.trainer(), [{**rows[0], "answer": float(rows[0]["answer"])}, *rows[1:]]
    trainer.validate(CausalLM(llama, pass_tokens=40), FineTuneData(val={"quiz": saved}), verbose=False)
    accuracies = [trainer.lit_ft_run.scores[f"val/quiz/{name}"] for name in ("accuracy", "accuracy_norm")]
    assert accuracies == pytest.approx(torch.tensor(hits).float().mean(0).tolist()) and accuracies[0] != accuracies[1]


def test_an_answer_must_name_a_choice(llama):
    with pytest.raises(UsageError, match="must name one of the 2 choices"):
        tiny.trainer().validate(
            CausalLM(llama), FineTuneData(val=[{"prompt": "a", "choices": ["b", "c"], "answer": 2}])
        )
