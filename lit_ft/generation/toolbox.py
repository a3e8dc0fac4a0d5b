"""The user's tools and environments, in TRL's form.

A *tool* is a function with type hints and a docstring. An *environment* is an object that one sample has to itself. It
has `reset(**row)` and perhaps `get_reward()`, and its other public methods are tools.
"""

import copy
import inspect
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol, cast

import numpy as np
from transformers.utils import get_json_schema

from lit_ft.common import event_loop
from lit_ft.common.batch import Encoded
from lit_ft.common.errors import UsageError, first_line
from lit_ft.common.user_code import describe_failure, load_callable, name_of
from lit_ft.generation.tool_running import Tools, content_as_text
from lit_ft.processing.chat import Tool
from lit_ft.processing.images import LazyImage
from lit_ft.processing.tool_turns import ENVIRONMENT_COLUMN, OfferedTools

CallableSpec = str | Callable[..., object]
"""A function or a class, its import path, or `file.py:name`."""


class Environment(Protocol):
    """What every environment has."""

    reset: Callable[..., object]


class Equipment(NamedTuple):
    """What one sample starts with."""

    tools: Tools
    environment: Environment | None = None
    observation: str = ""
    """What the environment's `reset` has returned, which is added to the prompt's last message."""


class Toolbox:
    """Loads tools and environments, and hands them to samples. As in TRL, an environment is reset and used again.

    Args:
        tools: The functions that every sample may call.
        factories: What makes an environment, or a map to those from the names that the rows have in `environment`.

    Attributes:
        offered: The schemas that the prompts show.
        environment_types: The class of each kind of environment.
    """

    def __init__(
        self, tools: Sequence[CallableSpec], factories: CallableSpec | Mapping[str, CallableSpec] | None
    ) -> None:
        self._tools = [_load(spec, "GRPO.tools") for spec in tools]
        self._factories: dict[str | None, Callable[..., object]] = {}
        if isinstance(factories, Mapping):
            self._factories = {name: _load(spec, "GRPO.environment_factory") for name, spec in factories.items()}
        elif factories is not None:
            self._factories = {None: _load(factories, "GRPO.environment_factory")}

        self._idle: dict[str | None, list[Environment]] = defaultdict(list)
        for name in self._factories:
            self._idle[name].append(self._new_environment(name))
        examples = {name: environment for name, [environment] in self._idle.items()}

        self.environment_types = list(dict.fromkeys(map(type, examples.values())))
        self.offered: OfferedTools = {
            name: [_schema_of(tool) for tool in self._tools_of(examples.get(name)).values()]
            for name in examples or [None]
        }

    def equip(self, prompt: Encoded, seed: int | Sequence[int]) -> Equipment:
        """Return the tools of a new sample, and an environment that has been reset with the prompt's row."""
        if not self._factories:
            return Equipment(self._tools_of(None))

        name = self._name_of_environment(prompt)
        environment = self._idle[name].pop() if self._idle[name] else self._new_environment(name)
        row = {column: cell for column, cell in prompt.columns.items() if name is None or column != ENVIRONMENT_COLUMN}
        source = f"{type(environment).__name__}.reset"
        try:
            with _seeded_generators(seed):
                returned = environment.reset(**_arguments_for(environment.reset, row))
                if inspect.isawaitable(returned):
                    returned = event_loop.start(returned).result()
        except Exception as error:  # the user's code may raise anything
            raise UsageError(f"{source} failed on the row {prompt.id}: {describe_failure(error)}.") from error

        observation = "" if returned is None else content_as_text(returned, source)
        return Equipment(self._tools_of(environment), environment, observation)

    def take_back(self, prompt: Encoded, environment: Environment) -> None:
        """Keep the environment of a sample of this prompt, for a later call of `equip`."""
        self._idle[self._name_of_environment(prompt)].append(environment)

    def _name_of_environment(self, prompt: Encoded) -> str | None:
        return None if None in self._factories else str(prompt.columns[ENVIRONMENT_COLUMN])

    def _new_environment(self, name: str | None) -> Environment:
        """Call a factory, and check what it has made."""
        factory = self._factories[name]
        try:
            environment = factory()
        except Exception as error:  # the user's code may raise anything
            raise UsageError(
                f"GRPO.environment_factory: {name_of(factory)}() failed: {describe_failure(error)}."
            ) from error
        if not callable(getattr(environment, "reset", None)):
            raise UsageError(
                f"GRPO.environment_factory made a {type(environment).__name__}, which has no method reset(**row)."
            )
        return cast(Environment, environment)

    def _tools_of(self, environment: Environment | None) -> Tools:
        """Return the functions and an environment's methods, by the names that their schemas give them."""
        functions = list(self._tools)
        # The class is searched, since searching the object would run its properties.
        for name, _ in inspect.getmembers(type(environment), inspect.isfunction):
            if name not in ("reset", "get_reward") and not name.startswith("_"):
                functions.append(getattr(environment, name))

        tools: dict[str, Callable[..., object]] = {}
        for function in functions:
            if not hasattr(function, "__name__"):
                raise UsageError(f"The tool {name_of(function)} has no name of its own. Call it from a function.")
            if function.__name__ in tools:
                raise UsageError(f"Two tools are called {function.__name__}. Rename one of them.")
            tools[function.__name__] = function
        return tools


def _load(spec: CallableSpec, option: str) -> Callable[..., object]:
    if isinstance(spec, str):
        return load_callable(spec, option)
    if not callable(spec):
        raise UsageError(f"{option} takes a function, a class or file.py:name, and not a {type(spec).__name__}.")
    return spec


def _schema_of(tool: Callable[..., object]) -> Tool:
    """Return the JSON schema that a tool's type hints and docstring make."""
    try:
        return get_json_schema(tool)
    except Exception as error:  # transformers has several kinds, and evaluates the user's type hints
        raise UsageError(
            f"The tool {name_of(tool)} can't be described to the model: {first_line(error).rstrip('.!')}. It needs "
            "type hints, and a docstring with `Args:`. An environment's method that is no tool must begin with `_`."
        ) from None


def _arguments_for(reset: Callable[..., object], row: Mapping[str, object]) -> dict[str, object]:
    """Return the cells that a `reset` method takes as keywords."""
    parameters = inspect.signature(reset).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {column: _copy_of(cell) for column, cell in row.items() if takes_any or column in parameters}


def _copy_of(cell: object) -> object:
    """Return a copy of a cell, which an environment may change, with PIL images as TRL gives them."""
    if isinstance(cell, list):
        return [_copy_of(entry) for entry in cell]
    return cell.decode() if isinstance(cell, LazyImage) else copy.deepcopy(cell)


@contextmanager
def _seeded_generators(seed: int | Sequence[int]) -> Iterator[None]:
    """Seed Python's and NumPy's global generators within the block, so that a random task follows from the seed."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    words = np.random.SeedSequence(seed).generate_state(4)
    random.seed(words.tobytes())
    np.random.seed(words)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
