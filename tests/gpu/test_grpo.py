"""GRPO on the device: its samples come from the weights that are trained, and its update is the plain loop's."""

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from lit_ft import GRPO, CausalLM, FineTuneData
from tests import tiny
from tests.gpu.test_runs import LORA, SGD, nothing_falls_back, runs  # noqa: F401
from tests.objectives.grpo import plain
from tests.objectives.grpo.rewards import Recorded, graded
from tests.objectives.grpo.watch import Watch

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_plots")]
on_stand_in = pytest.mark.stand_in


@pytest.mark.parametrize(
    ("family", "precision", "options", "tolerance"),
    [
        pytest.param("llama", "bf16-mixed", {"lora": LORA}, 0.1, id="lora", marks=on_stand_in),
        pytest.param("llama", "16-mixed", {"lora": LORA}, 0.03, id="fp16", marks=on_stand_in),
        pytest.param("llama", "32-true", {}, 1e-3, id="fp32"),
        pytest.param("lfm2", "bf16-mixed", {}, 0.1, id="hybrid"),
        pytest.param("llama", "bf16-mixed", {"lora": LORA, "quantize": "nf4"}, 0.1, id="qlora"),
    ],
)
def test_grpo_follows_the_plain_loops_update(runs, family, precision, options, tolerance):  # noqa: F811
    trainer_options = {}
    if "quantize" in options:
        pytest.importorskip("bitsandbytes")
    if precision == "16-mixed":
        if runs.device == "cpu":
            pytest.skip("Lightning has no loss scale on a CPU")
        trainer_options["plugins"] = MixedPrecision(precision, "cuda", torch.amp.GradScaler("cuda"))
        precision = None

    reward, watch = Recorded(graded), Watch()
    grpo = GRPO(reward, num_generations=4, max_completion_length=3 * runs.scale, temperature=0.8, beta=0.1)
    module = CausalLM(runs.folder(family), objective=grpo, optim=SGD, **options)
    trainer = runs.trainer(precision, callbacks=[watch], **trainer_options)
    trainer.fit(module, FineTuneData(runs.rows[:4], batch_size=2))

    in_fp32 = module.changed(objective=None)
    in_fp32.engine.load_weights(watch.start, "The start")
    plain.train(in_fp32.model, tiny.tokenizer(), reward.calls, grpo, SGD["lr"])
    assert tiny.update_error(watch.start, tiny.weights(module), tiny.weights(in_fp32)) < tolerance
    assert len(watch.gaps) == 2 and max(watch.gaps) < tolerance / 3
