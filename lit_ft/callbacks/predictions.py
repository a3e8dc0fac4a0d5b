"""Generated answers, written to disk as they come."""

import json
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer

from lit_ft.common.batch import IGNORE, EvalBatch, Prediction
from lit_ft.common.console import log
from lit_ft.common.files import atomic, draft_of, file_name, publish, remove, sole_writer, writing
from lit_ft.modules.causal import CausalLM


class PredictionWriter(Callback):
    """Writes `predictions/<set>.jsonl` in `test` and `predict`, in input order. A file of them can be trained on.

    Args:
        folder: Where the files go. The default is `predictions` in the run's folder.
        token_ids: Also write the generated ids to `<set>.npy`, one row each, padded with -100.
        on_validation: Also generate at each validation, to `step-<step>/<set>.jsonl`, and score the answers.
    """

    def __init__(self, folder: str | Path | None = None, token_ids: bool = False, on_validation: bool = False) -> None:
        self.folder, self.token_ids, self.on_validation = folder, token_ids, on_validation
        self._dumps: dict[str, _Dump] = {}

    def setup(self, trainer: Trainer, pl_module: CausalLM, stage: str) -> None:
        pl_module.evaluation.generates_in_validation |= self.on_validation

    def teardown(self, trainer: Trainer, pl_module: CausalLM, stage: str) -> None:
        pl_module.evaluation.generates_in_validation = False

    def _add(
        self,
        trainer: Trainer,
        pl_module: CausalLM,
        outputs: list[Prediction],
        batch: EvalBatch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if batch.prompts is None or ((trainer.validating or trainer.sanity_checking) and not self.on_validation):
            return
        # Rows travel to rank 0 batch by batch, so nodes need no shared folder and nobody holds them all.
        rows = [row for rows in pl_module.engine.backend.all_gather_object(outputs) for row in rows]
        if not trainer.is_global_zero:
            return
        folder = Path(self.folder or Path(trainer.default_root_dir, "predictions"))
        folder /= f"step-{trainer.global_step:08d}" if trainer.state.fn == "fit" else ""
        with writing(path := folder / f"{file_name(batch.set)}.jsonl"):
            if batch.set not in self._dumps:
                self._dumps[batch.set] = _Dump(path, self.token_ids)
            self._dumps[batch.set].add(rows)

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _add

    def _finish(self, trainer: Trainer, pl_module: LightningModule) -> None:
        while self._dumps:
            name, dump = next(iter(self._dumps.items()))
            with writing(dump.path):
                dump.finish()
            del self._dumps[name]
            if trainer.state.fn != "fit":
                log.info(f"Predictions: {dump.path}")

    on_validation_end = on_test_end = on_predict_end = _finish

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        while self._dumps:
            self._dumps.popitem()[1].discard()


class _Dump:
    """One set's file. It replaces an earlier one only when it is whole."""

    def __init__(self, path: Path, token_ids: bool) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        self._lock = ExitStack()
        self._lock.enter_context(sole_writer(path, path.with_name(f".{path.name}.lock"), "write to another folder"))
        self._lines = draft_of(path).open("w", encoding="utf-8")
        self._ids = draft_of(path.with_suffix(".ids")).open("w+") if token_ids else None
        self._waiting: dict[int, Prediction] = {}
        self._written = self._width = 0

    def add(self, rows: list[Prediction]) -> None:
        self._waiting.update((row.number, row) for row in rows)
        while self._written in self._waiting:
            self._write(self._waiting.pop(self._written))

    def _write(self, row: Prediction) -> None:
        fields: dict[str, Any] = {"id": row.id, "prompt": row.prompt, "prediction": row.prediction}
        fields |= {"reasoning": row.reasoning, "answer": row.answer} if row.answer != row.prediction else {}
        fields |= {name: value for name in ("tool_calls", "images") if (value := getattr(row, name))}
        fields |= {} if row.target is None else {"target": row.target}
        fields |= {} if row.target_answer in (row.target, None) else {"target_answer": row.target_answer}
        line = json.dumps({**fields, "finish_reason": row.finish_reason, **row.request}, ensure_ascii=False)
        for separator in "\x85\u2028\u2029":  # legal in JSON, but some readers end a line there
            line = line.replace(separator, f"\\u{ord(separator):04x}")
        print(line, file=self._lines)
        if self._ids is not None:
            print(*row.token_ids, file=self._ids)
        self._written, self._width = self._written + 1, max(self._width, len(row.token_ids))

    def finish(self) -> None:
        for number in sorted(self._waiting):  # with a limit on batches, some rows never come
            self._write(self._waiting[number])
        self._lines.close()
        remove(self.path.with_suffix(".npy"))  # an earlier run's would no longer match
        publish(draft_of(self.path), self.path)
        if self._ids is not None:
            self._ids.seek(0)
            # Not `open_memmap`: a mapped file on a full disk kills the process.
            with atomic(self.path.with_suffix(".npy")) as draft, draft.open("wb") as stream:
                header = {"descr": "<i4", "fortran_order": False, "shape": (self._written, self._width)}
                np.lib.format.write_array_header_1_0(stream, header)
                for ids in map(str.split, self._ids):
                    stream.write(np.array([*map(int, ids), *[IGNORE] * (self._width - len(ids))], "<i4").tobytes())
        self.discard()

    def discard(self) -> None:
        for stream in filter(None, (self._lines, self._ids)):
            with suppress(OSError):  # on a full disk, it fails to write what it has buffered
                stream.close()
            remove(Path(stream.name))
        self._lock.close()
