import csv
import json
from pathlib import Path

import pytest

from lit_ft import DPO, CausalLM, FineTuneData, UsageError
from lit_ft.data.encoding.formats import to_example
from lit_ft.data.encoding.values import Cells
from tests import tiny
from tests.data.helpers import load, marked, sequences, trained_parts, with_template
from tests.training.helpers import history

TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}]{{ message.content | trim }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def turn(role):
    return lambda content: {"role": role, "content": content}


system, user, reply = turn("system"), turn("user"), turn("assistant")
ASKED = "[user]Tide?</s>[assistant]"
PAIR = [f"{ASKED}⟦High.</s>⟧", f"{ASKED}⟦Low.</s>⟧"]
DIALOGUES = {"chosen": [user("Tide?"), reply("High.")], "rejected": [user("Tide?"), reply("Low.")]}
TRANSCRIPT = "\n\nHuman: Tide?\n\nAssistant:"


def chat_tokenizer():
    return tiny.tokenizer(chat_template=TEMPLATE)


def pairs_of(source, **options):
    return marked(source, chat_tokenizer(), rows="pairs", **options)


def write_csv(row, as_text=json.dumps):
    with Path("rows.csv").open("w", newline="", encoding="utf-8") as file:
        cells = [cell if isinstance(cell, str) else as_text(cell) for cell in row.values()]
        csv.writer(file).writerows([list(row), cells])
    return "rows.csv"


def candidate(text, label):
    return {"content": [{"text": text}], "preferenceLabel": label}


def gemini(role, text):
    return {"role": role, "parts": [{"text": text}]}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Tide?", **DIALOGUES},
        {"prompt": [user("Tide?")], "chosen": [reply("High.")], "rejected": reply("Low.")},
        {"input": {"messages": [user("Tide?")]}, "preferred_output": [reply("High.")], "non_preferred_output": "Low."},
        {"prompt": "Tide?", "messages": DIALOGUES["chosen"], **DIALOGUES},
        {"messages": [user("Tide?"), reply("Slack.")], **DIALOGUES},
        {"messages": [user("Tide?"), reply("Slack.")], "chosen": "High.", "rejected": "Low."},
        {"prompt": DIALOGUES["chosen"], "chosen": "High.", "rejected": "Low."},
        {"chosen": f"{TRANSCRIPT} High.", "rejected": f"{TRANSCRIPT} Low."},
        {"prompt": TRANSCRIPT, "chosen": " High.", "rejected": " Low."},
        {"prompt": TRANSCRIPT, "chosen": f"{TRANSCRIPT} High.", "rejected": f"{TRANSCRIPT} Low."},
        {"messages": DIALOGUES["chosen"], "rejected_response": "Low."},
        {"prompt": "Tide?", "response": "High.", "rejected_response": "Low."},
        {"instruction": "Tide?", "input": "", "output": ["High.", "Low."]},
        {
            "messages": [
                user([{"text": "Tide?"}]),
                {
                    "role": "assistant",
                    "candidates": [candidate("Low.", "non-preferred"), candidate("High.", "preferred")],
                },
            ]
        },
        {
            "contents": [gemini("user", "Tide?")],
            "completions": [
                {"score": 0, "completion": gemini("model", "Low.")},
                {"score": 0.5, "completion": gemini("model", "High.")},
            ],
        },
        {
            "context": [user("Tide?")],
            "completions": [{"rank": 1, "completion": [reply("Low.")]}, {"rank": 0, "completion": [reply("High.")]}],
        },
        {"context": [user("Tide?")], "response1": "High.", "response2": "Low.", "overall_preference": -1},
        {"context": [user("Tide?")], "response1": "Low.", "response2": "High.", "overall_preference": 2},
    ],
)
def test_every_layout_gives_the_better_answer_and_then_the_worse_in_any_file(row):
    untouched = json.dumps(row)
    assert pairs_of([row]) == PAIR
    assert json.dumps(row) == untouched
    assert pairs_of(write_csv(row)) == PAIR


