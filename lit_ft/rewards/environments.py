"""The reward that an environment gives for what a sample has done in it."""

import asyncio
import inspect
from collections.abc import Sequence


class EnvironmentReward:
    """A reward function that calls `get_reward` of the environments of one class, and bears that class's name."""

    def __init__(self, environment_type: type) -> None:
        self.__name__ = environment_type.__name__
        self._type = environment_type

    def __call__(self, environments: Sequence[object]) -> object:
        """Return each sample's reward, or None where its environment is of another class, or what to await for them."""
        rewards = [
            environment.get_reward() if type(environment) is self._type else None  # type: ignore[attr-defined]
            for environment in environments
        ]
        return _awaited(rewards) if any(map(inspect.isawaitable, rewards)) else rewards


async def _awaited(values: Sequence[object]) -> list[object]:
    """Await those of the values that need it, side by side."""
    awaitables = [value if inspect.isawaitable(value) else asyncio.sleep(0, value) for value in values]
    return await asyncio.gather(*awaitables)
