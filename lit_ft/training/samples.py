"""Answers to a few rows at the end of a fit, for the report."""

from typing import Any

_SETS = 3
_ROWS_PER_SET = 4
_TOKENS = 48


def sample_predictions(trainer: Any) -> list[dict[str, Any]]:
    """Of validation rows, or of training rows if there are none. All ranks call this together."""
    module, data = trainer.lightning_module, trainer.datamodule
    samples, limit = [], min(_TOKENS, module.generation["max_new_tokens"])
    for one in (data.sets["val"] or data.sets["train"])[:_SETS]:
        few = one.first(_ROWS_PER_SET)
        batch = {**data.eval_loader(few)[0], "max_new_tokens": limit}
        with module.evaluating():
            own = trainer.strategy.predict_step(trainer.strategy.batch_to_device(batch), 0)
        for row in sorted(
            (row for rows in module.verbs.from_all_ranks(own) for row in rows), key=lambda row: row.place
        ):
            shown = {name: getattr(row, name) for name in ("set", "id", "prompt", "prediction", "target")}
            thumbnails = [picture.thumbnail() for picture in few.query(row.place, 0)[1].images]
            samples.append({**shown, "cut": len(row.token_ids) >= limit, "thumbnails": thumbnails})
    return samples