def test_a_ranking_gives_every_pair_in_its_order():
    data = load([{"instruction": "Tide?", "output": ["a", "b", "c"]}], rows="pairs")
    texts = [
        (sequence.role, data.spec.tokenizer.decode(sequence.input_ids[-2])) for sequence in sequences(data, "train")
    ]
    assert texts == list(zip(["chosen", "rejected"] * 3, "abacbc", strict=True))
    assert data.sets["train"][0].query(2, 0)[0].target == "a"


def test_a_tie_gives_no_pair_and_is_counted(capsys):
    row = {"context": "Tide?", "response1": "High.", "response2": "Low."}
    rows = [{**row, "overall_preference": preference} for preference in (0, -3)]
    assert pairs_of(rows) == PAIR
    assert "1 row left out as a tie" in capsys.readouterr().err
    assert len(load(rows, stage="predict", rows="pairs").sets["predict"][0]) == 2

    scores = {"Low.": 1, "High.": 2, "Slack.": 1}
    completions = [{"completion": text, "score": score} for text, score in scores.items()]
    answers = trained_parts(pairs_of([{"prompt": "Tide?", "completions": completions}]))
    assert answers == ["High.</s>", "Low.</s>", "High.</s>", "Slack.</s>"]
    assert "1 row with a tie" in capsys.readouterr().err


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.usefixtures("no_plots")
@pytest.mark.slow
def test_rankings_and_ties_are_trained_on(llama, streaming):
    def row(*ranks):
        completions = [{"completion": f" {word}", "rank": rank} for word, rank in zip(tiny.WORDS, ranks, strict=False)]
        return {"context": "the cat", "completions": completions}

    path = tiny.write_jsonl("rows.jsonl", [row(0, 0), row(2, 0, 1)])
    data = FineTuneData(path, val=path, batch_size=3, streaming=streaming, max_length=16)
    trainer = tiny.trainer("run", max_steps=6, max_epochs=6)
    trainer.fit(CausalLM(llama, objective=DPO(), optim={"lr": 3e-3}), data)
    assert history("run")[-1]["val/rows/reward_accuracy"] == 1


def test_a_row_with_a_rejected_response_trains_its_reply_without_an_objective():
    assert marked([{"messages": DIALOGUES["chosen"], "rejected_response": "Low."}], chat_tokenizer()) == PAIR[:1]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Tide?", "chosen": "High.", "rejected": None}, "has chosen and no rejected answer"),
        ({"prompt": "Tide?", "rejected": "Low."}, "has rejected and no chosen answer"),
        ({"messages": DIALOGUES["chosen"], "chosen": "High."}, "has chosen and no rejected answer"),
        ({"chosen": DIALOGUES["chosen"]}, "has chosen and no rejected answer"),
        ({"prompt": "Tide?", "chosen": "High.", "rejected": ""}, "the answer in rejected is empty"),
        ({"context": "Tide?", "response1": "High.", "overall_preference": 1}, "an answer is missing at response1 or"),
        (
            {"context": "Tide?", "response1": "a", "response2": "b", "overall_preference": "first"},
            "an answer's score or rank must be a number",
        ),
    ],
)
def test_a_pair_that_is_not_whole_is_named_or_skipped(row, cause):
    with pytest.raises(UsageError, match=f"row 2: {cause}"):
        pairs_of([DIALOGUES, row])
    assert pairs_of([DIALOGUES, row], bad_rows="skip") == PAIR


@pytest.mark.parametrize(
    "cells",
    [
        {"chosen": True},
        {"completions": [{"completion": "Low.", "score": 1}]},
        {"response1": "a", "overall_preference": 1},
    ],
)
def test_half_a_pair_is_no_fault_where_no_pair_is_needed(cells):
    assert marked([{"messages": [*DIALOGUES["chosen"], user("Thanks.")], **cells}], chat_tokenizer()) == PAIR[:1]
    assert query_of({"prompt": "Tide?", **cells}, chat_tokenizer(), rows="pairs")[0].prompt == ASKED


