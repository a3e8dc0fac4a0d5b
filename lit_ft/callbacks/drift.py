"""The callback that measures how far a model's general behaviour has moved since the fit began.

That distance is called drift. It shows forgetting without any data from the user: the starting model answers fixed
prompts, and its probabilities along those answers are compared with those of the model in training. A *probe* is one
set of such prompts. The *opening* of an answer is its first token, which decides what kind of answer follows.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from lit_ft.callbacks.drift_prompts import PROMPTS, SHORT_QUESTIONS
from lit_ft.common.batch import IGNORE, Batch, Encoded
from lit_ft.common.errors import UsageError
from lit_ft.compute.engine import Engine
from lit_ft.compute.head import chunk_slices
from lit_ft.data.task_turns import encode_question, sample_turns
from lit_ft.generation.predictor import continue_prompts
from lit_ft.modules.causal import CausalLM
from lit_ft.objectives.recover import Recover
from lit_ft.processing.chat import Chat, Message
from lit_ft.training.extension import Extension
from lit_ft.training.run import Run, run_of

_ANSWER_TOKENS = 32
_SHORT_ANSWER_TOKENS = 12  # of a short question's answer, which is only shown
_MAX_OPENING_TOKENS = 4
_CERTAIN = 0.99  # a token this likely is the template's, like `<think>`, and the answer opens after it
_TURNS = 4
_KEPT_TOKENS = 64  # at each position, the starting model's probabilities of this many likeliest tokens are kept
_SHOWN_ANSWERS = 6  # in the report
_MIN_VOCABULARY = 101  # a smaller one, such as that of proteins, is not for text
_MIN_CONTEXT = 4 * _ANSWER_TOKENS
_MIN_REST_PROBABILITY = 1e-6


class _Probe(NamedTuple):
    """Some prompts, with what is kept of the starting model's answers to them."""

    prompts: list[list[int]]
    answers: list[list[int]]
    """The tokens along which it is measured. The prediction after the last one, often a stop token, counts too."""
    log_probs: Tensor
    """The log-probabilities of the likeliest tokens at each position of the answers: (positions, kept tokens)."""
    ids: Tensor
    """Those tokens."""

    @classmethod
    def record(cls, engine: Engine, prompts: list[list[int]], answers: list[list[int]]) -> Self:
        """Note the model's present probabilities along some answers."""
        return cls(prompts, answers, *_score_answers(engine, prompts, answers, None))

    def divergences(self, engine: Engine) -> list[Tensor]:
        """Return the KL divergence to the present model at each position of each answer, alike on all ranks.

        All tokens but the starting model's likeliest are merged into one outcome, so this is a little below the
        divergence over the whole vocabulary.
        """
        log_probs, _ = _score_answers(engine, self.prompts, self.answers, self.ids)
        start, present = _probabilities_with_rest(self.log_probs), _probabilities_with_rest(log_probs)
        divergences = engine.backend.broadcast(torch.xlogy(start, start / present).sum(1).tolist())
        return self._by_answer(torch.tensor(divergences, dtype=torch.float64))

    def openings(self) -> "_Probe":
        """Return the probe with each answer cut at its first token that the starting model was not certain of."""
        is_certain = self._by_answer(self.log_probs[:, 0].exp() >= _CERTAIN)
        lengths = [int(flags[:-1].cumprod(0).sum()) for flags in is_certain]

        def cut(values: Tensor) -> Tensor:
            return torch.cat(
                [rows[: length + 1] for rows, length in zip(self._by_answer(values), lengths, strict=True)]
            )

        answers = [answer[:length] for answer, length in zip(self.answers, lengths, strict=True)]
        return _Probe(self.prompts, answers, cut(self.log_probs), cut(self.ids))

    def _by_answer(self, values: Tensor) -> list[Tensor]:
        """Split values for all positions into those of each answer."""
        return list(values.split([len(answer) + 1 for answer in self.answers]))


