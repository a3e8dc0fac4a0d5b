"""Generated rows that stand in for a task's own in later replay (pseudo-rehearsal, as in LAMOL, Sun et al. 2020).

Replay mixes rows of earlier tasks into a later task's training, so that the model doesn't forget them. With
`data.replay_source=generated` the model makes those rows up, and the real ones need not be kept for it.

A copy of the task's model, the prompt writer, briefly learns to write the task's prompts. The task's model then answers
the prompts that the copy writes. Later tasks distil on those rows.
"""

import gc
import json
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from transformers import PreTrainedTokenizerBase

from lit_ft.callbacks.lwf import GeneratedReplay
from lit_ft.common.batch import IGNORE
from lit_ft.common.console import format_count, log, quiet
from lit_ft.common.errors import UsageError
from lit_ft.common.files import remove, write_text
from lit_ft.data.base import PlannedData
from lit_ft.data.finetune import FineTuneData
from lit_ft.data.sets import SequenceSet
from lit_ft.generation.predictor import continue_prompts
from lit_ft.generation.self_generated import SAMPLING, SelfGenerator
from lit_ft.modules.causal import CausalLM
from lit_ft.modules.refusals import compute_dtype
from lit_ft.parallel import backend_for
from lit_ft.runs.sequence_settings import global_batch_size

FILE_NAME = "generated.jsonl"
"""The file of the generated rows, in the folder of their task's run."""

_WRITER_STEPS = 64
_TRIES_PER_ROW = 1.25  # some of the prompts that are written are cut off, or are repeats
_WRITER_TRAINER_OPTIONS = {
    "max_steps": _WRITER_STEPS,
    "max_epochs": -1,
    "limit_train_batches": None,
    "max_time": None,
    "logger": False,
    "enable_checkpointing": False,
    "val_check_interval": None,
}


class _PromptFormat(NamedTuple):
    """How the prompt writer reads and writes a task's prompts."""

    prefix_ids: list[int]
    """The tokens that all the prompts begin with, which it doesn't write."""
    suffix_ids: list[int]
    """The tokens that they all end with, such as the cue for an answer. It doesn't write these either."""
    start_ids: list[int]
    """The tokens that it is given: the prefix, or the end token if there is none."""
    end_id: int
    """The token with which it ends a prompt."""
    max_tokens: int
    """The most tokens that it has to write for one of the real prompts, with that end token."""


def check(task: SequenceSet, model: CausalLM) -> None:
    """Refuse a task whose rows can't be generated, before any training. They must be text prompts with one answer."""
    if task.kind == "prompts":
        raise UsageError(
            f"Rows that are generated like those of {task.name} have no targets or columns for a reward. "
            "Set data.replay_source=examples, or guard with EWC or LwF, which store no rows."
        )
    if model.spec.vision is not None or task.kind != "examples" or not task.has_query.any():
        raise UsageError(f"data.replay_source=generated needs text prompts with one answer each, unlike {task.name}.")


def build_distillation(files: Mapping[str, object], share: float, step_size: int) -> GeneratedReplay:
    """Return the callback that distils on the generated rows in these files.

    It adds so many of them to a step's `step_size` examples that they are about `share` of all its rows.
    """
    examples_per_step = max(1, round(step_size * share / (1 - share)))
    return GeneratedReplay(strength=1.0, temperature=4.0, reference=dict(files), examples_per_step=examples_per_step)


def write(folder: Path, task: SequenceSet, model: CausalLM, data: PlannedData, trainer: Mapping[str, Any]) -> None:
    """Generate rows like the task's, and write them to `FILE_NAME` in the folder. All ranks call this together.

    Args:
        folder: The folder of the task's run.
        task: The task's training set.
        model: The model that the task's run produced.
        data: The data module that the task was trained with.
        trainer: The arguments of the run's `Trainer`.
    """
    writer_folder = folder / "prompt_writer"
    options = {**trainer, **_WRITER_TRAINER_OPTIONS, "callbacks": [], "default_root_dir": writer_folder}
    writer_trainer = Trainer(**options)
    if writer_trainer.is_global_zero:
        remove(writer_folder)

    examples = task.select(task.has_query)  # the rows that have a prompt to answer
    step_size = global_batch_size(data, trainer, writer_trainer.world_size)
    sample = examples.sample(_WRITER_STEPS * step_size, data.seed)
    sample_prompts = _prompts_of(sample)
    prompt_format = _format_of(sample_prompts, model.tokenizer)

    log.info(f"A copy of the model learns to write prompts like those of {task.name}.")
    _train_writer(writer_trainer, model, data, sample_prompts, prompt_format)
    backend = backend_for(writer_trainer)
    dtype = compute_dtype(writer_trainer.precision)
    del writer_trainer  # with it go the trained copy and its optimizer
    gc.collect()

    def generate_rows() -> None:
        row_count = data.replay_memory_size(task)
        writer = model.changed(pretrained=writer_folder / "model")
        prompts = _write_prompts(SelfGenerator(writer.spec, dtype, backend, None), prompt_format, row_count, examples)
        if not prompts:
            raise UsageError(
                f"The model wrote no new prompt for {task.name}. Raise model.optim.lr, or replay examples."
            )

        generator = SelfGenerator(model.spec, dtype, backend, None)
        answers = _answer_prompts(generator, prompts, int(task.trained.max()), _usual_stop_token(sample))
        lines = [_json_line(model.tokenizer, prompt, answer) for prompt, answer in zip(prompts, answers, strict=True)]
        write_text(folder / FILE_NAME, "".join(lines))
        remove(writer_folder)
        log.info(f"{format_count(len(lines), 'generated row')} will stand in for {task.name}: {folder / FILE_NAME}")

    backend.on_rank_zero(generate_rows)