@pytest.mark.parametrize(
    "ending", [" High.\n\nHuman: Why?\n\nAssistant: Wind.", " High.\n\nHuman: Sure?\n\nAssistant:"]
)
def test_transcripts_that_are_no_pair_of_replies_are_trained_as_text(ending, capsys):
    rows = [{"chosen": f"{TRANSCRIPT} High.\n\nHuman: Sure?\n\nAssistant: Yes.", "rejected": TRANSCRIPT + ending}]
    assert pairs_of(rows) == pairs_of(rows, raw_prompts=True)
    assert "1 row with transcripts as text" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("prompt", "before"),
    [
        ([system("Be brief.")], "[system]Be brief.</s>"),
        ([system("Be brief."), user("Tide?")], "[system]Be brief.</s>"),
        ([user("Hi"), reply("Yo")], "[user]Hi</s>[assistant]Yo</s>"),
        ([user("Hi"), reply("Yo"), user("Tide?")], "[user]Hi</s>[assistant]Yo</s>"),
        ([system("Be brief."), user("Q: Tide?")], "[system]Be brief.</s>"),
    ],
)
def test_what_only_the_prompt_has_stays_before_whole_dialogues(prompt, before):
    assert pairs_of([{"prompt": prompt, **DIALOGUES}]) == [before + text for text in PAIR]


def test_a_prompts_image_comes_once_whether_or_not_the_dialogues_have_it():
    request = user([{"type": "image", "image": "sea.png"}, {"type": "text", "text": "Tide?"}])
    with_image = {side: [request, answer] for side, (_, answer) in DIALOGUES.items()}
    for dialogues in (DIALOGUES, with_image):
        example = to_example(Cells({"prompt": [request], **dialogues}, {}), "pairs")
        assert (example.images, [message["content"] for message in example.messages]) == (["sea.png"], ["<image>Tide?"])


def test_a_prompt_that_the_dialogues_hold_is_not_added_again():
    earlier = [system("Be brief."), user("Hi"), reply("Yo")]
    dialogues = {side: earlier + messages for side, messages in DIALOGUES.items()}
    for prompt in ("Hi", "Tide?", earlier, [*earlier, user("Tide?")]):
        assert pairs_of([{"prompt": prompt, **dialogues}]) == pairs_of([dialogues])


@pytest.mark.parametrize("as_text", [json.dumps, repr])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user("Tide?")], "completion": [reply("High.")]},
        {"prompt": [user("Tide?")], "completion": "High."},
        {"prompt": "Tide?", "completion": [reply("High.")]},
        {"question": "Tide?", "answer": DIALOGUES["chosen"]},
        {"prompt": TRANSCRIPT, "completion": " High."},
    ],
)
def test_a_completions_cells_may_hold_messages(row, as_text):
    assert marked([row], chat_tokenizer()) == marked(write_csv(row, as_text), chat_tokenizer()) == PAIR[:1]


@pytest.mark.parametrize(
    "answer",
    [json.dumps(DIALOGUES["chosen"]), '[{"role": "admin", "content": "a"}]', "Human: Hi\n\nAssistant: Yo", '{"a": 1}'],
)
def test_an_answer_that_was_asked_for_stays_text(answer):
    assert trained_parts(marked([{"prompt": "Write it.", "completion": answer}], chat_tokenizer())) == [f"{answer}</s>"]


def test_a_damaged_list_of_messages_is_named(capsys):
    load([{"prompt": "Tide?", "completion": json.dumps([reply("High.")])[:-3]}])
    assert "completion looks like a list of messages" in capsys.readouterr().err


def test_a_transcripts_whole_last_reply_is_trained_unless_prompts_are_raw():
    start = f"{TRANSCRIPT} Where?\n\nHuman: Here.\n\nAssistant: It is"
    rows = [{"chosen": f"{start} high.", "rejected": f"{start} low."}]
    assert pairs_of(rows)[0] == f"{ASKED}Where?</s>[user]Here.</s>[assistant]⟦It is high.</s>⟧"
    assert pairs_of(rows, raw_prompts=True)[0] == f"<s>{start}⟦ high.</s>⟧"


