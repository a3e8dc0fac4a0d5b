from pathlib import Path

import numpy as np
import pytest
from lightning import Callback

from lit_ft import CausalLM, FineTuneData, PredictionWriter
from tests import reference, tiny

ROWS = tiny.rows(7)


def predict(llama, rows, *callbacks, **options):
    trainer = tiny.trainer("out", callbacks=[PredictionWriter(**options), *callbacks])
    trainer.predict(CausalLM(llama, generation={"max_new_tokens": 4}), FineTuneData(predict=rows, batch_size=3))


def test_rows_come_in_input_order_with_their_ids_and_without_their_prompts(llama):
    predict(llama, ROWS, token_ids=True)
    tokenizer = tiny.tokenizer()
    ids = [reference.greedy(reference.load(llama), tokenizer, row["prompt"], 4) for row in ROWS]
    assert tiny.read_jsonl("out/predictions/predict.jsonl") == [
        {"id": row["id"], "prompt": row["prompt"], "prediction": tokenizer.decode(new), "target": row["completion"]}
        | {"finish_reason": "length" if len(new) == 4 else "stop"}
        for row, new in zip(ROWS, ids, strict=True)
    ]
    assert np.load("out/predictions/predict.npy").tolist() == [new + [-100] * (4 - len(new)) for new in ids]


def test_a_second_run_replaces_the_first_and_needs_no_targets(llama):
    predict(llama, ROWS, token_ids=True)
    predict(llama, [{"prompt": "the"}, {"messages": [{"role": "user", "content": "hi"}]}])
    rows = tiny.read_jsonl("out/predictions/predict.jsonl")
    assert [list(row) for row in rows] == [
        ["id", "prompt", "prediction", "finish_reason", *more] for more in ([], ["input"])
    ]
    assert rows[1]["prompt"] == "<s>### User:\nhi\n\n### Assistant:\n"
    assert [path.name for path in Path("out/predictions").iterdir()] == ["predict.jsonl"]


def test_a_crash_leaves_the_earlier_file_whole(llama):
    class Crash(Callback):
        def on_predict_batch_end(self, *arguments):
            raise RuntimeError("crash")

    predict(llama, ROWS)
    with pytest.raises(RuntimeError, match="crash"):
        predict(llama, ROWS[:4], Crash())
    assert [len(tiny.read_jsonl(path)) for path in Path("out/predictions").iterdir()] == [7]


def test_a_sets_name_cannot_leave_the_folder(llama):
    predict(llama, {"../../up": ROWS})
    assert [path.name for path in Path("out/predictions").iterdir()] == ["..%2F..%2Fup.jsonl"]


@pytest.mark.parametrize("on_validation", [False, True])
@pytest.mark.slow
def test_validation_generates_only_if_asked(llama, on_validation):
    trainer = tiny.trainer("out", callbacks=[PredictionWriter(on_validation=on_validation)], max_epochs=2)
    trainer.fit(CausalLM(llama, generation={"max_new_tokens": 2}), FineTuneData(ROWS, ROWS[:2]))
    written = sorted(path.parent.name for path in Path("out").glob("predictions/*/val.jsonl"))
    assert written == [f"step-{step:08d}" for step in range(3) if on_validation]
    assert ("val/val/exact_match" in trainer.callback_metrics) == on_validation
