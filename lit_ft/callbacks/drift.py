"""The callback that measures how far a model's general behaviour has moved since the fit began.

That distance is called drift. It shows forgetting without any data from the user: the starting model answers ten fixed
prompts, and its probabilities along those answers are compared with those of the model in training.
"""

from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lit_ft.common.batch import IGNORE, Batch
from lit_ft.common.errors import UsageError
from lit_ft.compute.engine import Engine
from lit_ft.compute.head import chunk_slices
from lit_ft.generation.predictor import continue_prompts
from lit_ft.modules.causal import CausalLM
from lit_ft.processing.chat import Chat
from lit_ft.training.extension import Extension
from lit_ft.training.run import run_of

# Pairs of a question for a chat model, and a beginning for a base model to continue.
_PROMPTS = (
    ("Give me three tips for sleeping better.", "Here are three tips for sleeping better:"),
    ("Why is the sky blue?", "The sky looks blue because"),
    ("Write a Python function that reverses a string.", "def reverse(text):\n"),
    ("Write a short poem about autumn.", "A poem about autumn\n\n"),
    (
        "A shirt costs $20 and is 15% off. What do I pay?",
        "Problem: A shirt costs $20 and is 15% off. What do I pay?\nSolution:",
    ),
    ("Draft a polite email that moves a meeting to Friday.", "Dear colleagues,\n\nI am writing to"),
    ("What caused the fall of the Roman Empire?", "The fall of the Roman Empire was"),
    ("¿Cómo se prepara una tortilla de patatas?", "Para preparar una tortilla de patatas,"),
    ("请解释什么是光合作用。", "光合作用是"),
    ("I feel nervous about tomorrow's interview. Any advice?", "When she opened the door, she"),
)
_ANSWER_TOKENS = 32
_KEPT_TOKENS = 64  # at each position, the starting model's probabilities of this many likeliest tokens are kept
_SHOWN_ANSWERS = 4  # in the report
_MIN_VOCABULARY = 101  # a smaller one, such as that of proteins, is not for text
_MIN_CONTEXT = 4 * _ANSWER_TOKENS
_MIN_REST_PROBABILITY = 1e-6


