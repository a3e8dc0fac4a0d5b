import gzip
import json
import random
from pathlib import Path

import numpy as np
import pytest

from lit_ft import CausalLM, ProteinData, UsageError
from lit_ft.data.protein import fim
from lit_ft.processing.proteins import AMINO_ACIDS, IDS, TOKENS
from tests.data.helpers import sequences

CONFIG = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def write_families(folder, sizes=(9, 6, 5), seed=0):
    rng = random.Random(seed)
    families = {}
    Path(folder).mkdir()
    for index, size in enumerate(sizes):
        members = ["".join(rng.choices(AMINO_ACIDS, k=rng.randint(8, 40))) for _ in range(size)]
        Path(folder, f"f{index}.fasta").write_text("".join(f">p\n{member}\n" for member in members))
        families[f"f{index}.fasta"] = members
    return families


def load(*sets, stages=("train", "val"), **options):
    data = ProteinData(*sets, **{"max_length": 120, **options})
    data.load(CausalLM(config=CONFIG), stages)
    return data


def put_back(sequence):
    """Each protein as a list of (residue, position), from the tokens alone."""
    proteins = []
    names = [TOKENS[token] for token in sequence.input_ids]
    for name, position, number in zip(names, *sequence.extras.values(), strict=True):
        if name == "<cls>":
            proteins.append((kept := [], spans := {}))
            target = kept
        elif name == "<eos>":
            target = None
        elif name.startswith("<mask-") and target is not kept:
            target = spans[name, position] = []
        else:
            target.append((name, position))
        assert number == len(proteins) - 1
        assert (position == 0) == (name in ("<cls>", "<eos>"))
    for _, spans in proteins:
        assert [name for name, _ in spans] == [f"<mask-{number + 1}>" for number in range(len(spans))]
        assert all(span[0][1] == position for (_, position), span in spans.items())
    return [[pair for token in kept for pair in spans.get(token, [token])] for kept, spans in proteins]


def test_the_vocabulary_is_protmambas():
    assert [IDS[token] for token in ("<cls>", "<pad>", "<eos>", "<unk>", "L", "<mask>", "<mask-5>")] == [
        0,
        1,
        2,
        3,
        4,
        32,
        37,
    ]
    assert CausalLM(config=CONFIG, tokenizer="protein").tokenizer.encode("<cls>LA<mask-1>J") == [0, 4, 5, 33, 3]


@pytest.mark.parametrize(
    ("tokens", "trained"),
    [
        ("<cls> M <mask-1> A <eos> <mask-1> K T <cls> L V", "0 0 0 0 1 1 1 1 0 0"),
        ("<cls> M <mask-1> A <mask-1> K T <cls> L V", "0 0 0 0 0 0 1 0 0"),
        ("<cls> L A G", "0 0 0"),
    ],
)
def test_the_worked_masks(tokens, trained):
    assert fim.is_filled_in([IDS[token] for token in tokens.split()])[1:] == [on == "1" for on in trained.split()]


@pytest.mark.parametrize("seed", range(8))
def test_putting_the_spans_back_recovers_each_protein_with_its_positions(seed):
    families = write_families("set", seed=seed)
    [data] = load("set", seed=seed).sets["train"]
    epochs = [[data.group(index, epoch)[0] for index in range(len(data))] for epoch in (0, 1, 0)]
    assert epochs[0] == epochs[2] != epochs[1]
    for epoch in epochs[:2]:
        recovered = {name: [] for name in families}
        for sequence in epoch:
            assert len(sequence.input_ids) <= 120
            for protein in put_back(sequence):
                assert [position for _, position in protein] == list(range(1, len(protein) + 1))
                recovered[sequence.id.partition(":")[0]].append("".join(residue for residue, _ in protein))
        assert {name: sorted(members) for name, members in recovered.items()} == {
            name: sorted(members) for name, members in families.items()
        }


def test_spans_are_about_poisson_and_take_a_fifth_of_their_gap_at_most():
    rng = np.random.default_rng(0)
    drawn = [fim.draw_spans(500, rng) for _ in range(2000)]
    assert np.mean([len(spans) for spans in drawn]) == pytest.approx(1, abs=0.07)
    for spans in drawn:
        ends = [start for start, _ in spans[1:]] + [500]
        assert all(0 < stop - start <= 0.2 * (end - start) for (start, stop), end in zip(spans, ends, strict=False))


def test_alignments_are_read_as_people_save_them():
    text = "\ufeff#A3M\r\n>ss_pred\r\nCCHH\r\n>\r\nMK-aa\r\nL.V*\r\n\r\n>b c\r\nJX\r\n"
    Path("a.a3m.gz").write_bytes(gzip.compress(text.encode()))
    [sequence] = sequences(load("a.a3m.gz"))
    assert sorted([residue for residue, _ in protein] for protein in put_back(sequence)) == [
        ["<unk>", "X"],
        list("MKAALV"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("MK\n>a\nMK\n", "row 1: a FASTA file starts"),
        (">a\nMK\n>b\n---\n", "row 3: no residues"),
        (">a\nM1K\n", "row 1: '1' is not a residue"),
        (">a\nM?K\n", "row 1: .* is for predict"),
        (">a\n" + "M" * 200, "row 1: 200 residues"),
        ("", "no proteins"),
    ],
)
def test_a_bad_record_is_named(text, message):
    Path("a.fa").write_text(text)
    with pytest.raises(UsageError, match=f"a.fa.*{message}"):
        load("a.fa", long_rows="error")


def test_a_long_protein_is_cut_and_listed(capsys):
    Path("a.fa").write_text(">a\n" + "M" * 200)
    assert len(put_back(sequences(load("a.fa"))[0])[0]) == 108
    assert "1 row cut" in capsys.readouterr().err


@pytest.mark.parametrize(("hold_out", "split", "counts"), [("proteins", 0.2, [4]), ("families", 1, [9, 6, 5])])
def test_validation_holds_out_whole_proteins_or_families_with_fixed_spans(hold_out, split, counts):
    write_families("set")
    data = load("set", val_split=split, hold_out=hold_out, train_on="fim")
    [train] = data.sets["train"]
    whole, filled = data.sets["val"]
    trained = {protein.residues for members in train.families.values() for protein in members}
    held_out = {protein.residues for members in whole.families.values() for protein in members}
    assert len(trained | held_out) == 20
    assert len(held_out) in counts
    assert not trained & held_out
    assert (whole.name, filled.name) == ("set_all", "set_fim")
    assert whole.group(0, 0)[0].input_ids == filled.group(0, 5)[0].input_ids
    assert whole.trained.sum() > filled.trained.sum()


def test_preview_prints_json_without_a_tokenizer_being_named(cli):
    write_families("set")
    options = ["--data=ProteinData", "--data.train=set", "--data.train_on=fim", f"--model.config={json.dumps(CONFIG)}"]
    status, out, _ = cli("preview", *options, "--json")
    lines = [json.loads(line) for line in out.splitlines()]
    assert (status, len(lines)) == (0, 3)
    assert [label != -100 for label in lines[0]["labels"]][1:] == fim.is_filled_in(lines[0]["input_ids"])[1:]
    assert "⟦<mask-1>" in cli("preview", *options)[1]


def test_a_model_with_another_vocabulary_is_refused(llama):
    with pytest.raises(UsageError, match="its own vocabulary"):
        ProteinData("set").preview(CausalLM(llama))
