"""The choices that a combination is drawn from, and the pairs of them that lit-ft refuses.

To add a feature to the search, add an entry here. Each choice has a name that no other choice has.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import NamedTuple

from lightning import Callback
from lightning.pytorch.callbacks import EMAWeightAveraging

from lit_ft import DPO, EWC, GRPO, KTO, ORPO, Distill, Drift, EarlyStopWithRestart, LwF, SimPO
from lit_ft.training.run import run_of
from tests import architectures, tiny, tiny_vision
from tests.objectives.best_of_two import BestOfTwo

STEP_ROWS = 4
STEPS = 4


class Combination(NamedTuple):
    """One choice on each axis. The last two, and streaming in order, must not change the result."""

    objective: str
    adapter: str
    quantization: str
    guard: str
    reading: str
    family: str
    division: str
    resume: str

    def __str__(self):
        return ",".join(self)

    def simplest(self):
        """Return the same run as one padded batch a step, in one process that is never interrupted."""
        restarts = self.guard in ("restart", "all_guards")  # a restart shuffles a stream in another way
        reading = "cached_in_order" if self.reading == "streamed_in_order" and not restarts else self.reading
        return self._replace(reading=reading, division="padded", resume="unbroken")


@dataclass
class Loss:
    """An objective, built from the `Material`, and the kind of rows that it trains on."""

    build: Callable | None
    """None stands for a `SequenceClassifier`, whose rows decide its loss."""
    rows: str = "completions"


@dataclass
class Guard:
    """Callbacks, built from the options that an EWC among them needs, and whether earlier rows are replayed."""

    callbacks: Callable = lambda ewc_options: []
    replays: bool = False


@dataclass
class Division:
    """How the rows of a step are divided between ranks, micro-batches and passes."""

    accumulation: int = 1
    model: dict = field(default_factory=dict)
    strategy: str | None = None
    """With a strategy, the run has two ranks."""


def _grpo(**options):
    """The reward is named, so that a run's `config.yaml` can hold it."""
    return GRPO("tests.objectives.grpo.rewards.graded", num_generations=3, max_completion_length=3, **options)


OBJECTIVES = {
    "sft": Loss(lambda material: None),
    "dpo": Loss(lambda material: DPO(sft_weight=0.1), "pairs"),
    "orpo": Loss(lambda material: ORPO(), "pairs"),
    "kto": Loss(lambda material: KTO(), "verdicts"),
    "distill": Loss(lambda material: Distill(material.teacher, "jsd")),
    "sampled": Loss(lambda material: BestOfTwo()),
    "dpo_precomputed": Loss(lambda material: DPO(precompute=True), "pairs"),
    "simpo": Loss(lambda material: SimPO(), "pairs"),
    "sampled_grpo": Loss(lambda material: _grpo()),
    "sampled_grpo_iterated": Loss(lambda material: _grpo(num_iterations=3, beta=0.1, temperature=0.8)),
    "distill_on_policy": Loss(
        lambda material: Distill(material.teacher, "reverse", on_policy=0.5, max_completion_length=3)
    ),
    "classifier": Loss(None, "single_label_classification"),
    "multi_label": Loss(None, "multi_label_classification"),
    "regressor": Loss(None, "regression"),
    "reward_model": Loss(None, "pairs"),
}
CLASSIFIERS = [name for name, loss in OBJECTIVES.items() if loss.build is None]
DISTILLATIONS = [name for name in OBJECTIVES if name.startswith("distill")]

_LORA = {"r": 3}
_ADDED_TOKENS = {"special_tokens": {"extra": [" cat sat", " dog ran"]}}
# With `saved_`, the run starts from the export of a run that had the adapter of that name.
ADAPTERS = {
    "full": {},
    "lora": {"lora": _LORA},
    "dora": {"lora": {**_LORA, "use_dora": True}},
    "saved_lora": {},
    "saved_dora": {},
    "saved_lora_added_tokens": {},
    "lora_added_tokens": {"lora": _LORA, **_ADDED_TOKENS},
    "full_added_tokens": _ADDED_TOKENS,
    "full_upper_layers": {"freeze_layers": 1},
    "lora_upper_layers": {"lora": {**_LORA, "use_rslora": True}, "freeze_layers": 1},
    "lora_and_head": {"lora": {**_LORA, "modules_to_save": ["lm_head"]}},
    "lora_experts": {"lora": {**_LORA, "experts": True}},
}

QUANTIZATIONS = {"unquantized": None, "nf4": "nf4", "int8": "int8"}


class DivergesOnce(Callback):
    """Scores each validation better than the last, except the last one of the first attempt."""

    def setup(self, trainer, module, stage):
        real_results = module.evaluation.results

        def results(*arguments):
            diverges = trainer.global_step == STEPS and not run_of(trainer).restarts
            return {**real_results(*arguments), "val/val/scripted": 100.0 if diverges else 10.0 - trainer.global_step}

        module.evaluation.results = results