class Drift(Extension, Callback):
    """Logs how far the model's answers to general prompts are from the starting model's, as KL divergences in nats.

    `val/drift` is the mean over an answer's tokens. A chat model also gets `val/drift_opening` at an answer's first
    token, and `val/drift_after_task`, which is the same for a question that follows a turn of the training data. They
    are measured at each validation and at the end. It keeps the starting model's likeliest tokens, and no weights.
    """

    def __init__(self) -> None:
        self._start: dict[str, Any] = {}
        """What is kept of the starting model, which goes into checkpoints.

        It has the fields of the main `_Probe`, and `is_chat`, which says what kind of prompts those are. `openings` has
        the fields of the short questions' probe, and `questions` has the `text`, `turn` and `answer` of each of those.
        """

    @staticmethod
    def suits(module: object) -> bool:
        """Return whether drift can be measured: the module must be a pretrained text model with enough context."""
        if not isinstance(module, CausalLM) or module.spec.source.pretrained is None or module.spec.vision:
            return False
        if not module.spec.generates:
            return False
        context_length = module.spec.source.context_length
        has_room = not context_length or context_length >= _MIN_CONTEXT
        return len(module.tokenizer) >= _MIN_VOCABULARY and has_room

    def setup(self, trainer: Trainer, pl_module: CausalLM, stage: str) -> None:
        """Forget any earlier run, and refuse to fit a model that can't be asked general questions."""
        self._start = {}
        if stage == "fit" and not self.suits(pl_module):
            raise UsageError("Drift asks a pretrained text model general questions. Remove it for this model.")

    def state_dict(self) -> dict[str, Any]:
        """Return the starting model's answers and probabilities, for a checkpoint."""
        return self._start

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the starting model's answers and probabilities from a checkpoint."""
        self._start = dict(state_dict)

    def on_fit_start(self, trainer: Trainer, pl_module: CausalLM) -> None:
        """Record the starting model's answers and probabilities, unless a checkpoint had them.

        A resume loads the checkpoint's weights only after this hook. So if the checkpoint has no record of the starting
        model, that model is still here to be asked.
        """
        if self._start:
            return

        with _origin_of_drift(pl_module) as engine:
            is_chat = engine.spec.is_chat_model
            if isinstance(pl_module.objective, Recover):  # an adapter may have given its base a template
                is_chat = pl_module.objective.other_models(pl_module.spec)[0].is_chat_model
            prompts = _encode_prompts(pl_module, is_chat)
            probe = _Probe.record(engine, prompts, _greedy_answers(engine, prompts, _ANSWER_TOKENS))
            self._start = {**probe._asdict(), "is_chat": is_chat}
            if is_chat:
                self._start |= _record_openings(engine, run_of(trainer))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: CausalLM) -> None:
        """Add the drift to the scores of the validation that has just ended."""
        if not self._start:
            return
        run = run_of(trainer)
        if not run.scores:
            return

        if trainer.sanity_checking and not isinstance(pl_module.objective, Recover):
            scores = dict.fromkeys(self._score_names(), 0.0)
        else:
            scores = self._means(self._measure(pl_module.engine))
        for name, value in scores.items():
            run.add_score(f"val/{name}", value)

    def on_train_end(self, trainer: Trainer, pl_module: CausalLM) -> None:
        """Give the run its final drift, and for the report the answers that have changed most."""
        divergences = self._measure(pl_module.engine)
        scores = self._means(divergences)

        run = run_of(trainer)
        for name, value in scores.items():
            run.history.records[-1].setdefault(f"val/{name}", value)
        run.findings["drift"] = {
            "value": scores.pop("drift"),
            **{name.removeprefix("drift_"): value for name, value in scores.items()},
            "is_from_original": isinstance(pl_module.objective, Recover),
            "samples": self._most_changed(pl_module, divergences),
        }

    def _measure(self, engine: Engine) -> list[Tensor]:
        """Return the divergences along the answer to each of `PROMPTS`, and then at each short question's opening."""
        stored = [self._start, *filter(None, [self._start.get("openings")])]
        probes = [_Probe(*(fields[name] for name in _Probe._fields)) for fields in stored]
        return [divergences for probe in probes for divergences in probe.divergences(engine)]

    def _score_names(self) -> list[str]:
        """Return the name of the score that each prompt counts in, in the order of `_measure`."""
        questions = self._start.get("questions", [])
        return ["drift"] * len(PROMPTS) + ["drift_after_task" if row["turn"] else "drift_opening" for row in questions]

    def _means(self, divergences: list[Tensor]) -> dict[str, float]:
        """Return each score. `drift` is a mean over tokens, and the others are means over questions."""
        values: dict[str, list[float]] = {}
        for name, of_answer in zip(self._score_names(), divergences, strict=True):
            values.setdefault(name, []).extend(of_answer.tolist() if name == "drift" else [float(of_answer.sum())])
        return {name: max(sum(of_score) / len(of_score), 0.0) for name, of_score in values.items()}

    def _most_changed(self, module: CausalLM, divergences: list[Tensor]) -> list[dict[str, object]]:
        """Return the prompts whose answers have moved furthest, with those answers before and after training."""
        start = self._start
        texts = [question if start["is_chat"] else beginning for question, beginning in PROMPTS]
        rows = [{"text": text, "turn": [], "answer": ids} for text, ids in zip(texts, start["answers"], strict=True)]
        rows += start.get("questions", [])
        prompts = start["prompts"] + start.get("openings", {}).get("prompts", [])

        changes = [float(values.max()) for values in divergences]
        shown = sorted(range(len(rows)), key=lambda index: -changes[index])[:_SHOWN_ANSWERS]
        answers = _greedy_answers(module.engine, [prompts[index] for index in shown], _ANSWER_TOKENS)

        def text_of(token_ids: list[int], max_tokens: int) -> str:
            return module.tokenizer.decode(token_ids[:max_tokens]) + ("…" if len(token_ids) >= max_tokens else "")

        samples = []
        for index, answer in zip(shown, answers, strict=True):
            row = rows[index]
            max_tokens = _ANSWER_TOKENS if index < len(PROMPTS) else _SHORT_ANSWER_TOKENS
            before, after = text_of(row["answer"], max_tokens), text_of(answer, max_tokens)
            samples.append({"prompt": row["text"], "turn": row["turn"], "before": before, "after": after})
        return samples


