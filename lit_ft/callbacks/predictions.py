"""The callback that writes generated answers to disk as they come.

A set is one named dataset of the run, and each has a file of its own. A draft is the temporary file that is written
first, and is moved to the real name when it is complete.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, TextIO, cast

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer

from lit_ft.callbacks.best_samples import BestSamples
from lit_ft.common.batch import IGNORE, EvalBatch, Prediction, ScoredRow
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.common.files import atomic, draft_path, publish, remove, reporting_full_disk, safe_file_name, write_lock
from lit_ft.common.options import as_list
from lit_ft.generation.sampler import answers_per_prompt
from lit_ft.modules.causal import CausalLM
from lit_ft.reporting.mistakes import as_line
from lit_ft.training.extension import Extension
from lit_ft.training.run import run_of

_LINE_SEPARATORS = "\x85\u2028\u2029"  # legal in a JSON string, but some readers end a line there
_ID_DTYPE = "<i4"


class _Line(NamedTuple):
    """One line of a file of predictions."""

    fields: Mapping[str, object]
    token_ids: Sequence[int] = ()


class PredictionWriter(Extension, Callback):
    """Writes `predictions/<set>.jsonl` in `test` and `predict`, and for a fit's `data.test`, in input order.

    A file of them can be trained on.

    Args:
        folder: Where the files go. The default is `predictions` in the run's folder.
        token_ids: Also write the generated ids to `<set>.npy`, one row each, padded with -100.
        on_validation: Also generate at each validation, to `step-<step>/<set>.jsonl`, and score the answers.
        reward_funcs: Rewards as `GRPO` takes them. `predict` then writes only the answer with the highest sum, of each
            row's `model.generation.num_return_sequences`.
        min_reward: Leave out the rows whose best answer has a lower reward than this, or none.
    """

    def __init__(
        self,
        folder: str | Path | None = None,
        token_ids: bool = False,
        on_validation: bool = False,
        *,
        reward_funcs: list[str | Callable[..., object]] | str | Callable[..., object] | None = None,
        min_reward: float | None = None,
    ) -> None:
        self.folder = folder
        self.token_ids = token_ids
        self.on_validation = on_validation
        self.reward_funcs: list[str | Callable[..., object]] = as_list(reward_funcs)
        self.min_reward = min_reward
        if not all(isinstance(spec, str) or callable(spec) for spec in self.reward_funcs):
            raise UsageError("PredictionWriter.reward_funcs takes rewards such as exact_match or file.py:name.")
        if min_reward is not None and (not self.reward_funcs or math.isnan(min_reward)):
            raise UsageError("PredictionWriter.min_reward must be a number, and needs reward_funcs.")

        self._best_samples: BestSamples | None = None
        self._open_files: dict[str, _PredictionFile] = {}
        """The files that are being written, by the name of their set."""

    @property
    def rewards_predictions(self) -> bool:
        """Whether the writer has rewards."""
        return bool(self.reward_funcs)

    def setup(self, trainer: Trainer, pl_module: CausalLM, stage: str) -> None:
        """Have the module generate in validation if this writer asks for that, and load the rewards of `predict`."""
        if not pl_module.spec.generates and (self.token_ids or self.reward_funcs):
            raise UsageError("A classifier generates nothing. Remove PredictionWriter.token_ids and reward_funcs.")
        pl_module.evaluation.generates_in_validation |= self.on_validation
        self._best_samples = None
        if self.reward_funcs and stage == "predict":
            self._best_samples = BestSamples(run_of(trainer), self.reward_funcs, self.min_reward)

    def teardown(self, trainer: Trainer, pl_module: CausalLM, stage: str) -> None:
        """Turn generation in validation off again, so that a later run without this writer does not generate."""
        pl_module.evaluation.generates_in_validation = False
        self._best_samples = None

    def _write_batch(
        self,
        trainer: Trainer,
        pl_module: CausalLM,
        outputs: list[Prediction],
        batch: EvalBatch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Write a batch's predictions. Those of a fit's validation go into a folder for the step."""
        is_validation = trainer.validating or trainer.sanity_checking
        if self.on_validation or not is_validation:
            subfolder = f"step-{trainer.global_step:08d}" if trainer.state.fn == "fit" else ""
            self._write(trainer, batch, outputs, subfolder)

    def add_test_answers(self, trainer: Trainer, batch: EvalBatch, answers: list[Prediction], is_start: bool) -> None:
        """Write the answers of a test within a fit. The starting model's go into the folder `start`."""
        self._write(trainer, batch, answers, "start" if is_start else "")

    def finish_test_answers(self, trainer: Trainer) -> None:
        """Put the files of a test within a fit in their places."""
        self._publish_files(trainer, trainer.lightning_module)

    def _write(self, trainer: Trainer, batch: EvalBatch, outputs: list[Prediction], subfolder: str) -> None:
        """Gather every rank's predictions for a batch, and on rank 0 add them to their set's file."""
        if batch.prompts is None and batch.groups is None:
            return

        # Predictions travel to rank 0 batch by batch, so nodes need no shared folder and nobody holds them all.
        lines_by_row = self._gather_lines(cast(CausalLM, trainer.lightning_module), batch, outputs)
        if not trainer.is_global_zero:
            return

        folder = Path(self.folder or Path(trainer.default_root_dir, "predictions"))
        path = folder / subfolder / f"{safe_file_name(batch.set)}.jsonl"

        with reporting_full_disk(path):
            if batch.set not in self._open_files:
                self._open_files[batch.set] = _PredictionFile(path, self.token_ids)
            self._open_files[batch.set].add(lines_by_row)

    def _gather_lines(
        self, module: CausalLM, batch: EvalBatch, predictions: list[Prediction]
    ) -> dict[int, list[_Line]]:
        """Return the lines of every rank's rows, by the row's number. All ranks call this together."""
        lines_by_row: dict[int, list[_Line]] = {}
        if self._best_samples is not None:
            for best in self._best_samples.choose(batch, predictions):
                fields = {
                    "sample": best.prediction.sample,
                    "reward": best.reward,
                    "sample_rewards": best.sample_rewards,
                }
                is_kept = self._best_samples.is_kept(best)
                lines_by_row[best.prediction.number] = [_line_of(best.prediction, fields)] if is_kept else []
            return lines_by_row

        has_several = module.trainer.predicting and answers_per_prompt(module.generation) > 1
        for of_rank in module.engine.backend.all_gather_object(predictions):
            for prediction in of_rank:
                if isinstance(prediction, ScoredRow):
                    line = _Line(as_line(prediction))
                else:
                    line = _line_of(prediction, {"sample": prediction.sample} if has_several else {})
                lines_by_row.setdefault(prediction.number, []).append(line)
        return lines_by_row

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _write_batch

    def _publish_files(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Complete each set's file, and put it in its place."""
        for set_name, file in list(self._open_files.items()):
            with reporting_full_disk(file.path):
                file.finish()
            del self._open_files[set_name]  # only now, so that a file that fails is discarded
            if self._best_samples is not None:
                self._best_samples.log_outcome(set_name)
            if trainer.state.fn != "fit":
                log.info(f"Predictions: {file.path}")

    on_validation_end = on_test_end = on_predict_end = _publish_files

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Discard the unfinished files, which leaves any earlier ones as they were."""
        while self._open_files:
            _, file = self._open_files.popitem()
            file.discard()


class _PredictionFile:
    """One set's predictions, written as a draft that replaces an earlier file only when it is whole."""

    def __init__(self, path: Path, token_ids: bool) -> None:
        """With `token_ids`, the generated ids go to a `.npy` file beside `path` too."""
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        self._lock = ExitStack()
        self._lock.enter_context(write_lock(path, path.with_name(f".{path.name}.lock"), "write to another folder"))

        self._jsonl_draft = draft_path(path).open("w", encoding="utf-8")
        self._ids_draft = draft_path(path.with_suffix(".ids")).open("w+") if token_ids else None
        """Each prediction's ids as a line of text, since the width of their array is known only at the end."""
        self._early_lines: dict[int, list[_Line]] = {}
        """The lines that came before those of earlier rows, by their row's number."""
        self._next_row = 0
        self._lines_written = 0
        self._most_tokens = 0

    def add(self, lines_by_row: Mapping[int, list[_Line]]) -> None:
        """Write as many lines as can be written in the order of their rows, and hold the others back."""
        self._early_lines.update(lines_by_row)
        while self._next_row in self._early_lines:
            self._write(self._early_lines.pop(self._next_row))
            self._next_row += 1

    def _write(self, lines: list[_Line]) -> None:
        for fields, token_ids in lines:
            print(_to_json(fields), file=self._jsonl_draft)
            if self._ids_draft is not None:
                print(*token_ids, file=self._ids_draft)
            self._lines_written += 1
            self._most_tokens = max(self._most_tokens, len(token_ids))

    def finish(self) -> None:
        """Write what has been held back, and replace the earlier files."""
        for number in sorted(self._early_lines):  # with a limit on batches, some rows never come
            self._write(self._early_lines[number])
        self._jsonl_draft.close()

        remove(self.path.with_suffix(".npy"))  # an earlier run's ids would not match
        publish(draft_path(self.path), self.path)
        if self._ids_draft is not None:
            self._write_id_array(self._ids_draft)
        self.discard()

    def _write_id_array(self, id_lines: TextIO) -> None:
        """Convert the lines of ids to a `.npy` file of shape (rows, most tokens), padded with -100."""
        id_lines.seek(0)
        header = {"descr": _ID_DTYPE, "fortran_order": False, "shape": (self._lines_written, self._most_tokens)}

        # `open_memmap` would be shorter, but a mapped file on a full disk kills the process.
        with atomic(self.path.with_suffix(".npy")) as draft, draft.open("wb") as array_file:
            np.lib.format.write_array_header_1_0(array_file, header)
            for line in id_lines:
                ids = [int(token) for token in line.split()]
                padding = [IGNORE] * (self._most_tokens - len(ids))
                array_file.write(np.array(ids + padding, _ID_DTYPE).tobytes())

    def discard(self) -> None:
        """Close and remove whatever drafts are left, and release the lock."""
        for draft in filter(None, (self._jsonl_draft, self._ids_draft)):
            with suppress(OSError):  # on a full disk, closing fails to write what is buffered
                draft.close()
            remove(Path(draft.name))
        self._lock.close()


def _line_of(prediction: Prediction, extra_fields: Mapping[str, object]) -> _Line:
    """Return a generated answer as a line, without the fields that are empty or would repeat another."""
    fields: dict[str, object] = {"id": prediction.id, "prompt": prediction.prompt, "prediction": prediction.prediction}
    if prediction.answer != prediction.prediction:
        fields |= {"reasoning": prediction.reasoning, "answer": prediction.answer}
    if prediction.tool_calls:
        fields["tool_calls"] = prediction.tool_calls
    if prediction.images:
        fields["images"] = prediction.images
    if prediction.target is not None:
        fields["target"] = prediction.target
    if prediction.target_answer not in (prediction.target, None):
        fields["target_answer"] = prediction.target_answer
    fields |= {"finish_reason": prediction.finish_reason, **extra_fields, **prediction.request}
    return _Line(fields, prediction.token_ids)


def _to_json(fields: Mapping[str, object]) -> str:
    """Return some fields as one line of JSON."""
    line = json.dumps(fields, ensure_ascii=False)
    for separator in _LINE_SEPARATORS:
        line = line.replace(separator, f"\\u{ord(separator):04x}")
    return line
