"""The interface of all generation: requests go in, and completions come out.

`LocalSampler`, in `local.py`, implements it with the weights that this process holds.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, Self

from lit_ft.processing.images import LazyImage

Settings = Mapping[str, Any]
"""Arguments of transformers' `GenerationConfig`, by name, as in the option `model.generation`."""
FinishReason = Literal["stop", "length"]
"""`stop` if a stop token or a stop string ended a completion, and `length` if it ran out of tokens."""

_WARPER_SETTINGS = ("temperature", "top_k", "top_p")


def answers_per_prompt(settings: Settings) -> int:
    """Return how many answers to each prompt the settings ask for."""
    return int(settings.get("num_return_sequences", 1))


def for_one_answer(settings: Settings) -> dict[str, Any]:
    """Return the settings without a wish for several answers, each of which is a request of its own."""
    return {name: value for name, value in settings.items() if name != "num_return_sequences" or value == 1}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How the tokens of a completion are chosen. The defaults sample from the model's unchanged distribution.

    Attributes:
        max_new_tokens: The most tokens of a completion, its stop token included.
        do_sample: Whether tokens are drawn at random. If not, decoding is greedy, and ignores the next three.
        temperature: What the logits are divided by. With None, here or in the next two, transformers decides.
        top_k: Draw from only this many of the likeliest tokens, or from all at 0.
        top_p: Draw from only the likeliest tokens that together have this probability.
        stop_token_ids: The tokens that end a completion. The default is those that end a reply of the model.
        log_probs: Whether to return log-probabilities, which takes one more softmax for each token.
        use_model_defaults: Whether the model's own generation config fills in what is not set here, when sampling.
        other_settings: Further arguments of transformers' `GenerationConfig`, such as `repetition_penalty`.
    """

    max_new_tokens: int = 256
    do_sample: bool = True
    temperature: float | None = 1.0
    top_k: int | None = 0
    top_p: float | None = 1.0
    stop_token_ids: tuple[int, ...] | None = None
    log_probs: bool = False
    use_model_defaults: bool = False
    other_settings: Settings = field(default_factory=dict)

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Convert the option `model.generation` to parameters. Decoding is greedy unless it sets `do_sample`."""
        other_settings = for_one_answer(settings)

        # An explicit None stays among the other settings, where it switches the model's own value off.
        warpers = dict.fromkeys(_WARPER_SETTINGS)
        for name in _WARPER_SETTINGS:
            if other_settings.get(name) is not None:
                warpers[name] = other_settings.pop(name)

        stop_ids = other_settings.pop("eos_token_id", None)
        if isinstance(stop_ids, int):
            stop_ids = [stop_ids]

        return cls(
            max_new_tokens=other_settings.pop("max_new_tokens", cls.max_new_tokens),
            do_sample=other_settings.pop("do_sample", False),
            temperature=warpers["temperature"],
            top_k=warpers["top_k"],
            top_p=warpers["top_p"],
            stop_token_ids=None if stop_ids is None else tuple(stop_ids),
            use_model_defaults=True,
            other_settings=other_settings,
        )

    def to_settings(self) -> dict[str, Any]:
        """Return the parameters as arguments of transformers' `generate`."""
        settings = {"max_new_tokens": self.max_new_tokens, "do_sample": self.do_sample, **self.other_settings}
        if self.do_sample:
            settings |= {name: getattr(self, name) for name in _WARPER_SETTINGS if getattr(self, name) is not None}
        if self.stop_token_ids is not None:
            settings["eos_token_id"] = list(self.stop_token_ids)
        return settings


@dataclass(frozen=True)
class Blanks:
    """The positions of a prompt that are to be filled in, from left to right, and the tokens that may fill them."""

    positions: Sequence[int]
    allowed_token_ids: Sequence[int]


@dataclass(frozen=True)
class Request:
    """One prompt to complete.

    To go on after a tool's result, make a new request whose prompt is the old one, its completion and the result.

    Attributes:
        key: Any value by which the caller will recognise the completion.
        prompt_ids: The tokens of the prompt, without padding.
        params: How its tokens are chosen.
        seed: One or more non-negative numbers, such as `(run seed, step, row, sample)`. They alone decide the random
            draws, so the completion doesn't depend on the other requests, on their order or on the rank.
        images: The prompt's images, in order. In `prompt_ids`, placeholder tokens stand where their features go.
        extra_inputs: Further inputs of the model, such as `position_ids`, as a batch of this request alone. One with a
            value for each token has the shape (1, prompt tokens, ...).
        blanks: With these, the completion holds the tokens that fill them, and not tokens that follow the prompt.
        on_token: Called with each token of the completion as it is chosen, for streaming. A stop token is left out.
    """

    key: Hashable
    prompt_ids: Sequence[int]
    params: SamplingParams
    seed: int | Sequence[int]
    images: Sequence[LazyImage] = ()
    extra_inputs: Mapping[str, object] = field(default_factory=dict)
    blanks: Blanks | None = None
    on_token: Callable[[int], None] | None = None


@dataclass(frozen=True)
class Completion:
    """The tokens that were generated for a request.

    Attributes:
        key: The request's key.
        token_ids: The new tokens, with the stop token if one ended them. A prompt that fills the context gets none.
        log_probs: Each token's log-probability in the distribution that it was chosen from: the model's, after any
            penalty, temperature, top-k and top-p. It is None unless `SamplingParams.log_probs` asks for it.
        finish_reason: Why the completion ended.
        has_stop_token: Whether the last token is a stop token. A stop string doesn't count, and stays in the text.
    """

    key: Hashable
    token_ids: list[int]
    log_probs: list[float] | None
    finish_reason: FinishReason
    has_stop_token: bool = False

    @property
    def text_ids(self) -> list[int]:
        """The new tokens without the stop token."""
        return self.token_ids[:-1] if self.has_stop_token else self.token_ids

    @property
    def stop_token_id(self) -> int | None:
        """The stop token that ended the completion, or None if something else did."""
        return self.token_ids[-1] if self.has_stop_token else None


class Sampler(Protocol):
    """Generates completions. It may be used in the middle of a training step, and leaves training's state as it was."""

    def session(self) -> AbstractContextManager[None]:
        """Return a context that keeps the model ready for several calls of `generate`. All ranks enter it together."""

    def generate(self, requests: Iterable[Request]) -> Iterator[Completion]:
        """Return one completion for each request, in any order.

        All ranks call this together. They may have different numbers of requests, or none.
        """
