"""Reward functions for the generated task in `samples/words`, which asks for one word out of a list."""

import re


def right_word(completions, answer, options, **kwargs):
    """Give 1 to a completion that names the right word and none of the other options, and 0 to the rest."""
    rewards = []
    for completion, wanted, offered in zip(completions, answer, options, strict=True):
        named = set(re.findall(r"\w+", completion.lower())) & set(offered)
        rewards.append(float(named == {wanted}))
    return rewards
