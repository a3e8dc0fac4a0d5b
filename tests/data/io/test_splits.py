"""Which files of a folder each stage reads. `datasets` is the reference."""

from pathlib import Path

import datasets
import pytest
from datasets.data_files import DataFilesDict, get_data_patterns

from lit_ft import UsageError
from lit_ft.data.io.folders import split_files
from lit_ft.data.io.sources import find_sources
from tests import tiny

pytestmark = pytest.mark.usefixtures("offline_datasets")


def write(*names, card=None):
    """Write files into `set/`, each with one row whose text is the file's name."""
    for name in names:
        path = Path("set", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".jsonl"):
            tiny.write_jsonl(path, [{"text": name}])
        else:
            path.write_text(name)
    if card:
        Path("set/README.md").write_text(f"---\nconfigs:\n{card}\n---\nAbout it.")


def read(stage="train", location="set"):
    [source] = find_sources(location, stage)
    return [row.cells["text"] for row in source.rows({})]


def shard(split):
    return f"data/{split}-00000-of-00001.jsonl"


@pytest.mark.parametrize(
    "names",
    [
        ("training.jsonl", "testing.jsonl"),
        ("training_data.jsonl", "eval_set.jsonl", "valid.jsonl"),
        ("training/a.jsonl", "training/b.jsonl", "eval/a.jsonl"),
        ("train_set/a.jsonl", "test_set/train_times.jsonl", "dev-1/a.jsonl"),
        ("all/training.jsonl", "all/evaluation.jsonl"),
        ("training.txt", "testing.txt"),
        (shard("train"), shard("train_extra"), shard("test")),
    ],
    ids=lambda names: names[0],
)
def test_a_folder_has_the_splits_that_datasets_finds(names):
    write(*names)
    folder = Path("set").resolve()
    expected = DataFilesDict.from_patterns(get_data_patterns(str(folder)), str(folder))
    for stage, split in (("train", "train"), ("val", "validation"), ("test", "test")):
        paths = [Path(path) for path in expected.get(split, [])]
        assert split_files(folder, stage) == paths
        if paths:
            assert read(stage) == [str(path.relative_to(folder)) for path in paths]


def test_a_glob_leaves_out_test_rows_by_any_name():
    write("train.jsonl", "training_more.jsonl", "testing.jsonl")
    assert read(location="set/*.jsonl") == ["train.jsonl", "training_more.jsonl"]


@pytest.mark.parametrize(
    ("stage", "names"),
    [
        ("val", ["eval.jsonl"]),
        ("train", ["rows.jsonl", "training.jsonl"]),
        ("train", ["maths.jsonl", "unit_testing.jsonl"]),
        ("train", ["evaluation/a.md", "install/a.md", "training/a.md"]),
    ],
)
def test_a_word_that_divides_nothing_leaves_all_files_in(stage, names, capsys):
    write(*names)
    assert read(stage) == names
    assert ("may be test rows: unit_testing.jsonl" in capsys.readouterr().err) == ("maths.jsonl" in names)


def test_a_test_file_is_held_out_wherever_it_lies():
    write("training/train.jsonl", "training/test.jsonl", "other/a.jsonl")
    assert read() == ["training/train.jsonl"]


@pytest.mark.parametrize(
    ("rest", "held_out"),
    [("rows.jsonl", "eval.jsonl"), ("rows/a.jsonl", "evaluation/a.jsonl"), ("training.jsonl", "testing.jsonl")],
)
def test_a_loosely_named_test_file_is_scored_and_never_trained(rest, held_out, capsys):
    write(rest, held_out)
    assert (read(), read("val"), read("test")) == ([rest], [held_out], [held_out])
    assert f"these are not read: {rest.partition('/')[0]}" in capsys.readouterr().err


def test_a_plainly_divided_folder_needs_a_file_for_the_stage():
    write("rows.jsonl", "test.jsonl")
    with pytest.raises(UsageError, match=r"divided into splits, as test.jsonl shows"):
        read()


@pytest.mark.parametrize(
    ("stage", "splits", "others"),
    [("train", ["en", "fr"], []), ("val", ["validation_matched", "validation_mismatched"], ["train"])],
)
def test_splits_that_are_no_rival_training_sets_are_joined_with_a_warning(stage, splits, others, capsys):
    write(*map(shard, splits + others))
    assert read(stage) == list(map(shard, splits))
    assert f"joins the splits {', '.join(splits)}" in capsys.readouterr().err


def test_splits_of_one_stage_are_never_joined_unasked(capsys):
    write(shard("train_chat"), shard("train_ranked"), shard("test_chat"))
    for location in ("set", "set/data"):
        with pytest.raises(UsageError, match=r"splits test_chat, train_chat, train_ranked. .*'set/data/SPLIT-\*'"):
            read(location=location)
    for location in ("set/data/train_chat-*", f"{Path('set').resolve()}:train_chat"):
        assert read(location=location) == [shard("train_chat")]
    assert read("test") == [shard("test_chat")]
    assert len(read(location="set/data/train_*")) == 2
    assert "joins the splits train_chat, train_ranked" in capsys.readouterr().err


def test_the_splits_of_a_saved_dataset_dict_are_not_joined():
    names = ("train_chat", "train_ranked", "held_back")
    splits = datasets.DatasetDict({name: datasets.Dataset.from_list([{"text": name}]) for name in names})
    splits.save_to_disk("set")
    with pytest.raises(UsageError, match="Choose one: set/SPLIT"):
        read()
    assert read(location="set/train_ranked") == ["train_ranked"]


CONFIGS = """
- config_name: en
  data_files: [{split: train, path: en/a*}, {split: test, path: en/b.jsonl}]
- config_name: fr
  data_dir: fr
"""


def test_a_card_says_which_files_are_of_which_config_and_split():
    write("en/a.jsonl", "en/b.jsonl", card=CONFIGS)
    assert (read(), read("test")) == (["en/a.jsonl"], ["en/b.jsonl"])  # a partial clone has one config

    write("fr/train.jsonl", "fr/test.jsonl")
    with pytest.raises(UsageError, match=r"has the configs en, fr. Choose one: set:CONFIG:SPLIT"):
        read()
    assert read(location="set:en:train") == ["en/a.jsonl"]

    write(card=CONFIGS + "  default: true")
    assert (read(), read("test")) == (["fr/train.jsonl"], ["fr/test.jsonl"])


@pytest.mark.parametrize(
    "card",
    [
        "- {config_name: default, data_files: '*.jsonl'}",
        "- {config_name: default, data_files: train.jsonl}",
        "- {config_name: all, data_files: 't*.jsonl'}\n- {config_name: en, data_dir: en}",
    ],
)
def test_file_names_tell_the_splits_that_a_card_does_not(card):
    write("train.jsonl", "test.jsonl", "en/train.jsonl", card=card)
    assert (read(), read("test")) == (["train.jsonl"], ["test.jsonl"])


def test_a_card_cannot_name_files_outside_its_folder():
    tiny.write_jsonl("outside.jsonl", [{"text": "outside"}])
    write("a.jsonl", card="- config_name: default\n  data_files: ['../outside.jsonl', 'memory://b.jsonl', a.jsonl]")
    assert read() == read("val") == ["a.jsonl"]
