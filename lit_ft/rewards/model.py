"""A reward model as a reward: a frozen classifier with one output, which runs beside the trained model."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from lit_ft.checkpoints.provenance import record_of
from lit_ft.checkpoints.record import RunRecord
from lit_ft.common.batch import MAIN, Batch, Encoded
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError, as_usage_error
from lit_ft.compute.classifier import score_sequences
from lit_ft.compute.engine import Engine
from lit_ft.generation.rollouts import Answer
from lit_ft.models.classifier.source import ClassifierSource
from lit_ft.models.commits import branch_key
from lit_ft.models.source import resolve_path
from lit_ft.models.spec import ModelSpec, Preprocessor, Purpose
from lit_ft.models.vocabulary import TokenizerOptions
from lit_ft.processing.chat import Chat, Message, end_ids, start_ids
from lit_ft.processing.control_tokens import control_tokens_of
from lit_ft.processing.reasoning import Reasoning
from lit_ft.processing.scored_sequence import scored_sequence
from lit_ft.rewards.built_in import BUILT_IN_REWARDS
from lit_ft.rewards.functions import CallContext, Reward, describe_rows

_SEQUENCES_AT_ONCE = 256  # padded together on the host, before they are cut into passes


def names_reward_model(spec: object) -> bool:
    """Return whether a reward is given as a folder or a Hub id, and not as a function or a built-in score."""
    if not isinstance(spec, str) or spec in BUILT_IN_REWARDS:
        return False
    is_function_in_file = ":" in spec or spec.endswith(".py")
    return Path(spec).expanduser().is_dir() or ("/" in spec and not is_function_in_file)


def reward_model_spec(name: str, option: str, beside: ModelSpec) -> ModelSpec:
    """Return the spec of the reward model that an option names, or refuse a model that is none. No weights load."""
    source = ClassifierSource(
        resolve_path(name),
        overrides={},
        trust_remote_code=beside.source.trust_remote_code,
        allow_pickle=beside.source.allow_pickle,
        option=option,
        pinned_commits=beside.teacher_commits,
    )
    head = source.stored_head
    if head is None or not head.is_scalar:
        has = "no score head" if head is None else f"{len(head.labels):,} classes"
        raise UsageError(
            f"{option}: {name} has {has}, and a reward model has one output. "
            "Train one on pairs, with --model SequenceClassifier."
        )
    spec = ModelSpec(Preprocessor(source, TokenizerOptions(None, {}, None, {})), score_head=head)
    if source.adapter is None:
        return spec

    # An adapter gives the rewards that it was trained to give only on the base that it had then.
    record = record_of(source) or RunRecord()
    if record.commit is not None and record.base == source.base[0]:
        spec = spec.at_commits({branch_key(*source.base): record.commit})
    return replace(spec, quantize=record.quantize)


class RewardModel(Reward):
    """Scores each sample with its prompt, through the reward model's own tokenizer and chat template.

    Under a sharding strategy it is sharded like the trained model, so all ranks must score together.
    """

    def __init__(self, name: str, option: str) -> None:
        folder = Path(name)
        short_name = folder.parent.name if folder.name == "model" and folder.parent.name else folder.name
        super().__init__(re.sub(r"\W+", "_", short_name).strip("_") or "model")
        self._origin = name
        self._option = option
        self._has_warned_of_length = False

    def check(self, columns: Collection[str], has_targets: bool) -> None:
        """Take any rows, since only their prompts are read."""

    def load(self, beside: Engine) -> None:
        """Load the model on the devices of another, and in its precision. All ranks call this together."""
        spec = reward_model_spec(self._origin, self._option, beside.spec)
        self._engine = Engine.build(
            spec, beside.backend.for_another_model(), Purpose.ASSIST, beside.network.compute_dtype
        )

        tokenizer = spec.tokenizer
        self._chat = Chat(tokenizer)
        self._control_tokens = control_tokens_of(self._chat, spec.source.stop_ids, Reasoning(self._chat).markers)
        self._max_length = spec.source.context_length
        self._start_ids = start_ids(tokenizer)
        self._end_ids = end_ids(tokenizer)

    def __call__(self, answers: Sequence[Answer], context: CallContext | None = None) -> list[float]:
        """Return the answers' rewards. All ranks call this together, each with its own answers or with none."""
        engine = self._engine
        sequences: list[Encoded] = []

        def encode() -> int:
            sequences.extend(map(self._encode, answers))
            return len(sequences)

        rewards = [0.0] * len(answers)
        for start in range(0, max(engine.backend.on_all_ranks(encode)), _SEQUENCES_AT_ONCE):
            for batch in engine.passes(Batch.from_sequences(sequences[start : start + _SEQUENCES_AT_ONCE])):
                with engine.inference(), engine.backend.strategy.precision_plugin.forward_context():
                    scores = score_sequences(engine.network, batch)
                for place, reward in zip(batch.groups[batch.streams == MAIN], scores[:, 0].tolist(), strict=True):
                    rewards[start + place] = reward
        return rewards

    def _encode(self, answer: Answer) -> Encoded:
        """Return a sample and its prompt as the sequence that a pair's side would have been in training."""
        spec = self._engine.spec
        assert spec.score_head is not None
        is_plain = spec.score_head.reads_plain_text or self._chat.is_builtin
        if is_plain and isinstance(answer.prompt, str) and isinstance(answer.completion, str):
            text_ids = spec.tokenizer.encode(answer.prompt + answer.completion, add_special_tokens=False, verbose=False)
            ids = self._start_ids + text_ids + self._end_ids
        else:
            messages = [*_as_messages(answer.prompt, "user"), *_as_messages(answer.completion, "assistant")]
            with as_usage_error(f"The reward model {self._origin} can't read a sample of {describe_rows([answer])}"):
                # Otherwise a sample could forge the end of its turn, and write the next one itself.
                text = self._chat.render(self._control_tokens.escape(messages, set()))
                ids = self._control_tokens.encode(text)
        return scored_sequence("", self._within_context(ids), spec.tokenizer.pad_token_id, "")

    def _within_context(self, ids: list[int]) -> list[int]:
        """Return the ids without as much of the prompt's start as the model has no room for."""
        limit = self._max_length
        if limit is None or len(ids) <= limit:
            return ids
        if not self._has_warned_of_length:
            self._has_warned_of_length = True
            log.warning(
                f"The reward model {self._origin} takes {limit:,} tokens, and a sample has {len(ids):,} with its "
                "prompt. It is given the end of such samples."
            )
        kept_start = len(self._start_ids)
        return ids[:kept_start] + ids[len(ids) - limit + kept_start :]


def _as_messages(turns: str | list[Message], role: str) -> list[Message]:
    return [{"role": role, "content": turns}] if isinstance(turns, str) else turns
