"""The rows of the strategy matrix.

A case runs once in one process and once under each strategy on two ranks, and the two run folders must agree. To add a
row, add an entry to `CASES`. As a script, this runs every case under one strategy, so a launch is paid once.
"""

import json
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
from lightning import Callback, LightningDataModule
from lightning.pytorch.callbacks import EMAWeightAveraging, LearningRateFinder
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy

from lit_ft import (
    DPO,
    EWC,
    GRPO,
    KTO,
    CausalLM,
    Checkpoints,
    Distill,
    Drift,
    EarlyStopWithRestart,
    FineTuneData,
    LwF,
    MultimodalLM,
    PredictionWriter,
    ProteinData,
    Recover,
    SequenceClassifier,
    UsageError,
    run_sequence,
)
from lit_ft.checkpoints import checkpointer
from lit_ft.reporting import report
from lit_ft.training import export
from tests import tiny, tiny_classifier, tiny_vision
from tests.callbacks.test_early_stop import Poison, Scripted
from tests.modules.test_lightning import loader
from tests.objectives.best_of_two import BestOfTwo
from tests.objectives.grpo.caller import Walk, echo
from tests.objectives.grpo.rewards import sparse
from tests.objectives.ranking import Ranking, pairs, verdicts
from tests.own_model import Own
from tests.training.helpers import KillAt, Killed

STRATEGIES = ["ddp", "fsdp", "deepspeed_stage_1", "deepspeed_stage_2", "deepspeed_stage_3"]
ZERO = tuple(STRATEGIES[2:])
ROWS = tiny.rows(17)  # steps of 8, 8 and 1, so that one rank gets only filler
OTHERS = tiny.rows(7, seed=5)
# Adam turns rounding noise in a gradient near zero into a whole step, unless its epsilon is well above that noise.
ADAMW = {"lr": 3e-3, "weight_decay": 0.1, "warmup": 1, "schedule": "cosine", "args": {"eps": 1e-4}}
LORA = {"lora": {"r": 3}, "optim": {**ADAMW, "lora_plus": 4}}
FULL = {"optim": {**ADAMW, "groups": [{"match": "*.mlp", "lr_factor": 0.3}]}}