def _origin_of_drift(module: CausalLM) -> AbstractContextManager[Engine]:
    """Return a context with the model that drift is measured from. `Recover` sets out to return to its original."""
    objective = module.objective
    return objective.original_as_engine() if isinstance(objective, Recover) else nullcontext(module.engine)


def _encode_prompts(module: CausalLM, is_chat: bool) -> list[list[int]]:
    """Return the tokens of the questions for a chat model, or of the beginnings for a base model."""
    if is_chat:
        return [encode_question(Chat(module.tokenizer), question) for question, _ in PROMPTS]
    return [module.tokenizer.encode(beginning, add_special_tokens=True) for _, beginning in PROMPTS]


def _record_openings(engine: Engine, run: Run) -> dict[str, object]:
    """Ask a chat model the short questions, by themselves and after turns of the task, and return what is kept."""
    tokenizer = run.module.spec.tokenizer
    # With another seed than the data's own, these are seldom among the turns that `-c keep` trains after.
    turns = sample_turns(run.data.sets["train"], tokenizer, _TURNS, run.data.seed + 1)
    asked: list[tuple[str, list[Message]]] = [(question, []) for question in SHORT_QUESTIONS]
    if turns:
        asked += [(question, turns[index % len(turns)]) for index, question in enumerate(SHORT_QUESTIONS)]

    chat = Chat(tokenizer)
    encoded = [(text, turn, encode_question(chat, text, turn)) for text, turn in asked]
    room = (engine.spec.source.context_length or torch.inf) - _SHORT_ANSWER_TOKENS
    encoded = [(text, turn, prompt) for text, turn, prompt in encoded if len(prompt) < room]
    if not encoded:
        return {}

    prompts = [prompt for *_, prompt in encoded]
    answers = _greedy_answers(engine, prompts, _SHORT_ANSWER_TOKENS)
    probe = _Probe.record(engine, prompts, [answer[: _MAX_OPENING_TOKENS - 1] for answer in answers])
    questions = [
        {"text": text, "turn": turn, "answer": answer} for (text, turn, _), answer in zip(encoded, answers, strict=True)
    ]
    # Ranks may round differently, and must all cut the answers at the same tokens.
    return {"openings": run.backend.broadcast(probe.openings()._asdict()), "questions": questions}


def _greedy_answers(engine: Engine, prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
    """Return the tokens of the model's answer to each prompt, alike on all ranks."""
    answers = continue_prompts(engine, prompts, {"do_sample": False, "max_new_tokens": max_tokens})
    return engine.backend.broadcast(answers)


def _score_answers(
    engine: Engine, prompts: Sequence[list[int]], answers: Sequence[list[int]], token_ids: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the model's log-probabilities of some tokens at each position of the answers, and the tokens.

    The tokens are `token_ids`, or if that is None, the model's likeliest. `token_ids` and both results are
    (positions, kept tokens), on the host.
    """
    # An arbitrary last token is added, so that the prediction after the answer is scored too.
    sequences = [
        Encoded("", [*prompt, *answer, prompt[-1]], [IGNORE] * len(prompt) + [*answer, prompt[-1]])
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    lengths = [len(answer) + 1 for answer in answers]
    positions_by_answer = torch.arange(sum(lengths)).split(lengths)
    log_probs = torch.empty(sum(lengths), _KEPT_TOKENS)
    ids = torch.empty_like(log_probs, dtype=torch.long) if token_ids is None else token_ids

    def score(batch: Batch) -> None:
        hidden, head, *_ = engine.network.states(batch.inputs, batch.trained)
        positions = torch.cat([positions_by_answer[index] for index in batch.groups])
        for chunk in chunk_slices(head, hidden):
            of_all_tokens = head(hidden[chunk]).float().log_softmax(-1)
            if token_ids is None:
                ids[positions[chunk]] = of_all_tokens.topk(_KEPT_TOKENS).indices.cpu()
            log_probs[positions[chunk]] = of_all_tokens.gather(1, ids[positions[chunk]].to(hidden.device)).cpu()

    for batch in engine.passes(Batch.from_sequences(sequences)):
        engine.infer(partial(score, batch))
    return log_probs, ids


def _probabilities_with_rest(log_probs: Tensor) -> Tensor:
    """Return the probabilities of `log_probs` (positions, kept tokens), with a last column for all other tokens."""
    probabilities = log_probs.double().exp()
    rest = (1 - probabilities.sum(1, keepdim=True)).clamp(min=_MIN_REST_PROBABILITY)
    return torch.cat([probabilities, rest], 1)
