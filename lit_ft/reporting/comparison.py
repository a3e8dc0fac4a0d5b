"""Several runs side by side: the options that differ, what each cost, and their ranking by each score.

Runs are ranked together only where they were scored on the same rows in the same way, which a score's basis tells.
"""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import yaml

from lit_ft.common.errors import UsageError, as_usage_error
from lit_ft.common.options import flatten_config
from lit_ft.metrics.intervals import Estimate, mean_of
from lit_ft.reporting import changes, sequence_file
from lit_ft.reporting.changes import HIGHER_IS_BETTER, ScoreChange
from lit_ft.reporting.folder import RunInfo, holds_a_run, read_run
from lit_ft.reporting.history import History
from lit_ft.reporting.row_scores import RowScore
from lit_ft.reporting.summary import LARGE_DRIFT

_UNTELLING_OPTIONS = ("trainer.default_root_dir", "trainer.logger", "trainer.enable_progress_bar", "data.cache_dir")


@dataclass
class ComparedRun:
    """What a comparison reads from one run's folder."""

    name: str
    folder: Path
    info: RunInfo
    history: History
    options: dict[str, object]

    @classmethod
    def read(cls, name: str, folder: Path) -> "ComparedRun":
        """Read a fit's folder, or one in which a model was only validated or tested."""
        if (folder / sequence_file.NAME).is_file():
            raise UsageError(f"{folder} holds a sequence. Name one of its runs, in {folder / 'tasks'}.")
        history = History.from_run_folder(folder)
        if not (holds_a_run(folder) or history.records):
            raise UsageError(f"{folder} holds no run: it has no metrics.csv.")

        config = folder / "config.yaml"
        with as_usage_error(f"Can't read {config}"):
            options = flatten_config(yaml.safe_load(config.read_bytes()) or {}) if config.exists() else {}
        return cls(name, folder, read_run(folder), history, options)

    @property
    def figures(self) -> dict[str, float | None]:
        """The run's steps, its best step, its drift, its seconds of training and its peak memory, where it has them."""
        records, cost = self.history.fit_records, self.info.get("cost", {})
        return {
            "steps": int(records[-1]["step"]) if records else None,
            "best_step": (self.info.get("best") or {}).get("step"),
            "drift": (self.info.get("drift") or {}).get("value"),
            "seconds": cost.get("seconds"),
            "peak_bytes": cost.get("peak_bytes"),
        }


class Place(NamedTuple):
    """One run's score in a ranking."""

    run: str
    score: Estimate
    against_first: ScoreChange | None
    """The change from the first run's score to this one, on the same rows. The first run has none."""


class Ranking(NamedTuple):
    """The runs that have one score on the same rows, from the best to the worst if the score has a direction."""

    stage: str
    set_name: str
    score: str
    rows: int | None
    places: list[Place]


class Comparison:
    """The comparison of the runs in some folders."""

    def __init__(self, folders: Sequence[Path]) -> None:
        folders = list({folder.resolve(): folder for folder in folders}.values())
        if len(folders) < 2:
            raise UsageError("Name two runs or more to compare.")
        self.runs = list(map(ComparedRun.read, _short_names(folders), folders))
        self.rankings = _rank(self.runs)

    @property
    def differing_options(self) -> list[str]:
        """The names of the options in which the fits differ. A folder without a fit has none to differ in."""
        configs = [run.options for run in self.runs if run.options]
        names = dict.fromkeys(
            name for options in configs for name in options if not name.startswith(_UNTELLING_OPTIONS)
        )
        # A config that was written from Python lacks the options that it left at their defaults.
        parsed = [options for options in configs if "drift" in options]
        is_mixed = 0 < len(parsed) < len(configs)
        shared_names = [name for name in names if not is_mixed or all(name in options for options in configs)]
        return [name for name in shared_names if len({repr(options.get(name)) for options in configs}) > 1]

    @property
    def main_rankings(self) -> list[Ranking]:
        """For each set, the ranking by the most important score in which any run isn't at zero."""
        main: dict[tuple[str, str, frozenset[str]], Ranking] = {}
        for ranking in self.rankings:  # they are in order of importance
            if any(place.score.value for place in ranking.places):
                runs = frozenset(place.run for place in ranking.places)
                covered = [key for key in main if key[:2] == ranking[:2] and runs <= key[2]]
                if not covered:
                    main[ranking.stage, ranking.set_name, runs] = ranking
        return list(main.values())

    @property
    def notes(self) -> list[str]:
        """Sentences on runs that are unfinished or have drifted far, and on sets that do not rank all the runs."""
        notes = [
            f"{run.name} has not finished: it is {run.info['status']}."
            for run in self.runs
            if run.info.get("status", "finished").split()[0] != "finished" and "stopped early" not in run.info["status"]
        ]
        notes += [
            f"{run.name} has a drift of {drift:.3f}, so it has probably lost general abilities."
            for run in self.runs
            if (drift := run.figures["drift"] or 0) > LARGE_DRIFT
        ]
        ranked = {place.run for ranking in self.rankings for place in ranking.places}
        notes += [
            f"{run.name} has no scores. Give it data.val or data.test." for run in self.runs if run.name not in ranked
        ]
        if any(len(ranking.places) < len(ranked) for ranking in self.main_rankings):
            notes.append(
                "Runs that were scored on different data, or by different losses, are not ranked together. "
                "`lit-ft test` in each run's folder scores them on one file."
            )
        return notes


def _short_names(folders: Sequence[Path]) -> list[str]:
    """Return the folders' paths without the start that all of them share."""
    resolved = [folder.resolve() for folder in folders]
    shared = Path(os.path.commonpath([folder.parent for folder in resolved]))
    return [folder.relative_to(shared).as_posix() for folder in resolved]


def _rank(runs: Sequence[ComparedRun]) -> list[Ranking]:
    """Return a ranking for each score and basis: those of test sets first, and the more important scores first."""
    groups: dict[tuple[str, str, str], list[tuple[str, str, RowScore]]] = defaultdict(list)
    for run in runs:
        for stage in ("test", "val"):
            for name, score in changes.result_scores(
                run.folder, run.history, stage, run.info.get("exported_step")
            ).items():
                basis = score.basis or f"{run.name} {name}"  # what isn't known to match is ranked alone
                groups[stage, name.rpartition("/")[2], basis].append((run.name, name, score))

    rankings = [_ranking(stage, score_name, scores) for (stage, score_name, _), scores in groups.items()]
    importance = {name: place for place, name in enumerate(HIGHER_IS_BETTER)}
    return sorted(rankings, key=lambda entry: (entry.stage, entry.set_name, importance.get(entry.score, math.inf)))


def _ranking(stage: str, score_name: str, scores: list[tuple[str, str, RowScore]]) -> Ranking:
    """Return the ranking by one score. Each entry has a run's name, its name for the score, and the score."""
    if score_name in HIGHER_IS_BETTER:
        sign = -1 if HIGHER_IS_BETTER[score_name] else 1
        scores = sorted(scores, key=lambda entry: (math.isnan(entry[2].value), sign * entry[2].value))

    _, name, first = scores[0]
    places = []
    for run, _, score in scores:
        margin = math.nan if score.row_values is None else mean_of(score.row_values).margin
        change = None if score is first else changes.compare(stage, name, first, score)
        places.append(Place(run, Estimate(score.value, margin), change))
    return Ranking(stage, name.rpartition("/")[0], score_name, first.rows or None, places)
