"""Writes the tokens that a release gives a row of each data format, which `test_tokens.py` compares with today's.

Run it as a script in an empty folder, with `HF_HUB_OFFLINE=1` and a checkout of that release on `PYTHONPATH`, and give
it the release's folder under `files/`. A row that the release refuses is left out.
"""

import csv
import gzip
import json
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

import datasets
import openpyxl
import pyarrow as pa
from pyarrow import parquet

import lit_ft
from tests import tiny_vision

BASE = str(Path(__file__).with_name("files") / "v1/base")
TEMPLATE = (
    "{% if tools %}[tools]{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


@dataclass
class Case:
    """A row, or a file's text, with what is needed to read it."""

    row: object
    file: str = "rows.jsonl"
    """One in `clone/` is loaded by `datasets`, as a Hub data set is. `saved` is a folder that `save_to_disk` wrote."""
    objective: str | None = None
    stage: str = "train"
    options: dict = field(default_factory=dict)
    models: tuple[str, ...] = ("base", "chat")


def turn(role):
    return lambda content, **fields: {"role": role, "content": content, **fields}


def share_gpt(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


system, user, reply, tool = map(turn, ("system", "user", "assistant", "tool"))
ASKED, GOOD, BAD = user("the cat"), reply("sat"), reply("ran")
COMPLETION = {"prompt": "the cat", "completion": " sat"}
SIDES = {"chosen": " sat", "rejected": " ran"}
DIALOGUES = {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}
QUESTION = {"question": "the sun is", "choices": ["red", "blue"]}
SCHEMA = {"type": "object"}
TOOL = {"name": "sun", "parameters": SCHEMA}
CALL = {"name": "sun", "arguments": {"a": 1}}
IMAGE = "image.png"
PREDICTION = {"prompt": "[user]the cat</s>[assistant]", "prediction": "sat", "finish_reason": "stop"}
TRANSCRIPT = "\n\nHuman: the cat\n\nAssistant: the cat"

CASES = {
    "completion": Case(COMPLETION),
    "completion, raw": Case(COMPLETION, options={"raw_prompts": True}),
    "question and answer": Case({"Question": "one and two", "answer": 3}),
    "input and output": Case({"input": "the cat", "output": "sat", "system": "be"}),
    "mapped columns": Case(
        {"a": "the", "b": [{"c": "cat"}]}, options={"columns": {"prompt": "a", "response": "b.0.c"}}
    ),
    "completion as messages": Case({"prompt": [ASKED, GOOD, ASKED], "completion": [BAD]}),
    "completion as JSON": Case({"prompt": "a dialogue", "completion": json.dumps([ASKED, GOOD])}),
    "alpaca": Case({"instruction": "the", "input": "cat", "output": "sat", "history": [["one", "two"]]}),
    "text": Case({"text": "the cat sat"}),
    "text in windows": Case({"text": "the cat sat on a mat"}, options={"max_length": 4}),
    "messages": Case({"messages": [system("be"), ASKED, reply("ran", weight=0), ASKED, GOOD]}),
    "messages with parts": Case({"messages": [user([{"type": "text", "text": "the cat"}]), GOOD]}),
    "messages with tools": Case(
        {"tools": [TOOL], "messages": [ASKED, reply("", tool_calls=[{"function": CALL}]), tool("red"), GOOD]}
    ),
    "messages with reasoning": Case({"messages": [ASKED, reply("sat", reasoning_content="hill")]}, models=("chat",)),
    "messages with a loss flag": Case({"messages": [ASKED, reply("ran", loss=False), ASKED, GOOD]}),
    "bare messages": Case([ASKED, GOOD]),
    "sharegpt": Case({"conversations": share_gpt(("human", "the cat"), ("gpt", "sat"))}),
    "sharegpt with tools": Case(
        {
            "tools": json.dumps([TOOL]),
            "conversations": share_gpt(
                ("human", "the cat"), ("function_call", json.dumps(CALL)), ("observation", "red"), ("gpt", "sat")
            ),
        }
    ),
    "anthropic": Case(
        {
            "system": "be",
            "tools": [{"name": "sun", "input_schema": SCHEMA}],
            "messages": [
                ASKED,
                reply([{"type": "tool_use", "id": "a", "name": "sun", "input": {"a": 1}}]),
                user([{"type": "tool_result", "tool_use_id": "a", "content": "red"}]),
                GOOD,
            ],
        }
    ),
    "bedrock": Case({"system": [{"text": "be"}], "messages": [user([{"text": "the"}]), reply([{"text": "cat"}])]}),
    "gemini": Case({"contents": [{"role": role, "parts": [{"text": "the"}]} for role in ("user", "model")]}),
    "tokens with labels": Case({"input_ids": [0, 70, 71, 1], "labels": [-100, -100, 71, 1]}),
    "tokens with a mask": Case({"input_ids": [0, 70, 71, 1], "completion_mask": [0, 0, 1, 1]}),
    "prediction": Case({**PREDICTION, "input": [ASKED]}),
    "prediction, cut off": Case({**PREDICTION, "finish_reason": "length"}),
    "label as the answer": Case(
        {"text": "the cat", "label": False}, options={"columns": {"prompt": "text", "completion": "label"}}
    ),
    "label beside the answer": Case({**COMPLETION, "label": True}),
    "unpaired preference": Case({**COMPLETION, "label": False}, objective="KTO"),
    "unpaired dialogue": Case({"messages": [ASKED, BAD, ASKED, GOOD], "kto_tag": 1}, objective="KTO"),
    "pair": Case({"prompt": "the cat", **SIDES}, objective="DPO"),
    "pair of dialogues": Case({"prompt": "the cat", "messages": [ASKED, GOOD], **DIALOGUES}, objective="DPO"),
    "pair of texts": Case({"chosen": "the cat sat", "rejected": "the cat ran"}, objective="DPO"),
    "pair after messages": Case({"prompt": [system("be"), ASKED], **SIDES}, objective="DPO"),
    "pair in alpaca": Case({"instruction": "the", "input": "cat", "output": "was", **SIDES}, objective="DPO"),
    "pair in sharegpt": Case({"conversations": share_gpt(("human", "the cat")), **SIDES}, objective="DPO"),
    "pair of openai": Case(
        {"input": {"messages": [ASKED]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]}, objective="DPO"
    ),
    "reply beside a pair": Case({"messages": [ASKED, GOOD], **DIALOGUES}),
    "choices to score": Case({**QUESTION, "answer": 1}, stage="val"),
    "choices in the question": Case({**QUESTION, "question": "A) red B) blue", "answer": "B"}),
    **{f"{suffix} file": Case(COMPLETION, f"rows.{suffix}") for suffix in ("json", "jsonl.gz", "parquet", "xlsx")},
    **{f"{suffix} file": Case({"messages": [ASKED, GOOD], "id": 1}, f"rows.{suffix}") for suffix in ("csv", "tsv")},
    **{f"{suffix} file": Case("the cat\nsat\n", f"rows.{suffix}") for suffix in ("txt", "md")},
    "arrow file": Case(COMPLETION, "rows.arrow"),
    "saved dataset": Case({"messages": [ASKED, GOOD]}, "saved"),
    **{f"hub {suffix}": Case(COMPLETION, f"clone/train.{suffix}") for suffix in ("jsonl", "csv", "parquet")},
    "hub dialogue": Case({"messages": [ASKED, GOOD], "score": 0.5}, "clone/train.json"),
    "image column": Case({**COMPLETION, "image": IMAGE}, models=("vision",)),
    "image markers": Case({"messages": [user("the <image>"), GOOD], "images": [IMAGE]}, models=("vision",)),
    "image parts": Case({"messages": [user([{"type": "image", "image": IMAGE}]), GOOD]}, models=("vision",)),
    "fasta file": Case(">a\nMKVLAAGIVG\n>b\nMKVLSAGIVA\n", "family.fasta", models=("protein",)),
    # Some release read each of these wrongly.
    "choices with a letter": Case({**QUESTION, "answer": "B"}, models=("chat",)),
    "choices with an index": Case({**QUESTION, "answer": 1}, models=("chat",)),
    "hub date": Case({"prompt": "the", "completion": "2024-05-01"}, "clone/train.jsonl", models=("base",)),
    "hub number": Case({"prompt": "the", "completion": "007"}, "clone/train.csv", models=("base",)),
    "prefill": Case({"prompt": [ASKED, GOOD], "completion": " on"}, models=("chat",)),
    "end token": Case({"text": "the cat</s>\n"}, models=("base",)),
    "repeated prompt": Case({"prompt": "one:", "completion": "one: two"}, models=("base",)),
    "messages in a cell": Case({"prompt": "the cat", **DIALOGUES}, "rows.csv", "DPO", models=("chat",)),
    "pair of transcripts": Case({side: TRANSCRIPT + text for side, text in SIDES.items()}, objective="DPO"),
    "pair with a system prompt": Case({"prompt": [system("be")], **DIALOGUES}, objective="DPO", models=("chat",)),
}


def write_file(case):
    """Write a case's file, and return what names it as data."""
    path = Path(case.file)
    shutil.rmtree("clone", ignore_errors=True)
    path.parent.mkdir(exist_ok=True)
    if isinstance(case.row, str):
        path.write_text(case.row, encoding="utf-8")
    elif path.suffix in (".csv", ".tsv"):
        cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in case.row.values()]
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t").writerows([list(case.row), cells])
    elif path.suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        workbook.active.append(list(case.row))
        workbook.active.append(list(case.row.values()))
        workbook.save(path)
    elif path.suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist([case.row]), path)
    elif path.suffix == ".arrow":
        table = pa.Table.from_pylist([case.row])
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)
    elif case.file == "saved":
        datasets.DatasetDict(train=datasets.Dataset.from_list([case.row])).save_to_disk(path)
    else:
        text = json.dumps([case.row] if path.suffix == ".json" else case.row).encode()
        path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return "clone:train" if path.parent.name == "clone" else str(path)