class Drift(Extension, Callback):
    """Logs `val/drift`: the KL divergence from the starting model, in nats a token, on its answers to general prompts.

    It is measured at each validation and at the end. It keeps the starting model's likeliest tokens, and no weights.
    """

    def __init__(self) -> None:
        self._start: dict[str, Any] = {}
        """What is kept of the starting model, which goes into checkpoints.

        `prompts` and `answers` are lists of tokens, and `is_chat` says which kind of prompts they are. `ids` are the
        likeliest tokens at each position of the answers, and `log_probs` are theirs: both are (positions, kept tokens).
        """

    @staticmethod
    def suits(module: object) -> bool:
        """Return whether drift can be measured: the module must be a pretrained text model with enough context."""
        if not isinstance(module, CausalLM) or module.spec.source.pretrained is None or module.spec.vision:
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

        prompts = _encode_prompts(pl_module)
        answers = _greedy_answers(pl_module.engine, prompts)
        self._start = {"prompts": prompts, "answers": answers, "is_chat": pl_module.spec.is_chat_model}
        self._start["log_probs"], self._start["ids"] = self._score_answers(pl_module.engine, None)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: CausalLM) -> None:
        """Add the drift to the scores of the validation that has just ended."""
        if not self._start:
            return
        run = run_of(trainer)
        if not run.scores:
            return

        drift = 0.0 if trainer.sanity_checking else self._measure(pl_module.engine)
        run.add_score("val/drift", drift)

    def on_train_end(self, trainer: Trainer, pl_module: CausalLM) -> None:
        """Give the run its final drift, with a few answers from before and after training for the report."""
        drift = self._measure(pl_module.engine)
        final_answers = _greedy_answers(pl_module.engine, self._start["prompts"][:_SHOWN_ANSWERS])

        decode = pl_module.tokenizer.decode
        samples = []
        for (question, beginning), before, after in zip(_PROMPTS, self._start["answers"], final_answers, strict=False):
            prompt = question if self._start["is_chat"] else beginning
            samples.append({"prompt": prompt, "before": decode(before), "after": decode(after)})

        run = run_of(trainer)
        run.history.records[-1].setdefault("val/drift", drift)
        run.findings["drift"] = {"value": drift, "samples": samples}

    def _measure(self, engine: Engine) -> float:
        """Return the mean KL divergence from the starting model to the present one, alike on all ranks.

        All tokens but the starting model's likeliest are merged into one outcome, so this is a little below the
        divergence over the whole vocabulary.
        """
        log_probs, _ = self._score_answers(engine, self._start["ids"])
        start = _probabilities_with_rest(self._start["log_probs"])
        present = _probabilities_with_rest(log_probs)
        divergence = float(torch.xlogy(start, start / present).sum(1).mean())
        return engine.backend.broadcast(max(divergence, 0.0))

    def _score_answers(self, engine: Engine, token_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the model's log-probabilities of some tokens at each position of the starting answers, and the tokens.

        The tokens are `token_ids`, or if that is None, the model's likeliest. `token_ids` and both results are
        (positions, kept tokens), on the host.
        """
        batch = _batch_of(self._start["prompts"], self._start["answers"])
        log_prob_chunks: list[Tensor] = []
        id_chunks: list[Tensor] = []

        def score() -> None:
            hidden, head, *_ = engine.network.states(batch.inputs, batch.trained)
            start = 0
            for chunk in chunk_slices(head, hidden):
                log_probs = head(hidden[chunk]).float().log_softmax(-1)
                if token_ids is None:
                    ids = log_probs.topk(_KEPT_TOKENS).indices
                else:
                    ids = token_ids[start : start + len(log_probs)].to(log_probs.device)
                log_prob_chunks.append(log_probs.gather(1, ids).cpu())
                id_chunks.append(ids.cpu())
                start += len(log_probs)

        engine.infer(score)
        return torch.cat(log_prob_chunks), torch.cat(id_chunks)


def _encode_prompts(module: CausalLM) -> list[list[int]]:
    """Return the tokens of the questions for a chat model, or of the beginnings for a base model."""
    tokenizer = module.tokenizer
    if not module.spec.is_chat_model:
        return [tokenizer.encode(beginning, add_special_tokens=True) for _, beginning in _PROMPTS]

    chat = Chat(tokenizer)
    texts = [chat.render([{"role": "user", "content": question}], to_reply=True) for question, _ in _PROMPTS]
    return [tokenizer.encode(text, add_special_tokens=False) for text in texts]


def _greedy_answers(engine: Engine, prompts: list[list[int]]) -> list[list[int]]:
    """Return the tokens of the model's answer to each prompt, alike on all ranks."""
    answers = continue_prompts(engine, prompts, {"do_sample": False, "max_new_tokens": _ANSWER_TOKENS})
    return engine.backend.broadcast(answers)


def _batch_of(prompts: list[list[int]], answers: list[list[int]]) -> Batch:
    """Return the prompts with their answers as a batch in which the answers are labelled."""
    sequences = []
    labels = []
    for prompt, answer in zip(prompts, answers, strict=True):
        # An arbitrary last token is added, so that the prediction after the answer, often a stop token, is scored too.
        ids = torch.tensor([*prompt, *answer, prompt[-1]])
        sequences.append(ids)
        labels.append(ids.where(torch.arange(len(ids)) >= len(prompt), IGNORE))

    pad = partial(pad_sequence, batch_first=True)
    mask = pad([torch.ones_like(ids) for ids in sequences])
    return Batch.from_collated(
        {"input_ids": pad(sequences), "attention_mask": mask, "labels": pad(labels, padding_value=IGNORE)}
    )


def _probabilities_with_rest(log_probs: Tensor) -> Tensor:
    """Return the probabilities of `log_probs` (positions, kept tokens), with a last column for all other tokens."""
    probabilities = log_probs.double().exp()
    rest = (1 - probabilities.sum(1, keepdim=True)).clamp(min=_MIN_REST_PROBABILITY)
    return torch.cat([probabilities, rest], 1)
