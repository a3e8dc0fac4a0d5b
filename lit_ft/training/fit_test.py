"""Scoring `data.test` within a fit: with the starting model before the first step, and with the result after the last.

Lightning can't run its test loop inside a fit, so the batches go straight to the module's evaluation.
"""

import itertools
from collections.abc import Iterator

import torch
from tqdm.auto import tqdm

from lit_ft.common.batch import EvalBatch
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.common.overrides import in_eval_mode
from lit_ft.generation.checks import check_can_generate
from lit_ft.training.extension import KeepsTestAnswers
from lit_ft.training.run import Run, callbacks_of
from lit_ft.training.score_files import write_row_scores

_PROGRESS_DELAY_SECONDS = 5


def load_test_sets(run: Run) -> bool:
    """Read `data.test` for a fit, and return whether it is to be scored.

    A fault in it is a warning, because the fit can do without it.
    """
    data = run.data
    if data.sources["test"] is None or not run.trainer.limit_test_batches:
        return False
    if not run.keeps_files:
        log.info("A fit that keeps no files doesn't read data.test. `trainer.test` scores it.")
        return False
    try:
        data.load_for_fit("test")
        if any(test_set.has_query.any() for test_set in data.sets["test"]):
            check_can_generate(run.module.generation)
    except UsageError as error:
        data.sets.pop("test", None)
        log.warning(f"data.test can't be scored, and the fit goes on without it. {error}")
        return False
    return True


def score_test_sets(run: Run, step: int, is_start: bool) -> dict[str, float]:
    """Score the test sets with the present weights, which are those after `step`. All ranks call this together."""
    trainer, engine, evaluation = run.trainer, run.module.engine, run.module.evaluation
    writers = [callback for callback in callbacks_of(trainer) if isinstance(callback, KeepsTestAnswers)]
    evaluation.reset()
    with in_eval_mode(engine.network), torch.no_grad(), trainer.precision_plugin.forward_context():
        for batch in _test_batches(run, "Testing the starting model" if is_start else "Testing"):
            answers = evaluation.add(engine, batch, generate=True)
            for writer in writers:
                writer.add_test_answers(trainer, batch, answers, is_start)
        scores = evaluation.results("test", run.backend)
    evaluation.reset()  # frees the sampler's KV cache for training
    for writer in writers:
        writer.finish_test_answers(trainer)

    run.recorded_names.update(scores)
    if run.writes:
        write_row_scores(run, "test", step)
    for logger in trainer.loggers:
        logger.log_metrics(scores, step=step)
    return scores


def _test_batches(run: Run, description: str) -> Iterator[EvalBatch]:
    """Yield this rank's batches of all the test sets, as far as `trainer.limit_test_batches` allows."""
    is_hidden = run.trainer.progress_bar_callback is None or not run.trainer.is_global_zero
    for loader in run.data.test_dataloader():
        batches = itertools.islice(loader, loader.limited_length)
        options = {"delay": _PROGRESS_DELAY_SECONDS, "leave": False, "disable": is_hidden}
        yield from tqdm(batches, description, loader.limited_length, unit=" batches", **options)
