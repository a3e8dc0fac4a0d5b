import datetime

import numpy as np
import pytest
import torch

from lit_ft import CausalLM, FineTuneData, Objective, UsageError
from lit_ft.common.batch import MAIN, Batch, Encoded
from lit_ft.data.sampling.collate import pad_right
from lit_ft.data.sampling.loaders import LoaderConfig

ROW = {"prompt": "a", "completion": " b", "Level": np.arange(2), "day": datetime.date(2020, 1, 2), "notes": "long"}


def with_fields():
    return [
        [Encoded(0, [5, 6, 7], [-100, 6, 7], fields={"margin": 0.5, "weights": [0.0, 1.0, 2.0]})],
        [Encoded(1, [5, 8], [-100, 8], fields={"margin": 1.5, "weights": [0.0, 3.0]})],
    ]


def loaded(llama, columns, rows=(ROW,), **options):
    objective = Objective()
    objective.columns = columns
    data = FineTuneData(list(rows), **options)
    data.load(CausalLM(llama, objective=objective), ("train",))
    return data


def test_fields_follow_their_sequences_and_are_no_input_of_the_model():
    groups = with_fields()
    batch = LoaderConfig(2, 0).collate(lambda *arguments: pad_right(*arguments), groups, [MAIN] * 2, groups[0][0])
    assert batch.inputs.keys() == {"input_ids", "attention_mask"}
    assert batch.token_field("weights").tolist() == [1, 2, 3]

    swapped = batch.select([1, 0])
    assert swapped.sequence_field("margin").tolist() == [1.5, 0.5]
    assert swapped.token_field("weights").tolist() == [3, 1, 2]

    nothing = batch.filler().select([])
    assert nothing.sequence_field("margin").shape == nothing.token_field("weights").shape == (0,)


def test_a_missing_field_and_a_collator_that_joins_sequences_with_fields_are_refused():
    groups = with_fields()
    with pytest.raises(UsageError, match="reads the field 'label'"):
        Batch.from_collated(pad_right(groups[0], 0), groups[:1]).sequence_field("label")

    def join(sequences, pad_id):
        ids = torch.tensor([[token for sequence in sequences for token in sequence.input_ids]])
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}

    with pytest.raises(UsageError, match="one row for each"):
        LoaderConfig(2, 0).collate(join, groups, [MAIN] * 2, groups[0][0])


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ((), {}),
        (("level", "completion"), {"completion": " b", "Level": [0, 1]}),
        (("*",), {"Level": [0, 1], "day": "2020-01-02", "notes": "long"}),
    ],
)
def test_only_the_columns_asked_for_are_kept_and_they_are_in_no_hash(llama, columns, expected):
    [rows] = loaded(llama, columns).sets["train"]
    assert rows.group(0)[0].columns == rows.query(0, 0)[1].columns == expected
    assert rows.fingerprint == loaded(llama, ()).sets["train"][0].fingerprint

    streaming = loaded(llama, columns, streaming=True)._streaming_rows
    assert streaming.groups(next(streaming.rows()))[0][0].columns == expected


def test_a_cell_that_is_not_json_is_refused_only_if_it_is_asked_for(llama):
    rows = [{**ROW, "blob": b"1"}]
    loaded(llama, ("level",), rows)
    with pytest.raises(UsageError, match=r"row 1: .* column blob, which can't be kept as JSON \(it holds a bytes"):
        loaded(llama, ("*",), rows)
