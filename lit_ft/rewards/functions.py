"""One reward function: finding it by name, calling it as TRL would, and checking what it returns."""

import inspect
import math
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple, SupportsFloat

from lit_ft.common.errors import UsageError, check_choice, require_extra
from lit_ft.common.user_code import load_callable, name_of
from lit_ft.generation.rollouts import Answer
from lit_ft.processing.images import LazyImage
from lit_ft.rewards.built_in import BUILT_IN_REWARDS, BuiltInReward

RewardSpec = str | Callable[..., object]
"""A function in TRL's form, its import path, `file.py:name`, or the name of a built-in reward."""

_PROVIDED_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_MAX_QUOTED_CHARACTERS = 40


class CallContext(NamedTuple):
    """What a reward function is given besides the samples."""

    columns: Collection[str]
    """The columns that any row of the step has, on any rank. A row that lacks one gives None."""
    arguments: Mapping[str, object]
    """The arguments that are not lists over the samples, such as `trainer_state`."""


class Reward:
    """A source of one reward for each sample."""

    def __init__(self, name: str) -> None:
        self.name = name

    def check(self, columns: Collection[str], has_targets: bool) -> None:
        """Refuse data that the reward can't score. `columns` are those that any row has, in lower case."""
        raise NotImplementedError

    def __call__(self, answers: Sequence[Answer], context: CallContext) -> object | Awaitable[object]:
        """Return the answers' rewards, unchecked, or what to await for them."""
        raise NotImplementedError

    def read(self, returned: object, answers: Sequence[Answer]) -> list[float | None]:
        """Return what the reward has returned as a finite number or None for each answer, or else refuse it."""
        if hasattr(returned, "tolist"):
            returned = returned.tolist()
        if not isinstance(returned, Iterable) or isinstance(returned, str | Mapping):
            raise UsageError(
                f"The reward {self.name} returned {_quote(returned)} for {describe_rows(answers)}. "
                "It must return a list with a number or None for each completion."
            )

        values = list(returned)
        if len(values) != len(answers):
            raise UsageError(
                f"The reward {self.name} returned {len(values):,} values for the {len(answers):,} completions of "
                f"{describe_rows(answers)}. It must return one for each."
            )
        return [self._read_value(value, answer) for value, answer in zip(values, answers, strict=True)]

    def _read_value(self, value: object, answer: Answer) -> float | None:
        if value is None:
            return None
        is_number = isinstance(value, SupportsFloat) and math.prod(getattr(value, "shape", ())) == 1
        if not (is_number and math.isfinite(number := float(value))):  # type: ignore[arg-type]
            raise UsageError(
                f"The reward {self.name} returned {_quote(value)} for {describe_rows([answer])}. "
                "It must be a finite number, or None where the reward doesn't apply."
            )
        return number


class _NamedScore(Reward):
    """One of lit-ft's own scores."""

    def __init__(self, name: str, reward: BuiltInReward) -> None:
        super().__init__(name)
        self._reward = reward
        if reward.package:
            require_extra(reward.package, f"The reward {name}")

    def check(self, columns: Collection[str], has_targets: bool) -> None:
        if self._reward.needs_target and not has_targets:
            raise UsageError(
                f"The reward {self.name} compares an answer with the row's own, and no row has one. The columns are "
                f"{', '.join(sorted(columns))}. Name the right one, as in data.columns='{{completion: YOURS}}'."
            )

    def __call__(self, answers: Sequence[Answer], context: CallContext) -> object:
        return [self._reward.score(answer.prediction) for answer in answers]


class _UserFunction(Reward):
    """A function that takes TRL's keywords, or only some of them."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(name_of(function))
        self._function = function

        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        named = [entry for entry in parameters if entry.kind not in (entry.VAR_POSITIONAL, entry.VAR_KEYWORD)]
        self._takes_any_keyword = any(entry.kind is entry.VAR_KEYWORD for entry in parameters)
        self._parameters = [entry.name for entry in named]
        required = [entry.name for entry in named if entry.default is entry.empty]
        self._required_columns = [name for name in required if name not in _PROVIDED_ARGUMENTS]

    def check(self, columns: Collection[str], has_targets: bool) -> None:
        for name in self._required_columns:
            if name.lower() not in columns:
                raise UsageError(
                    f"The reward {self.name} takes {name!r}, and no row has that column. It can take "
                    f"{', '.join(_PROVIDED_ARGUMENTS)}, and the columns {', '.join(sorted(columns))}."
                )

    def __call__(self, answers: Sequence[Answer], context: CallContext) -> object:
        names = dict.fromkeys([*context.columns, *self._required_columns])
        wanted = [name for name in names if self._takes_any_keyword or name in self._parameters]
        arguments: dict[str, object] = {name: _decoded([_cell(answer, name) for answer in answers]) for name in wanted}
        arguments |= {
            "prompts": [answer.prompt for answer in answers],
            "completions": [answer.completion for answer in answers],
            "completion_ids": [answer.token_ids for answer in answers],
            **context.arguments,
        }
        if not self._takes_any_keyword:
            arguments = {name: value for name, value in arguments.items() if name in self._parameters}
        return self._function(**arguments)


def load_reward(spec: RewardSpec, option: str) -> Reward:
    """Return the reward that an entry of the option called `option` stands for. This may import the user's code."""
    if not isinstance(spec, str):
        return _UserFunction(spec)
    if "." in spec or ":" in spec:
        return _UserFunction(load_callable(spec, option))

    try:
        check_choice(option, spec, BUILT_IN_REWARDS)
    except UsageError as error:
        raise UsageError(f"{error} Name a function of your own as file.py:name.") from None
    return _NamedScore(spec, BUILT_IN_REWARDS[spec])


def describe_rows(answers: Sequence[Answer]) -> str:
    """Return words for the rows that some answers belong to, such as `the row train.jsonl:41`."""
    first, *others = dict.fromkeys(answer.prediction.id for answer in answers)
    return f"the row {first}" + (f" and {len(others):,} more" if others else "")


def _cell(answer: Answer, name: str) -> object:
    """Return a cell of an answer's row, whose name may be in another letter case, or None if the row has none."""
    if name in answer.columns:
        return answer.columns[name]
    return next((cell for column, cell in answer.columns.items() if column.strip().lower() == name.lower()), None)


def _decoded(cells: list[object]) -> list[object]:
    """Return the samples' cells of one column with PIL images, as TRL gives them. A row's are decoded once."""
    decode = cache(LazyImage.decode)

    def decoded(cell: object) -> object:
        if isinstance(cell, list) and cell and isinstance(cell[0], LazyImage):
            return [decode(image) for image in cell]
        return decode(cell) if isinstance(cell, LazyImage) else cell

    return [decoded(cell) for cell in cells]


def _quote(value: object) -> str:
    return repr(value)[:_MAX_QUOTED_CHARACTERS]
