"""How far a model's general behaviour has moved since the fit began."""

from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lit_ft.common.batch import IGNORE, Batch
from lit_ft.common.errors import UsageError
from lit_ft.compute.engine import Engine
from lit_ft.compute.head import chunks
from lit_ft.generation.predictor import Predictor
from lit_ft.modules.causal import CausalLM
from lit_ft.processing.chat import Chat
from lit_ft.training.run import run_of

# What a chat model is asked, and what a base model continues.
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
_TOKENS, _LIKELIEST, _SHOWN = 32, 64, 4


class Drift(Callback):
    """Logs `val/drift`: the KL divergence from the starting model, in nats a token, on its answers to general prompts.

    It is measured at each validation and at the end. It keeps the starting model's likeliest tokens, and no weights.
    """

    def __init__(self) -> None:
        self._start: dict[str, Any] = {}

    @staticmethod
    def suits(module: object) -> bool:
        """Whether it is a pretrained text model."""
        if not isinstance(module, CausalLM) or module.builder.source.pretrained is None or module.builder.vision:
            return False
        return len(module.tokenizer) > 100 and (module.builder.source.context_length or 2**31) >= 4 * _TOKENS

    def setup(self, trainer: Trainer, pl_module: CausalLM, stage: str) -> None:
        self._start = {}
        if stage == "fit" and not self.suits(pl_module):
            raise UsageError("Drift asks a pretrained text model general questions. Remove it for this model.")

    def state_dict(self) -> dict[str, Any]:
        return self._start

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._start = dict(state_dict)

    def on_fit_start(self, trainer: Trainer, pl_module: CausalLM) -> None:
        """A resumed model has its starting weights at this point, for a checkpoint that was made without this."""
        if not self._start:
            tokenizer, chat, is_chat = pl_module.tokenizer, Chat(pl_module.tokenizer), pl_module.builder.is_chat_model
            texts = [
                chat.render([{"role": "user", "content": a}], to_reply=True) if is_chat else b for a, b in _PROMPTS
            ]
            prompts = [tokenizer.encode(text, add_special_tokens=not is_chat) for text in texts]
            self._start = {"prompts": prompts, "answers": _answers(pl_module.engine, prompts), "is_chat": is_chat}
            self._start["log_probs"], self._start["ids"] = self._predict(pl_module.engine, None)

    def _predict(self, engine: Engine, ids: Tensor | None) -> tuple[Tensor, Tensor]:
        """At each place of the answers, the log-probabilities of these tokens, or of the likeliest ones."""
        found: list[tuple[Tensor, Tensor]] = []

        def work(part: Batch) -> None:
            hidden, head, *_ = engine.network.states(part.inputs, part.trained)
            for chunk in chunks(head, hidden):
                every, done = head(hidden[chunk]).float().log_softmax(-1), sum(len(own) for own, _ in found)
                own = every.topk(_LIKELIEST).indices if ids is None else ids[done : done + len(every)].to(every.device)
                found.append((every.gather(1, own).cpu(), own.cpu()))

        # The place after an answer's last token counts too, where the model may have stopped.
        pairs = list(zip(self._start["prompts"], self._start["answers"], strict=True))
        rows = [torch.tensor([*prompt, *answer, prompt[-1]]) for prompt, answer in pairs]
        labels = [
            row.where(torch.arange(len(row)) >= len(prompt), IGNORE)
            for row, (prompt, _) in zip(rows, pairs, strict=True)
        ]
        pad = partial(pad_sequence, batch_first=True)
        tensors = {"input_ids": pad(rows), "attention_mask": pad([torch.ones_like(row) for row in rows])}
        engine.infer(partial(work, Batch.of({**tensors, "labels": pad(labels, padding_value=IGNORE)})))
        return torch.cat([values for values, _ in found]), torch.cat([own for _, own in found])

    def _measure(self, engine: Engine) -> float:
        """The other tokens count as one, so this is a little below the divergence over the whole vocabulary."""
        then, now = (
            torch.cat([one.double().exp(), (1 - one.double().exp().sum(1, keepdim=True)).clamp(min=1e-6)], 1)
            for one in (self._start["log_probs"], self._predict(engine, self._start["ids"])[0])
        )
        return engine.backend.broadcast(max(float(torch.xlogy(then, then / now).sum(1).mean()), 0.0))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: CausalLM) -> None:
        if self._start and (run := run_of(trainer)).scores:
            value = 0.0 if trainer.sanity_checking else self._measure(pl_module.engine)
            run.scores["val/drift"] = run.history.rows[-1]["val/drift"] = value
            if not trainer.barebones:
                pl_module.log("val/drift", value)

    def on_train_end(self, trainer: Trainer, pl_module: CausalLM) -> None:
        run, start, decode = run_of(trainer), self._start, pl_module.tokenizer.decode
        value, final = self._measure(pl_module.engine), _answers(pl_module.engine, start["prompts"][:_SHOWN])
        samples = zip(_PROMPTS, start["answers"], final, strict=False)
        run.history.rows[-1].setdefault("val/drift", value)
        run.drift = {
            "value": value,
            "samples": [
                {"prompt": own[not start["is_chat"]], "before": decode(a), "after": decode(b)} for own, a, b in samples
            ],
        }


def _answers(engine: Engine, prompts: list[list[int]]) -> list[list[int]]:
    return engine.backend.broadcast(Predictor(engine, {"do_sample": False}).continuations(prompts, _TOKENS))