def _prompts_of(examples: SequenceSet) -> list[list[int]]:
    """Return the tokens of each example's prompt."""
    # `query` returns a record of the row for predictions, which the 0 only numbers, and then the encoded prompt.
    return [examples.query(index, 0)[1].input_ids for index in range(len(examples))]


def _format_of(prompts: list[list[int]], tokenizer: PreTrainedTokenizerBase) -> _PromptFormat:
    """Return the format in which a prompt writer can learn these prompts, which are lists of token ids."""
    prefix_ids = _common_prefix(prompts)
    after_prefix = [prompt[len(prefix_ids) :] for prompt in prompts]
    suffix_ids = _common_suffix(after_prefix)
    start_ids = prefix_ids or [tokenizer.eos_token_id]
    max_tokens = max(map(len, after_prefix)) - len(suffix_ids) + 1
    return _PromptFormat(prefix_ids, suffix_ids, start_ids, _unused_token(tokenizer, prompts), max_tokens)


def _common_prefix(sequences: list[list[int]]) -> list[int]:
    return list(os.path.commonprefix(sequences))  # noqa: RUF071


def _common_suffix(sequences: list[list[int]]) -> list[int]:
    reversed_sequences = [sequence[::-1] for sequence in sequences]
    return _common_prefix(reversed_sequences)[::-1]


def _unused_token(tokenizer: PreTrainedTokenizerBase, prompts: list[list[int]]) -> int:
    """Return a token that none of the prompts has, and so can mark the end of one.

    The tokenizer's end token is tried first, but a chat template may end each message of a prompt with it.
    """
    used = {token for prompt in prompts for token in prompt}
    rare_signs = tokenizer.encode("~ ^ | §", add_special_tokens=False)
    return next(token for token in (tokenizer.eos_token_id, *rare_signs, *range(len(tokenizer))) if token not in used)


def _train_writer(
    trainer: Trainer, model: CausalLM, data: PlannedData, prompts: list[list[int]], prompt_format: _PromptFormat
) -> None:
    """Train a copy of the model to write the prompts. The trainer exports it to its folder."""
    start_ids = prompt_format.start_ids
    rows = []
    for prompt in prompts:
        middle_ids = prompt[len(prompt_format.prefix_ids) : len(prompt) - len(prompt_format.suffix_ids)]
        trained_ids = [*middle_ids, prompt_format.end_id]
        rows.append({"input_ids": start_ids + trained_ids, "labels": [IGNORE] * len(start_ids) + trained_ids})

    cache_dir = getattr(data, "cache_dir", None)
    with quiet():
        trainer.fit(
            model.changed(objective=None, loss=None, label_smoothing=0.0),
            FineTuneData(
                rows, batch_size=data.batch_size, seed=data.seed, cache_dir=cache_dir, max_length=data.max_length
            ),
        )


def _write_prompts(
    writer: SelfGenerator, prompt_format: _PromptFormat, row_count: int, examples: SequenceSet
) -> list[list[int]]:
    """Return up to `row_count` distinct prompts that the writer finished, none of which is among the `examples`."""
    settings = {**SAMPLING, "eos_token_id": prompt_format.end_id, "max_new_tokens": prompt_format.max_tokens}
    starts = [prompt_format.start_ids] * int(_TRIES_PER_ROW * row_count)
    written = writer.with_model(seed_offset=0, generate=lambda engine: continue_prompts(engine, starts, settings))

    finished = (ids for ids in written if 0 < len(ids) < prompt_format.max_tokens)
    prompts = dict.fromkeys((*prompt_format.prefix_ids, *ids, *prompt_format.suffix_ids) for ids in finished)
    for index in range(len(examples)):  # so that no example of the task is stored
        _, example_prompt = examples.query(index, 0)
        prompts.pop(tuple(example_prompt.input_ids), None)
    return [list(ids) for ids in prompts][:row_count]


def _answer_prompts(
    generator: SelfGenerator, prompts: list[list[int]], max_tokens: int, stop_id: int
) -> list[list[int]]:
    """Return the model's greedy answer to each prompt, followed by `stop_id` unless it was cut off."""
    settings = {"do_sample": False, "max_new_tokens": max_tokens}
    answers = generator.with_model(seed_offset=1, generate=lambda engine: continue_prompts(engine, prompts, settings))
    return [[*answer, stop_id] if len(answer) < max_tokens else answer for answer in answers]


def _usual_stop_token(examples: SequenceSet) -> int:
    """Return the token that most of the examples end with, so that generated answers can end with it too."""
    last_tokens = Counter(examples.group(index)[0].input_ids[-1] for index in range(len(examples)))
    [(token, _)] = last_tokens.most_common(1)
    return token


def _json_line(tokenizer: PreTrainedTokenizerBase, prompt: list[int], answer: list[int]) -> str:
    """Return a tokenized row that trains the answer, with its text under `reads` for whoever opens the file."""
    row = {
        "reads": tokenizer.decode(prompt + answer),
        "input_ids": prompt + answer,
        "labels": [IGNORE] * len(prompt) + answer,
    }
    return json.dumps(row, ensure_ascii=False) + "\n"