def make_model(kind, objective_name):
    if kind == "protein":
        return lit_ft.CausalLM(config={"model_type": "llama"})
    if kind == "vision":
        tiny_vision.image(0).save(IMAGE)
        return lit_ft.MultimodalLM(tiny_vision.save("llava", "llava"))
    options = {"chat_template": TEMPLATE} if kind == "chat" else {}
    if objective_name:
        options["objective"] = getattr(lit_ft, objective_name)()
    return lit_ft.CausalLM(BASE, **options)


def side_of(sequence):
    role = getattr(sequence, "role", "")
    return role if role in ("chosen", "rejected") else ""


def encode(case, model):
    """Return each sequence of a case as its side of a preference, its ids and its labels."""
    data_class = lit_ft.ProteinData if case.file.endswith(".fasta") else lit_ft.FineTuneData
    data = data_class(**{case.stage: write_file(case)}, seed=0, **case.options)
    [dataset] = data.preview(model).sets[case.stage]

    sequences = []
    for index in range(len(dataset)):
        sequences += dataset.group(index) if hasattr(dataset, "group") else [dataset.sequence(index)]
    return [[side_of(sequence), sequence.input_ids, sequence.labels] for sequence in sequences]


def write_tokens(folder):
    lines = []
    for name, case in CASES.items():
        if case.objective and not hasattr(lit_ft, case.objective):
            continue
        for kind in case.models:
            try:
                sequences = encode(case, make_model(kind, case.objective))
            except lit_ft.UsageError as error:
                print(f"Left out: {name}: {error}")
                continue
            lines.append(json.dumps({"case": name, "model": kind, "sequences": sequences}, separators=(",", ":")))
    Path(folder, "tokens.jsonl").write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    write_tokens(sys.argv[1])