@dataclass
class Setting:
    models: Path
    folder: Path
    strategy: str | None = None
    """None for the one-process run."""
    device: str = "cpu"

    def parts(self, case, callbacks=(), alone=False):
        nodes = int(os.environ.get("NODES", 1))
        ranks = 1 if self.strategy is None or alone else 2 * nodes
        options = {"max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5, **case.trainer}
        options.update(accelerator=self.device, devices=1)
        if case.run is not fit_test_and_predict:  # CI has no time for a test within every fit
            options["limit_test_batches"] = 0
        if ranks > 1:
            options.update(strategy=case.strategy(self.strategy), devices=2, num_nodes=nodes)
        module, data = case.make(
            self.models / case.family,
            {"generation": {"max_new_tokens": 5}, **case.model, **(case.on_ranks if ranks > 1 else {})},
            4 // ranks,
        )
        callbacks = [PredictionWriter(), *case.callbacks(ranks), *callbacks]
        return tiny.trainer(self.folder, callbacks=callbacks, **options), module, data


def text(folder, options, batch_size, kind=CausalLM, rows=ROWS):
    sets = {"val": {"a": rows[:5], "b": rows[5:6]}, "test": rows[:7], "predict": rows[:1]}
    return kind(folder, **options), FineTuneData(rows, **sets, batch_size=batch_size)


def streamed(folder, options, batch_size):
    sets = {"a": ROWS, "b": [{"text": row["prompt"] * 4} for row in OTHERS]}
    return CausalLM(folder, **options), FineTuneData(
        sets, ROWS[:3], streaming=True, weights={"a": 2, "b": 1}, max_length=32, batch_size=batch_size
    )


def preferences(folder, options, batch_size):
    return text(folder, options, batch_size, rows=pairs(17))


def classified(folder, options, batch_size):
    """The rows have a class that the model's head lacks."""
    rows = [*tiny_classifier.rows(16), {"text": "the moon", "label": "moon"}]
    return text(folder, {**options, "generation": None}, batch_size, SequenceClassifier, rows)


def ranked(folder, options, batch_size):
    return text(folder, {**options, "generation": None}, batch_size, SequenceClassifier, pairs(17))


def judged(folder, options, batch_size):
    """Of the validation set, one rank gets no prompt, and must still run the reward model."""
    module = CausalLM(folder, objective=grpo(str(folder.with_name("reward"))), **options)
    return module, FineTuneData(ROWS[:5], ROWS[:1], batch_size=batch_size)


def distilled(folder, options, batch_size):
    return text(folder, {**options, "objective": Distill(folder.with_name("qwen3"), "jsd")}, batch_size)


def distilled_on_samples(folder, options, batch_size):
    objective = Distill(folder.with_name("qwen3"), "reverse", on_policy=0.3, max_completion_length=3)
    return text(folder, {**options, "objective": objective}, batch_size)


def recovered(folder, options, batch_size):
    """In the short step, one rank has nothing for either teacher. Of the validation set, one gets no prompt."""
    module = CausalLM(folder, objective=Recover(max_completion_length=2, general_length=3), **options)
    return module, FineTuneData(ROWS[:7], ROWS[:1], replay="self:questions", replay_share=0.25, batch_size=batch_size)


def own_loader(folder, options, batch_size):
    class Own(LightningDataModule):
        def train_dataloader(self):
            return loader(ROWS, batch_size=batch_size)

    return CausalLM(folder, **options), Own()


def images(folder, options, batch_size):
    """One rank has no image in the short step, and in others wherever the dealer leaves it none."""
    return text(folder, options, batch_size, MultimodalLM, tiny_vision.rows(17))


def composed(folder, options, batch_size):
    return images(folder, {**options, "vision_encoder": folder.with_name("encoder")}, batch_size)


def proteins(folder, options, batch_size):
    sets = {
        "train": folder.with_name("proteins"),
        "test": folder.with_name("proteins"),
        "predict": folder.with_name("ask.fa"),
    }
    data = ProteinData(**sets, val_split=3, max_length=60, batch_size=batch_size, train_on="fim")
    return CausalLM(None if "config" in options else Own(), **options), data


def fit(case, setting):
    trainer, module, data = setting.parts(case)
    trainer.fit(module, data)
    return trainer, module, data


def fit_test_and_predict(case, setting):
    trainer, module, data = fit(case, setting)
    trainer.test(module, data, verbose=False, ckpt_path=sorted(setting.folder.glob("checkpoints/*"))[-2])
    trainer, module, data = setting.parts(case)  # a new model, from the checkpoint
    trainer.predict(module, data, ckpt_path="last")


def resume(case, setting):
    if setting.strategy is not None:
        for step in (1, 4):
            trainer, module, data = setting.parts(case, [KillAt(step), Checkpoints(every_steps=1)])
            with pytest.raises(Killed):
                trainer.fit(module, data, ckpt_path="last")
    trainer, module, data = setting.parts(case)
    trainer.fit(module, data, ckpt_path="last")


def resume_from_one_process(case, setting):
    trainer, module, data = setting.parts(case)
    trainer.fit(module, data, ckpt_path=setting.strategy and setting.models / "start.ckpt")


def sequence(case, setting):
    ranks = 1 if setting.strategy is None else 2
    options = {"strategy": setting.strategy, "devices": 2} if ranks == 2 else {"devices": 1}
    folder = setting.folder.with_name("sequence_of_tasks")
    run_sequence(
        CausalLM(setting.models / case.family, generation={"max_new_tokens": 2}, **case.model),
        FineTuneData(batch_size=8 // ranks, replay_share=0.25, replay_memory=3),
        [setting.models / name for name in "ab"],
        **{"accelerator": setting.device, "enable_progress_bar": False, "default_root_dir": folder, **options},
        callbacks=case.callbacks(ranks),
    )
    with suppress(FileExistsError):
        setting.folder.symlink_to(folder / "tasks/2-b")


def ewc(ranks, labels="sampled"):
    return [EWC(30, reference=OTHERS, examples=5, labels=labels)]  # one rank gets only filler in the second batch


class HoldsOnlyItsShard(Callback):
    def on_train_start(self, trainer, module):
        held = sum(module.engine.backend.master(parameter).numel() for parameter in module.parameters())
        assert not module.engine.backend.shards_weights or held < 0.55 * module.engine.loaded.size


class Fuses(Callback):
    def on_train_start(self, trainer, module):
        assert module.network.blocks()[0] in [layer for layer, *_ in module.network.fusions.overrides()]


class FastClock(Callback):
    """An hour passes in the second step, on rank 0 alone."""

    def on_train_batch_start(self, trainer, *arguments):
        if trainer.global_step == 1 and trainer.is_global_zero:
            trainer._last_val_time -= 3600


def own_object(name):
    if name in ZERO:
        path = Path(f"zero-{os.getpid()}.json")
        path.write_text(json.dumps({"zero_optimization": {"stage": int(name[-1])}}))
        return DeepSpeedStrategy(config=path)
    return DDPStrategy(find_unused_parameters=True) if name == "ddp" else ModelParallelStrategy(2, 1)


@dataclass
class Case:
    model: dict
    run: Callable = fit
    family: str = "llama"
    make: Callable = text
    trainer: dict = field(default_factory=dict)
    callbacks: Callable = lambda ranks: []
    strategy: Callable = lambda name: name
    refused_by: tuple = ()
    not_under: tuple = ()
    tolerance: float = 1e-5
    on_ranks: dict = field(default_factory=dict)
    """Options of the model that one process can't have."""
    in_parts: bool = False
    """Whether its state counts as large."""


def optimizer(name, refused_by, tolerance=1e-5, **arguments):
    return Case(
        {"optim": {"name": name, "lr": 3e-3, "args": arguments}}, resume, refused_by=refused_by, tolerance=tolerance
    )


def grpo(reward=sparse, **options):
    return GRPO(reward, num_generations=3, max_completion_length=3, **options)


def few_rows_teach(id, trainer_state, **kwargs):
    """Leave one rank or both without a signal in every step, and while `FAILING` is set, fail on one rank."""
    if "FAILING" in os.environ and trainer_state.global_step == 1 and not trainer_state.is_world_process_zero:
        raise OSError("the judge is away")
    return [reward * (row_id in ("r3", "r4")) for row_id, reward in zip(id, sparse(**kwargs), strict=True)]


def resume_after_a_failed_reward(case, setting):
    if setting.strategy is not None:
        with patch.dict(os.environ, FAILING="1"), pytest.raises(UsageError, match=r"is away.* resumes after step 1"):
            fit(case, setting)
    trainer, module, data = setting.parts(case)
    trainer.fit(module, data, ckpt_path="last")


SHARING = {"sequence_parallel": 2}
SHARDED = ("fsdp", *ZERO)
CASES = {
    "full": Case(FULL, fit_test_and_predict, callbacks=lambda ranks: [HoldsOnlyItsShard()]),
    "lora": Case(LORA, fit_test_and_predict, callbacks=lambda ranks: [HoldsOnlyItsShard()]),
    "tied_checkpointed": Case({**FULL, "activation_checkpointing": True}, family="qwen3"),
    "lora_checkpointed": Case({**LORA, "activation_checkpointing": True, "freeze_layers": 1}),
    "added_tokens": Case({**LORA, "special_tokens": {"extra": [" cat sat", " the the"]}}, family="qwen3"),
    "experts": Case(FULL, family="mixtral"),
    "padded": Case({"optim": ADAMW, "freeze_layers": 1}, family="bloom"),
    "hybrid": Case({"optim": ADAMW, "activation_checkpointing": 1}, family="lfm2", callbacks=ewc),
    "passes": Case({**FULL, "pass_tokens": 12}),
    "passes_lora": Case({**LORA, "pass_tokens": 25}, callbacks=lambda ranks: ewc(ranks)),
    "passes_offload": Case({**FULL, "pass_tokens": 25}, strategy=lambda name: f"{name}_offload", not_under=("ddp",)),
    "fused_blocks": Case(
        {**LORA, "pass_tokens": 25},
        resume,
        "wide",
        callbacks=lambda ranks: [*ewc(ranks), LwF(), Fuses()],
    ),
    "own_objective": Case({**FULL, "objective": Ranking(), "pass_tokens": 40}, resume, make=preferences),
    "sampled": Case({**FULL, "objective": BestOfTwo(), "pass_tokens": 40}, resume),
    "grpo": Case({**FULL, "objective": grpo(scale_rewards="batch"), "pass_tokens": 40}, resume),
    "classifier": Case(LORA, fit_test_and_predict, "classes", classified),
    "encoder": Case({"optim": ADAMW}, family="distilbert", make=classified),
    "reward_model": Case(
        {**FULL, "pass_tokens": 40}, resume, "reward", ranked, callbacks=lambda ranks: [EWC(examples=3)]
    ),
    "grpo_judged": Case({"optim": ADAMW}, make=judged),
    "grpo_iterated": Case(
        {**LORA, "objective": grpo(num_iterations=2, beta=0.1, temperature=0.8)}, resume, trainer={"max_steps": 5}
    ),
    "grpo_tools": Case(  # the ranks' samples take different numbers of turns
        {**LORA, "objective": GRPO(tools=echo, environment_factory=Walk, num_generations=2, max_completion_length=25)},
        family="caller",
        not_under=ZERO[:2],
        trainer={"max_epochs": 1},
    ),
    "grpo_guarded": Case(
        {**LORA, "objective": grpo(few_rows_teach)},
        resume_after_a_failed_reward,
        trainer={"max_epochs": 1},
        callbacks=lambda ranks: [*ewc(ranks), LwF(reference=OTHERS, examples_per_step=1)],
    ),
    "grpo_shared": Case(
        {**FULL, "objective": grpo(num_iterations=2, beta=0.1)},
        trainer={"max_steps": 3},
        not_under=ZERO[:2],
        on_ranks=SHARING,
    ),
    "dpo": Case({**FULL, "objective": DPO(), "pass_tokens": 40}, resume, make=preferences),
    "dpo_precomputed": Case({**LORA, "objective": DPO(precompute=True)}, make=preferences),
    "kto": Case({**LORA, "objective": KTO(), "pass_tokens": 10}, make=partial(text, rows=verdicts(17))),
    "distill": Case({**FULL, "pass_tokens": 40}, make=distilled),
    "on_policy": Case({**FULL, "pass_tokens": 40}, resume, make=distilled_on_samples, trainer={"max_steps": 5}),
    "recover": Case({"optim": ADAMW}, family="chat_adapter", make=recovered, callbacks=lambda ranks: [Drift()]),
    "openings": Case(
        LORA, family="chat", trainer={"max_epochs": 1}, callbacks=lambda ranks: [LwF(reference="self:questions")]
    ),
    "own_text": Case(LORA, callbacks=lambda ranks: [LwF(reference="self"), Drift()]),
    "lr_find": Case(
        {"optim": {"name": "sgd", "args": {"momentum": 0.9}}},
        callbacks=lambda ranks: [LearningRateFinder(0.01, 0.02, 4, update_attr=False)],
        refused_by=("fsdp", *ZERO),
    ),
    "averaged": Case(FULL, resume, callbacks=lambda ranks: [EMAWeightAveraging(decay=0.5)], in_parts=True),
    "own_loader": Case(FULL, make=own_loader),
    "bf16": Case(LORA, resume, trainer={"precision": "bf16-mixed"}, tolerance=2e-2),
    "offload": Case(FULL, resume, strategy=lambda name: f"{name}_offload", not_under=("ddp",)),
    "own_strategy_object": Case(LORA, strategy=own_object),
    "resume_full": Case(FULL, resume, family="mixtral", in_parts=True),
    "streaming": Case(LORA, resume, make=streamed, trainer={"max_steps": 6}),
    "sequence_parallel": Case({**LORA, "pass_tokens": 40}, callbacks=lambda ranks: [LwF()], on_ranks=SHARING),
    "resume_lora": Case(LORA, resume),
    "resume_from_one_process": Case(FULL, resume_from_one_process),
    "validation_by_the_clock": Case(
        LORA, trainer={"val_check_interval": {"hours": 1}}, callbacks=lambda ranks: [FastClock()]
    ),
    "skipped_step": Case(FULL, callbacks=lambda ranks: [Poison({2}, rank=ranks - 1)]),
    "restart": Case(
        FULL,
        trainer={"val_check_interval": 2},
        callbacks=lambda ranks: [
            Scripted([5, 4, 3, 9], [1, 1, 1, 1, 0.5, 9]),
            EarlyStopWithRestart("val/a/scripted", patience=2, max_restarts=1),
        ],
    ),
    "ewc_full": Case(FULL, resume, family="qwen3", callbacks=ewc, in_parts=True),
    "ewc_lora": Case(LORA, resume, callbacks=ewc),
    "ewc_experts": Case(FULL, family="mixtral", callbacks=ewc),
    "ewc_offload": Case(FULL, callbacks=ewc, strategy=lambda name: f"{name}_offload", not_under=("ddp",)),
    "lwf_full": Case(FULL, resume, family="qwen3", callbacks=lambda ranks: [LwF(2)], in_parts=True),
    "lwf_lora": Case(LORA, resume, callbacks=lambda ranks: [LwF(2, reference=OTHERS, examples_per_step=1)]),
    "continual_bf16": Case(
        LORA,
        trainer={"precision": "bf16-mixed"},
        callbacks=lambda ranks: [*ewc(ranks, "empirical"), LwF()],
        tolerance=2e-2,
    ),
    "sequence": Case(LORA, sequence, callbacks=lambda ranks: [EWC(1, examples=5), LwF(reference="replay")]),
    "images": Case(
        {**FULL, "vision": {"train": "full"}, "activation_checkpointing": True}, fit_test_and_predict, "llava", images
    ),
    "images_lora": Case(LORA, fit_test_and_predict, "idefics3", images),
    "images_continual": Case(LORA, resume, "llava", images, callbacks=lambda ranks: [*ewc(ranks), LwF()]),
    "composed": Case(LORA, make=composed),
    "from_scratch": Case(
        {"optim": ADAMW, "config": {"model_type": "mamba", **tiny.FAMILIES["mamba"]}},
        fit_test_and_predict,
        make=proteins,
    ),
    "own_module": Case({"optim": ADAMW}, fit_test_and_predict, make=proteins),
    "sgd": optimizer("sgd", (), momentum=0.9),
    "by_class_path": optimizer("torch.optim.RAdam", (), eps=1e-4),
    "muon": optimizer("muon", ZERO, 1e-3, eps=1e-4),  # it iterates in bf16
    "galore": optimizer("galore", ZERO, rank=4, update_gap=4, eps=1e-4),
    "adafactor": optimizer("adafactor", SHARDED),
    "galore_adafactor": optimizer("galore_adafactor", SHARDED, 1e-4, rank=4),
    "adamw_8bit": optimizer("adamw_8bit", SHARDED, 1e-3, eps=1e-4),  # a state at a rounding edge may fall either way
    "paged_adamw_8bit": optimizer("paged_adamw_8bit", SHARDED, 1e-3, eps=1e-4),
    "galore_8bit": optimizer("galore_8bit", SHARDED, 1e-3, rank=4, eps=1e-4),
    "lomo": Case(
        {"optim": {"name": "lomo"}},
        trainer={"accumulate_grad_batches": 1, "gradient_clip_val": None},
        refused_by=tuple(STRATEGIES),
    ),
    "nf4": Case({**LORA, "quantize": "nf4"}, fit_test_and_predict, refused_by=ZERO),
    "nf4_experts": Case(
        {**LORA, "lora": {"r": 3, "experts": True}, "quantize": "nf4"}, family="mixtral", refused_by=ZERO
    ),
    "int8": Case(
        {**LORA, "quantize": "int8"}, refused_by=SHARDED, tolerance=1e-3
    ),  # an activation at a rounding edge too
}


def resume_from(name):
    def run(case, setting):
        trainer, module, data = setting.parts(case)
        start = setting.strategy and setting.folder.with_name(name) / "checkpoints/step-00000003.ckpt"
        trainer.fit(module, data, ckpt_path=start)

    return run


def relay(name, model, previous, strategy, **options):
    """On four ranks, from the middle of another strategy's run."""
    return {name: Case(model, resume_from(previous) if previous else fit, strategy=lambda _: strategy, **options)}


QLORA, SINKS = {**LORA, "quantize": "nf4"}, {**FULL, "config": {"output_router_logits": False}}
ON_TWO_NODES = {
    **relay("hsdp", FULL, None, "hsdp", callbacks=ewc),
    **relay("shared_ddp", FULL, "hsdp", "ddp", callbacks=ewc, on_ranks=SHARING),
    **relay(
        "shared_fsdp", {**FULL, "activation_checkpointing": True}, "shared_ddp", "fsdp", callbacks=ewc, on_ranks=SHARING
    ),
    **relay("hsdp_again", FULL, "shared_fsdp", "hsdp", callbacks=ewc),
    **relay("qlora_fsdp", QLORA, None, "fsdp"),
    **relay("qlora_hsdp", QLORA, "qlora_fsdp", "hsdp", on_ranks=SHARING),
    **relay("all_share", SINKS, None, "fsdp", family="gpt_oss", on_ranks={"sequence_parallel": 4}),
    **relay("shared_rewards", FULL, None, "fsdp", family="reward", make=ranked, on_ranks=SHARING),
    **relay("shared_pairs", {**FULL, "objective": Ranking()}, None, "ddp", make=preferences, on_ranks=SHARING),
}


@contextmanager
def as_if_large():
    with (
        patch.dict(checkpointer.ONE_FILE_BYTES, sharded=0, replicated=0),
        patch.object(export, "FILE_BYTES", 20000),
    ):
        yield


def outcome_of(case, setting):
    """Run a case, and return "ran", "refused" with the reason, or a traceback."""
    try:
        with as_if_large() if case.in_parts or "NODES" in os.environ else nullcontext():
            case.run(case, setting)
    except UsageError as error:
        return f"refused: {error}"
    except Exception:
        return traceback.format_exc()
    return "ran"


def main(models, out, strategy, *names):
    report.write_report = lambda folder: None
    for name in names or CASES:
        case = (CASES | ON_TWO_NODES)[name]
        if strategy in case.not_under:
            continue
        outcome = outcome_of(case, Setting(Path(models), Path(out, name), strategy))
        print("CASE", json.dumps([name, outcome]), flush=True)
        if outcome.startswith("Traceback"):  # the ranks are no longer in step
            break


if __name__ == "__main__":
    main(*sys.argv[1:])
