"""Reward functions for tiny models, whose text means nothing."""


def sparse(completion_ids, **kwargs):
    """Reward about one sample in three, so that some groups have no signal."""
    return [float(sum(ids) % 3 == 0) for ids in completion_ids]


def graded(completion_ids, **kwargs):
    """Give one of five rewards, or none at all to about one sample in seven."""
    return [None if ids[0] % 7 == 0 else sum(ids) % 5 for ids in completion_ids]


def alternating(completion_ids, **kwargs):
    """Reward every other sample, so that all of them are trained on."""
    return [index % 2 for index in range(len(completion_ids))]


class Recorded:
    """A reward that keeps the arguments and the result of each call."""

    def __init__(self, function=sparse):
        self.function = function
        self.calls = []

    def __call__(self, **kwargs):
        rewards = self.function(**kwargs)
        self.calls.append({**kwargs, "rewards": rewards})
        return rewards