@pytest.mark.parametrize(
    ("prompt", "ending", "is_removed_from_pair", "is_removed_from_completion"),
    [("Tide? Answer:", " High", True, True), ("the tide", " is high", True, False), ("Hi", "gh", False, False)],
)
def test_a_prompt_that_a_base_models_answers_repeat_comes_once(
    prompt, ending, is_removed_from_pair, is_removed_from_completion
):
    whole = prompt + ending
    expected = {True: f"<s>{prompt}⟦{ending}</s>⟧", False: f"<s>{prompt}⟦{whole}</s>⟧"}
    pair = {"prompt": prompt, "chosen": whole, "rejected": f"{whole}er"}
    assert marked([pair], rows="pairs")[0] == expected[is_removed_from_pair]
    assert marked([{"prompt": prompt, "completion": whole}]) == [expected[is_removed_from_completion]]


def test_a_chat_models_answers_may_begin_with_their_prompt(capsys):
    row = {"prompt": "Hello", "chosen": "Hello there", "rejected": "Hello!"}
    assert trained_parts(pairs_of([row])) == ["Hello there</s>", "Hello!</s>"]
    assert "its answer repeats the prompt, and is trained whole" in capsys.readouterr().err


@pytest.mark.parametrize("ending", ["</s>", "</s>\n", "</s> \n\n"])
def test_data_that_has_its_end_token_gets_no_other(ending):
    assert marked([{"text": f"High.{ending}"}]) == ["<s>⟦High.</s>⟧"]
    assert marked([{"prompt": "Tide?", "completion": f"High.{ending}"}]) == ["<s>Tide?⟦High.</s>⟧"]

    tokenizer = tiny.tokenizer(chat_template=TEMPLATE.replace("</s>", "<|end|>"), extra_special_tokens=["<|end|>"])
    ending = ending.replace("</s>", "<|end|>")
    row = {side: f"[user]Tide?<|end|>[assistant] {side}{ending}" for side in ("chosen", "rejected")}
    assert trained_parts(marked([row], tokenizer, rows="pairs")) == [" chosen<|end|>", " rejected<|end|>"]


def query_of(row, tokenizer, **options):
    return load([row], tokenizer, stage="predict", **options).sets["predict"][0].query(0, 0)


def test_a_started_reply_is_continued_in_training_and_in_prediction():
    prompt = [user("Tide?"), reply("It is")]
    expected = [f"{ASKED}It is⟦ high.</s>⟧", f"{ASKED}It is⟦ low.</s>⟧"]
    pair = {"prompt": prompt, "chosen": [reply(" high.")], "rejected": " low."}
    completion = {"prompt": prompt, "completion": " high."}
    assert pairs_of([pair]) == expected
    assert marked([completion], chat_tokenizer()) == expected[:1]

    for row, target in ((pair, None), (completion, " high."), ({"prompt": prompt}, None)):
        query, _ = query_of(row, chat_tokenizer())
        assert (query.prompt, query.target) == (f"{ASKED}It is", target)

    prediction = {"prompt": query.prompt, "prediction": " high.", **json.loads(query.request)}
    assert marked([prediction], chat_tokenizer()) == expected[:1]


@pytest.mark.parametrize("name", ["qwen3", "llama3", "gemma", "deepseekv3", "gptoss"])
@pytest.mark.parametrize(
    ("start", "rest"), [("It is ", "high."), ("t", "he </s> tide"), ("<think>\nThe moon", " is up.\n</think>\n\nHigh.")]
)
def test_a_started_reply_is_trained_after_the_tokens_that_generation_is_given(name, start, rest):
    tokenizer = with_template(name)
    prompt = [user("Tide?"), reply(start)]
    [sequence] = sequences(load([{"prompt": prompt, "completion": rest}], tokenizer))
    query, asked = query_of({"prompt": prompt}, tokenizer)

    untrained = sequence.labels.count(-100)
    assert query.prompt.endswith(start) and sequence.input_ids[:untrained] == asked.input_ids
    assert tokenizer.decode(sequence.input_ids[untrained:-1]) == rest
