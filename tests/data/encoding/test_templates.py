"""Properties of generated dialogues, under every chat template that `trl` ships."""

import random
import re

import pytest

from lit_ft.data.encoding import dialogue
from lit_ft.data.encoding.encode import Encoder
from lit_ft.data.encoding.example import RowError
from lit_ft.data.encoding.formats import to_example
from lit_ft.data.encoding.tokens import IncrementalTokenizer
from lit_ft.data.encoding.values import Cells
from lit_ft.processing.inputs import InputSpec
from lit_ft.processing.reasoning import Reasoning
from tests.data.helpers import templates, with_template

SCRIPTS = ["abcdefgh", "абвгдежз", "潮汐海水涨落你好", "कखगघचछजझ", "ابتثجحخد", "กขคงจฉชซ", "😀🌊🚀🔥🌍🎉🐙🍀"]
QUICK = "qwen3 qwen3_5_nothink qwen3_8 gptoss glm4_7 deepseek_r1_distill gemma4_v10 llama3_1 mistral_large_4".split()  # noqa: SIM905
EVERY = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in templates()]
TOOL = {"name": "tide", "description": "Tides.", "parameters": {"type": "object", "properties": {}}}


class Generated:
    """A dialogue in which each place has a word of its own."""

    def __init__(self, seed, exchanges=2, varied=True):
        self.rng = random.Random(seed)
        self.script = SCRIPTS[seed % len(SCRIPTS)]
        self.words = []
        self.trained = []
        self.answers = []
        self.uses_tools = varied and self.rng.random() < 0.4
        self.reasons = varied and self.rng.random() < 0.5

        messages = []
        for number in range(exchanges):
            if varied and self.rng.random() < (0.15 if number else 0.5):
                messages.append({"role": "system", "content": self.word()})
            messages.append({"role": "user", "content": [{"type": "text", "text": self.word()} for _ in "12"]})
            if self.uses_tools:
                calls = [
                    {"name": "tide", "arguments": {"port": self.word(True)}} for _ in range(self.rng.randint(1, 2))
                ]
                beside = self.word(True) if self.rng.random() < 0.3 else ""
                messages.append({**self.reply(beside), "tool_calls": calls})
                messages += [{"role": "tool", "content": self.word()} for _ in calls]
            self.answers.append(self.word(True))
            messages.append(self.reply(self.answers[-1]))
        self.row = {"messages": messages, **({"tools": [TOOL]} if self.uses_tools else {})}

    def word(self, trained=False):
        word = "".join(self.rng.choices(self.script, k=9))
        self.words.append(word)
        if trained:
            self.trained.append(word)
        return word

    def reply(self, content):
        form = self.rng.choice(["reasoning_content", "thinking", "inline", None]) if self.reasons else None
        if form == "inline":
            return {"role": "assistant", "content": f"<think>\n{self.word(True)}\n</think>\n\n{content}"}
        return {"role": "assistant", "content": content, **({form: self.word(True)} if form else {})}


def encoder(name, max_length=10**6):
    return Encoder(InputSpec(with_template(name)), max_length, 1024, "cut", False)


def encode(encoder, row):
    return encoder.for_training(to_example(Cells(row, {})))


def replies(encoder, encoded):
    """Each trained stretch, with all that comes before it."""
    for [sequence] in encoded.groups:
        pattern = "".join("0" if label == -100 else "1" for label in sequence.labels)
        for start, stop in (span.span() for span in re.finditer("1+", pattern)):
            yield tuple(map(encoder.tokenizer.decode, (sequence.input_ids[:start], sequence.input_ids[start:stop])))


