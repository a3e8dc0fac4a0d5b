"""Short general questions that a chat model asks itself, each with the beginning of its own answer.

The model writes a question after the header of a user's turn (Magpie, Xu et al. 2024). Left alone, it writes long
questions of a few kinds. So most are given their first word, and end with their first sentence.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypedDict

from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from lit_ft.common.options import run_seed
from lit_ft.compute.engine import Engine
from lit_ft.generation.local import LocalSampler
from lit_ft.generation.sampler import Completion, Request, SamplingParams
from lit_ft.parallel import Backend
from lit_ft.processing.chat import PROBE, Chat

# An empty one leaves the kind of question, and its language, to the model.
_FIRST_WORDS = (
    *("", "What", "Give me", "Write", "Why", "Suggest", "How", "Name"),
    *("", "Who", "Tell me", "List", "Is", "Explain", "I", "Translate"),
    *("", "Which", "Make", "Describe", "Can you", "Find", "Hello", "请"),
    *("", "Where", "Create", "Choose", "Do", "Calculate", "My", "¿"),
)
_SENTENCE_ENDS = ("?", ".", "!", "？", "。")
_REQUESTS_PER_UPDATE = {"cpu": 32, "cuda": 256}  # of the progress bar, on each rank
# Two of the numbers of a request's seed. The first is a step that no run reaches.
_QUESTION_SEED = (2**32 - 3, 0)
_ANSWER_SEED = (2**32 - 3, 1)


class QuestionSizes(NamedTuple):
    """How much a model writes."""

    questions: int
    question_tokens: int
    short_answer_tokens: int
    long_answer_tokens: int
    long_answers: int
    """How many of the questions, from the first on, get a long answer."""

    @property
    def answer_tokens(self) -> list[int]:
        """The most tokens of each question's answer."""
        short_answers = self.questions - self.long_answers
        return [self.long_answer_tokens] * self.long_answers + [self.short_answer_tokens] * short_answers


class Question(TypedDict):
    """A row of the file that the model writes."""

    question: str
    answer: str
    """The beginning of the answer, for whoever opens the file."""
    answer_ids: list[int]
    """Its tokens, without a stop token. Text that is cut off may not encode to the same tokens again."""


def write_questions(engine: Engine, ranks: Backend, sizes: QuestionSizes) -> list[Question]:
    """Return the model's distinct questions with their answers. All `ranks` call this, each with a whole model."""
    tokenizer = engine.spec.tokenizer
    chat = Chat(tokenizer)
    questions = _ask(engine, ranks, sizes)

    requests = []
    for index, (question, max_tokens) in enumerate(zip(questions, sizes.answer_tokens, strict=False)):
        prompt = chat.render([{"role": "user", "content": question}], to_reply=True)
        params = SamplingParams(max_new_tokens=max_tokens)
        prompt_ids = tokenizer.encode(prompt, add_special_tokens=False)
        requests.append(Request(index, prompt_ids, params, seed=(run_seed(), *_ANSWER_SEED, index)))

    answers = _complete(engine, ranks, requests, "Answering them")
    return [
        Question(question=question, answer=tokenizer.decode(answer.text_ids), answer_ids=answer.text_ids)
        for question, answer in zip(questions, answers, strict=True)
    ]


def stand_in_questions(tokenizer: PreTrainedTokenizerBase, sizes: QuestionSizes) -> list[Question]:
    """Return rows that are as long as the model's may be, for a run that is only planned."""
    token_ids = tokenizer.encode(
        "Some text. " * max(sizes.question_tokens, *sizes.answer_tokens), add_special_tokens=False
    )
    longest_words = max(len(tokenizer.encode(words, add_special_tokens=False)) for words in _FIRST_WORDS)
    question = tokenizer.decode(token_ids[: longest_words + sizes.question_tokens])
    return [Question(question=question, answer="", answer_ids=token_ids[:count]) for count in sizes.answer_tokens]


def _ask(engine: Engine, ranks: Backend, sizes: QuestionSizes) -> list[str]:
    """Return the questions that the model writes, without repeats and empty ones."""
    tokenizer = engine.spec.tokenizer
    chat = Chat(tokenizer)
    user_header = chat.render([{"role": "user", "content": PROBE}]).partition(PROBE)[0]
    sentence_end_ids = {tokenizer.encode(f"a{end}", add_special_tokens=False)[-1] for end in _SENTENCE_ENDS}
    # A byte-level vocabulary may spell a sign in pieces, with which other signs end too.
    sentence_end_ids = {token for token in sentence_end_ids if tokenizer.decode([token]) in _SENTENCE_ENDS}

    whole_turn = SamplingParams(max_new_tokens=sizes.question_tokens)
    first_sentence = replace(whole_turn, stop_token_ids=(*chat.stop_ids(engine.network.model), *sentence_end_ids))
    first_words = [_FIRST_WORDS[index % len(_FIRST_WORDS)] for index in range(sizes.questions)]
    requests = [
        Request(
            index,
            tokenizer.encode(user_header + words, add_special_tokens=False),
            first_sentence if words else whole_turn,
            seed=(run_seed(), *_QUESTION_SEED, index),
        )
        for index, words in enumerate(first_words)
    ]

    questions = []
    for words, completion in zip(first_words, _complete(engine, ranks, requests, "Writing questions"), strict=True):
        rest = completion.token_ids if completion.stop_token_id in sentence_end_ids else completion.text_ids
        token_ids = tokenizer.encode(words, add_special_tokens=False) + rest
        questions.append(tokenizer.decode(token_ids, skip_special_tokens=True).strip())
    return [question for question in dict.fromkeys(questions) if question]


def _complete(engine: Engine, ranks: Backend, requests: Sequence[Request], description: str) -> list[Completion]:
    """Return the completions of all the requests, in their order, of which each rank generates a share."""
    share = requests[ranks.rank :: ranks.world_size]
    sampler = LocalSampler(engine)
    size = _REQUESTS_PER_UPDATE.get(engine.network.device.type, _REQUESTS_PER_UPDATE["cpu"])
    completions: list[Completion] = []
    with tqdm(desc=description, total=len(share), unit=" rows", leave=False, disable=ranks.rank > 0) as progress:
        for start in range(0, len(share), size):
            completions += sampler.generate(share[start : start + size])
            progress.update(len(completions) - start)

    by_key = {completion.key: completion for of_rank in ranks.all_gather_object(completions) for completion in of_rank}
    return [by_key[request.key] for request in requests]
