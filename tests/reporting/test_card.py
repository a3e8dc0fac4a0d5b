"""A model card tells every stage of the model's training, and where it began."""

from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from lit_ft import DPO, EWC, CausalLM, FineTuneData
from tests import tiny
from tests.conftest import SMOLLM
from tests.objectives.ranking import pairs

pytestmark = pytest.mark.usefixtures("no_plots")
SHORT = {"generation": {"max_new_tokens": 1}, "optim": {"lr": 1e-4}}


@pytest.mark.slow
def test_a_third_stage_has_all_three_whether_they_ran_from_files_or_in_memory(cli):
    base = tiny.save("llama", "base")
    Path(base, "README.md").write_text("---\nlicense: other\nlicense_name: tiny-terms\n---\nA model.")
    tiny.trainer("first").fit(CausalLM(base, **SHORT), FineTuneData({"a|b": tiny.rows(12)}, batch_size=4))
    module = CausalLM("first", lora={"r": 2}, **SHORT)
    tiny.trainer("second", callbacks=[EWC(examples=1)]).fit(module, FineTuneData({"more": tiny.rows(8)}, batch_size=4))
    tiny.trainer("third").fit(module, FineTuneData({"last": tiny.rows(4)}))
    assert cli("export", "third", "merged", "--merge")[0] == 0
    assert "lr: 0.0001" in Path("merged/README.md").read_text() and "null" not in Path("merged/README.md").read_text()
    tiny.trainer("fourth").fit(CausalLM("merged", objective=DPO(), **SHORT), FineTuneData({"pairs": pairs(3)}))

    assert "after 6 steps in 3 stages" in Path("third/model/README.md").read_text()
    card = ModelCard.load("fourth/model/README.md")
    assert (card.data.license, card.data.license_name) == ("other", "tiny-terms")
    assert str(Path.cwd()) not in card.content + Path("fourth/model/lit_ft.json").read_text()
    assert [line for line in card.text.splitlines() if line[:3] in ("| 1", "| 2", "| 3", "| 4")] == [
        "| 1 | supervised | a&#124;b (12 rows) | 3 | all weights |  |",
        "| 2 | supervised | more (8 rows) | 2 | LoRA | EWC |",
        "| 3 | supervised | last (4 rows) | 1 | LoRA |  |",
        "| 4 | DPO | pairs (3 rows) | 1 | all weights |  |",
    ]


@pytest.mark.download
def test_a_model_from_the_hub_is_known_by_its_commit():
    from lit_ft.checkpoints.provenance import origin_of

    origin = origin_of(CausalLM(SMOLLM).spec.source)
    assert origin["name"] == SMOLLM and len(origin["commit"]) == 40