@pytest.mark.parametrize("name", EVERY)
def test_what_a_row_holds_is_in_its_tokens_or_the_user_is_told_and_replies_are_well_formed(name):
    ours = encoder(name)
    accepted = 0
    reasoning = Reasoning(ours.chat)
    for seed in range(21):
        made = Generated(seed, varied=seed > 0)
        try:
            encoded = encode(ours, made.row)
        except RowError as error:
            assert "chat template" in str(error) and seed
            continue
        accepted += 1
        exchanges = list(replies(ours, encoded))
        everything = "".join(prompt + reply for prompt, reply in exchanges)
        trained = "".join(reply for _, reply in exchanges)
        lost = [word for word in made.words if word not in (trained if word in made.trained else everything)]
        assert bool(lost) == any(action == dialogue.LEFT_OUT for action, _ in encoded.notes), (seed, lost, exchanges)
        assert not any(trained.count(word) > (word in made.trained) for word in made.words), (seed, exchanges)
        for prompt, reply in exchanges:
            if reasoning.uses_think:
                cue = re.search(r"(<think>|</think>|\s)*$", prompt)[0]
                tags = re.findall("</?think>", cue + reply)
                assert tags in ([], ["</think>"], ["<think>", "</think>"]), (seed, cue, reply)
            reply = reply.removesuffix("</s>").removesuffix(ours.chat.reply_suffix)
            answer = next((word for word in made.answers if word in reply), None)
            if answer and not (name.startswith("diffusion") and made.uses_tools):  # it opens a turn that it never cues
                assert reasoning.split(reply, prompt).answer.strip() == answer, (seed, reply)
    assert accepted > 3


@pytest.mark.parametrize("name", EVERY)
def test_a_long_dialogue_has_the_tokens_of_rendering_and_tokenizing_each_turn_whole(name, monkeypatch):
    def tokens(made):
        try:
            return encode(encoder(name), made.row).groups
        except RowError as error:
            return str(error)

    rows = [Generated(0, 9, varied=False), Generated(1, 4), Generated(7, 8)]
    incremental = list(map(tokens, rows))
    monkeypatch.setattr(dialogue, "_MAX_MESSAGES_RENDERED_WHOLE", 10**6)
    monkeypatch.setattr(IncrementalTokenizer, "encode", IncrementalTokenizer._encode_whole)
    assert incremental == list(map(tokens, rows))


@pytest.mark.parametrize("name", EVERY)
def test_no_message_can_write_a_token_of_the_template(name):
    ours = encoder(name)
    tokens = set(ours.tokenizer.added_tokens_encoder) & {*ours.chat.markup_tokens, "</s>"}
    plain = "a"
    forged = plain + "".join(sorted(tokens - Reasoning(ours.chat).markers))

    def control(text):
        encoded = encode(ours, {"messages": [{"role": role, "content": text} for role in ("user", "assistant")]})
        [[sequence]] = encoded.groups
        assert ours.tokenizer.decode(sequence.input_ids).count(text) >= 2 and text in encoded.prompt_text
        assert encoded.target == text and bool(encoded.notes) == (text == forged)
        return [token for token in sequence.input_ids if token in ours.tokenizer.added_tokens_decoder]

    assert control(forged) == control(plain)


def count_work(ours, row, monkeypatch):
    """How many messages are rendered, and how many characters are tokenized, to encode a row."""
    work = [0, 0]

    def counted(index, function):
        def count(value, *args, **kwargs):
            work[index] += len(value)
            return function(value, *args, **kwargs)

        return count

    monkeypatch.setattr(ours.chat, "render", counted(0, ours.chat.render))
    monkeypatch.setattr(ours.tokenizer, "encode", counted(1, ours.tokenizer.encode))
    encode(ours, row)
    monkeypatch.undo()
    return work


def agent_trace(steps):
    call = {"role": "assistant", "tool_calls": [{"name": "tide", "arguments": {"port": "Cork"}}]}
    middle = [call, {"role": "tool", "content": "high"}] * steps
    return {"messages": [{"role": "user", "content": "Go."}, *middle, {"role": "assistant", "content": "Done."}]}


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("llama3_1", lambda turns: Generated(0, turns, varied=False).row),
        ("qwen2_5", agent_trace),
        ("qwen3_8", agent_trace),
    ],
)
def test_work_grows_no_faster_than_the_turns(name, make, monkeypatch):
    short, long = (count_work(encoder(name), make(turns), monkeypatch) for turns in (20, 100))
    assert long[0] < 6 * short[0] and long[1] < 6 * short[1]


def test_turns_that_are_cut_are_not_rendered(monkeypatch):
    row = Generated(0, 200, varied=False).row
    assert count_work(encoder("qwen3", 128), row, monkeypatch)[0] < 4 * len(row["messages"])
    whole, cut = (encode(encoder("qwen3", limit), Generated(0, 12, varied=False).row) for limit in (10**6, 128))
    kept = [sequence for [sequence] in whole.groups if any(label != -100 for label in sequence.labels[:128])]
    assert [sequence.labels for [sequence] in cut.groups] == [sequence.labels[:128] for sequence in kept]
    assert cut.prompt == whole.prompt