class Averaged(EMAWeightAveraging):
    """Lightning's moving average, with a decay that four steps can show."""

    def __init__(self):
        super().__init__(decay=0.5)


def _restart():
    return [DivergesOnce(), EarlyStopWithRestart("val/val/scripted", patience=1)]


GUARDS = {
    "unguarded": Guard(),
    "ewc": Guard(lambda ewc_options: [EWC(30, **ewc_options)]),
    "lwf": Guard(lambda ewc_options: [LwF(0.5)]),
    "keep": Guard(lambda ewc_options: [LwF(3, 1, reference="self", examples_per_step=1), Drift()]),
    "replay": Guard(replays=True),
    "restart": Guard(lambda ewc_options: _restart()),
    "all_guards": Guard(lambda ewc_options: [EWC(30, **ewc_options), LwF(reference="replay"), *_restart()], True),
    "averaged": Guard(lambda ewc_options: [Averaged()]),
}

READINGS = {
    "cached": {},
    "streamed": {"streaming": True},
    "streamed_in_order": {"streaming": True, "shuffle": False},
    "cached_in_order": {"shuffle": False},
}

FAMILIES = {
    **{name: partial(tiny.save, name) for name in tiny.FAMILIES},
    **{name: partial(architectures.save, name) for name in architectures.ALL if name not in tiny.FAMILIES},
    **{f"vision_{name}": partial(tiny_vision.save, name) for name in ("llava", "idefics3", "gemma3")},
    "fused": partial(tiny.save, "qwen3", intermediate_size=512),  # wide enough for fused blocks
    "qwen2": partial(architectures.save, "qwen2", vocab_size=len(tiny.tokenizer()) + 1),  # its tokenizer adds a token
}

DIVISIONS = {
    "accumulated": Division(4),
    "short_passes": Division(1, {"pass_tokens": 25, "activation_checkpointing": True}),
    "ddp": Division(2, strategy="ddp"),
    "fsdp": Division(1, {"pass_tokens": 25}, "fsdp"),
    "zero_2": Division(2, strategy="deepspeed_stage_2"),
    "padded": Division(1, {"packing": False}),
    "padded_passes": Division(2, {"packing": False, "pass_tokens": 25}),
    "packed": Division(),
    "one_block_checkpointed": Division(2, {"activation_checkpointing": 1}),
    "offloaded": Division(2, {"activation_offload": True}),
    "zero_3": Division(1, strategy="deepspeed_stage_3"),
    "sequence_parallel": Division(1, {"sequence_parallel": 2}, "ddp"),
}

RESUMES = ["unbroken", "killed", "notebook", "loaded", "moved", "command_line", "terminated", "extended"]
"""`tests.search.runs` has a function of each name."""

EVERY_CHOICE = Combination(OBJECTIVES, ADAPTERS, QUANTIZATIONS, GUARDS, READINGS, FAMILIES, DIVISIONS, RESUMES)

IN_CI = Combination(
    objective=["sft", "dpo", "kto", "distill", "sampled_grpo"],
    adapter=["full", "lora", "dora", "saved_lora", "lora_added_tokens"],
    quantization=list(QUANTIZATIONS),
    guard=["unguarded", "ewc", "keep", "replay", "restart"],
    reading=["cached", "streamed", "streamed_in_order"],
    family=["fused", "mixtral", "qwen3_5_text", "bloom", "vision_llava"],
    division=["accumulated", "short_passes", "ddp", "fsdp", "zero_2"],
    resume=["unbroken", "killed", "notebook", "moved", "command_line"],
)
"""The choices of which CI runs every pair. The others are variants of these, which the longer search adds."""

_STREAMS = ["streamed", "streamed_in_order"]
_VISION = [name for name in FAMILIES if name.startswith("vision_")]
_REFUSALS = [
    (["nf4", "int8"], ["full", "full_added_tokens", "full_upper_layers"], "model.lora"),
    (["nf4", "int8"], ["zero_2", "zero_3"], "quantized"),
    (["nf4", "int8"], ["mamba"], "quantized"),
    (["int8"], ["fsdp"], "quantized"),
    (_STREAMS, ["replay", "all_guards"], "replay"),
    (_STREAMS, _VISION, "stream"),
    (DISTILLATIONS, _VISION, "images"),
    (DISTILLATIONS, [name for name in ADAPTERS if name.endswith("added_tokens")], "tokenizer"),
    (["dpo_precomputed"], _STREAMS, "read ahead"),
    (["sampled_grpo_iterated"], _STREAMS, "num_iterations"),
    (["keep"], _VISION, "text model"),
    (CLASSIFIERS, ["lwf", "keep", "all_guards"], "LwF"),
    (CLASSIFIERS, _VISION, "image"),
]
REFUSED = {pair: reason for first, second, reason in _REFUSALS for pair in product(first, second)}
"""Pairs of choices that can't be honoured, each with a word that its refusal must have."""
