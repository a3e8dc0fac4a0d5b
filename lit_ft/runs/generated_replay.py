"""Rows that stand in for a task's own in later replay (pseudo-rehearsal, as in LAMOL, Sun et al. 2020).

A copy of the task's model briefly learns to write the task's prompts. The model itself answers what the copy writes.
"""

import gc
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from transformers import PreTrainedTokenizerBase

from lit_ft.common.batch import IGNORE
from lit_ft.common.console import count, log, quiet
from lit_ft.common.errors import UsageError
from lit_ft.common.files import remove, write_text
from lit_ft.data.base import PlannedData
from lit_ft.data.finetune import FineTuneData
from lit_ft.data.sets import SequenceSet
from lit_ft.generation.own_text import SAMPLING, Author, in_batches
from lit_ft.generation.predictor import Predictor
from lit_ft.modules.causal import CausalLM
from lit_ft.modules.refusals import compute_dtype
from lit_ft.parallel import backend_for

NAME = "generated.jsonl"
_STEPS, _TRIES_PER_ROW = 64, 1.25


def check(task: SequenceSet, model: CausalLM) -> None:
    if model.builder.vision is not None or task.kind != "examples" or not task.has_query.any():
        raise UsageError(f"data.replay_source=generated needs text prompts with one answer each, unlike {task.name}.")


def write(folder: Path, task: SequenceSet, model: CausalLM, data: PlannedData, trainer: dict[str, Any]) -> None:
    """All ranks call this together. `model` is the task's result, and `trainer` has a `Trainer`'s arguments."""
    asked, scratch = task.select(task.has_query), folder / "prompt_writer"
    limits = {"max_steps": _STEPS, "max_epochs": -1, "limit_train_batches": None, "max_time": None}
    plain = {"callbacks": [], "logger": False, "enable_checkpointing": False, "val_check_interval": None}
    fit = Trainer(**{**trainer, **limits, **plain, "default_root_dir": scratch})
    if fit.is_global_zero:
        remove(scratch)
    sample = asked.sample(_STEPS * data.batch_size * fit.accumulate_grad_batches * fit.world_size, data.seed)
    prompts = [sample.query(index, 0)[1].input_ids for index in range(len(sample))]
    shared, end = os.path.commonprefix(prompts), _unused_token(model.tokenizer, prompts)  # noqa: RUF071
    start = list(shared) or [model.tokenizer.eos_token_id]
    own = ([*prompt[len(shared) :], end] for prompt in prompts)
    rows = [{"input_ids": [*start, *ids], "labels": [IGNORE] * len(start) + ids} for ids in own]
    log.info(f"A copy of the model learns to write prompts like those of {task.name}.")
    with quiet():
        cache: dict[str, Any] = {"cache_dir": getattr(data, "cache_dir", None), "max_length": data.max_length}
        fit.fit(
            model.changed(objective=None, loss=None, label_smoothing=0.0),
            FineTuneData(rows, batch_size=data.batch_size, seed=data.seed, **cache),
        )
    backend, dtype = backend_for(fit), compute_dtype(fit.precision)
    del fit
    gc.collect()

    def generate() -> None:
        size, longest = data.memory_size(task), max(map(len, prompts)) + 1
        writer = model.changed(pretrained=scratch / "model")
        with Author(writer.builder, dtype, backend, None).engine(0) as engine:
            predictor = Predictor(engine, {**SAMPLING, "eos_token_id": end})
            found = in_batches(predictor, [start] * int(_TRIES_PER_ROW * size), longest)
        new = {(*shared, *ids): None for ids in found if 0 < len(ids) < longest}
        for index in range(len(asked)):  # so that no example of the task is stored
            new.pop(tuple(asked.query(index, 0)[1].input_ids), None)
        if not new:
            raise UsageError(
                f"The model wrote no new prompt for {task.name}. Raise model.optim.lr, or replay examples."
            )
        with Author(model.builder, dtype, backend, None).engine(1) as engine:
            kept, limit = [list(ids) for ids in new][:size], int(task.trained.max())
            answers = in_batches(Predictor(engine, {"do_sample": False}), kept, limit)
        [(stop, _)] = Counter(sample.group(i)[0].input_ids[-1] for i in range(len(sample))).most_common(1)
        lines = [_row(model.tokenizer, p, a + [stop] * (len(a) < limit)) for p, a in zip(kept, answers, strict=True)]
        write_text(folder / NAME, "".join(lines))
        remove(scratch)
        log.info(f"{count(len(lines), 'generated row')} will stand in for {task.name}: {folder / NAME}")

    backend.on_rank_zero(generate)


def _unused_token(tokenizer: PreTrainedTokenizerBase, prompts: list[list[int]]) -> int:
    """To end a prompt with. That of a dialogue has the end token within it."""
    used, signs = (
        {token for prompt in prompts for token in prompt},
        tokenizer.encode("~ ^ | §", add_special_tokens=False),
    )
    return next(token for token in (tokenizer.eos_token_id, *signs, *range(len(tokenizer))) if token not in used)


def _row(tokenizer: PreTrainedTokenizerBase, prompt: list[int], answer: list[int]) -> str:
    row = {"reads": tokenizer.decode(prompt + answer), "input_ids": prompt + answer}
    return json.dumps({**row, "labels": [IGNORE] * len(prompt) + answer}, ensure_ascii=False) + "\n"
