"""llama.cpp and Ollama give a GGUF export the tokens that it was trained on, and answer and stop as lit-ft does.

These need a clone of llama.cpp in $LLAMA_CPP, the packages sentencepiece and protobuf, and `llama-server` or `ollama`
on the PATH.
"""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import AddedToken

from lit_ft import CausalLM, FineTuneData
from lit_ft.cli import main
from lit_ft.processing.chat import Chat, start_ids
from tests import architectures, tiny
from tests.conftest import SMOLLM
from tests.servers import serving

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not os.environ.get("LLAMA_CPP"), reason="needs $LLAMA_CPP")]

DIALOGUES = [
    [("user", "Is it red?"), ("assistant", "Blue")],
    [("system", 'Say "no".'), ("user", "Hi"), ("assistant", "No"), ("user", "Är du där?"), ("assistant", "Never")],
]
ROWS = [{"messages": [{"role": role, "content": text} for role, text in turns]} for turns in DIALOGUES]


def template(opening, closing, start=""):
    """Return a chat template that writes `opening`, in which ROLE is the role, and `closing` around each message."""
    turn = "{{ " + repr(opening) + ".replace('ROLE', m.role) + m.content + " + repr(closing) + " }}"
    generation_prompt = (
        "{% if add_generation_prompt %}{{ " + repr(opening.replace("ROLE", "assistant")) + " }}{% endif %}"
    )
    return start + "{% for m in messages %}" + turn + "{% endfor %}" + generation_prompt


def save_with_sentencepiece(folder, tokenizer_class, special_tokens, tokenizer_options, **training):
    """Train a SentencePiece vocabulary, and save its `tokenizer.model` with the tokenizer that is made from it."""
    sentencepiece = pytest.importorskip("sentencepiece")
    folder.mkdir()
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([" ".join(tiny.WORDS), *(text for turns in DIALOGUES for _, text in turns)]),
            model_writer=file,
            model_type="bpe",
            vocab_size=340,
            byte_fallback=True,
            normalization_rule_name="identity",
            minloglevel=2,
            **training,
        )
    tokenizer = tokenizer_class.from_pretrained(folder, **tokenizer_options)
    tokenizer.add_tokens(special_tokens, special_tokens=True)
    tokenizer.save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


def save_model(family, folder, tokenizer, **changes):
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    architectures.model(family, **{**ids, **sizes, **changes}).save_pretrained(folder)


def save_smollm(folder, name=SMOLLM):
    """The converter takes a byte-level tokenizer only if it is a published one."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.save_pretrained(folder)
    save_model("llama", folder, tokenizer, head_dim=16)


def save_gemma(folder, family="gemma2"):
    tags = ["<start_of_turn>", "<end_of_turn>"]
    options = {"add_bos_token": True, "chat_template": template(tags[0] + "ROLE\n", tags[1] + "\n", "{{ bos_token }}")}
    pieces = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"}
    training = {**pieces, "user_defined_symbols": ["<mask>", *tags, "\n"], "add_dummy_prefix": False}
    tokenizer = save_with_sentencepiece(folder, transformers.GemmaTokenizer, tags, options, **training)
    # llama.cpp knows each Gemma's order of layers, and needs one of full attention, which is the sixth in Gemma 3.
    layers = {"num_hidden_layers": 6, "layer_types": None, "sliding_window": 512}
    save_model(family, folder, tokenizer, head_dim=16, query_pre_attn_scalar=16, **layers)


def save_llama2(folder):
    """Its tokenizer puts a space before a text, but not after a special token."""
    options = {"legacy": False, "add_bos_token": True}
    save_model("llama", folder, save_with_sentencepiece(folder, transformers.LlamaTokenizer, [], options), head_dim=16)


def save_phi3(folder):
    """Phi-3 has no start token, and its tags take the white space that follows them."""
    tags = [AddedToken(f"<|{name}|>", rstrip=True, normalized=False) for name in ("system", "user", "assistant", "end")]
    options = {
        "legacy": True,
        "add_bos_token": False,
        "eos_token": "<|endoftext|>",
        "chat_template": template("<|ROLE|>\n", "<|end|>\n"),
    }
    tokenizer = save_with_sentencepiece(folder, transformers.LlamaTokenizer, tags, options)
    save_model("phi3", folder, tokenizer)


NEW_STOP = {"chat_template": template("ROLE:\n", "<stop>"), "special_tokens": {"extra": ["<stop>"]}}
# Each is a function that saves a base model, and the options with which that is trained.
CASES = {
    "own template": (lambda folder: save_smollm(folder, f"{SMOLLM}-Instruct"), {}),
    "built-in template": (save_smollm, {}),
    "new stop token": (save_smollm, NEW_STOP),
    "gemma2": (save_gemma, {}),
    "gemma3": (lambda folder: save_gemma(folder, "gemma3_text"), {}),
    "template without the start token": (save_gemma, NEW_STOP),
    "llama2": (save_llama2, {}),
    "phi3": (save_phi3, {}),
}
DOWNLOADS = ("own template", "built-in template", "new stop token")


@dataclass
class Export:
    folder: Path
    module: CausalLM
    prompts: list[list[int]]  # the ids that come before the last reply of each row in training


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.download if name in DOWNLOADS else ()) for name in CASES],
)
def export(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    save_base, options = CASES[request.param]
    save_base(folder / "base")
    module = CausalLM(folder / "base", optim={"lr": 0.01}, **options)
    data = FineTuneData(ROWS, cache_dir=folder / "cache")
    tiny.trainer(folder / "run", max_epochs=60, enable_checkpointing=True).fit(module, data)
    main(["export", str(folder / "run"), str(folder / "export"), "--gguf", "f32"])
    [rows] = data.sets["train"]
    return Export(folder / "export", module, [rows.query(index, 0)[1].input_ids for index in range(len(rows))])


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def prompt_without_start(chat, messages, tools=None):
    """Return the text of a prompt without the start token, which the servers add as they tokenize."""
    return chat.render(messages, tools, to_reply=True).removeprefix(chat.tokenizer.decode(start_ids(chat.tokenizer)))


def assert_answers_as_scored(post, export):
    """Check each answer, and the log-probabilities of the likeliest first tokens, with the server's own settings."""
    for row, ids in zip(ROWS, export.prompts, strict=True):
        *asked, reply = row["messages"]
        request = {"model": "own", "messages": asked, "max_tokens": 12, "logprobs": True, "top_logprobs": 3}
        response = post("/v1/chat/completions", request)
        [choice] = response["choices"]
        assert response["usage"]["prompt_tokens"] == len(ids)
        assert export.module.generate([asked])[0].strip() == reply["content"]
        assert (choice["message"]["content"].strip(), choice["finish_reason"]) == (reply["content"], "stop")

        with torch.no_grad():
            expected = export.module.model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).topk(3).values
        served = [token["logprob"] for token in choice["logprobs"]["content"][0]["top_logprobs"]]
        assert served == pytest.approx(expected.tolist(), abs=0.02)


@needs("llama-server")
def test_llama_cpp(export):
    command = ["llama-server", "--model", export.folder / "model.gguf", "--jinja", "--threads", 1, "--ctx-size", 512]
    with serving([*command, "--host", "127.0.0.1", "--port", "{port}"]) as (post, _):
        for row, ids in zip(ROWS, export.prompts, strict=True):
            text = post("/apply-template", {"messages": row["messages"][:-1]})["prompt"]
            assert post("/tokenize", {"content": text, "add_special": True})["tokens"] == ids
        assert_answers_as_scored(post, export)

        settings = post("/props")["default_generation_settings"]["params"]
        greedy = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "repeat_penalty": 1}
        assert {name: settings[name] for name in greedy} == greedy

        chat = Chat(transformers.AutoTokenizer.from_pretrained(export.folder))
        if chat.is_builtin:
            tool = {"parameters": {"type": "object", "properties": {"où": {"type": "string"}}}, "name": "go"}
            asked = {"messages": ROWS[0]["messages"][:-1], "tools": [{"type": "function", "function": tool}]}
            assert post("/apply-template", asked)["prompt"] == prompt_without_start(chat, **asked)


@needs("ollama")
def test_ollama(export, tmp_path):
    settings = {"HOME": tmp_path, "OLLAMA_HOST": "127.0.0.1:{port}", "OLLAMA_NO_CLOUD": 1}
    with serving(["ollama", "serve"], "/api/version", **settings) as (post, environment):
        subprocess.run(["ollama", "create", "own", "--file", export.folder / "Modelfile"], env=environment, check=True)
        chat = Chat(export.module.tokenizer)
        for row in ROWS:
            asked = {"model": "own", "messages": row["messages"][:-1], "stream": False, "_debug_render_only": True}
            trained = prompt_without_start(chat, asked["messages"])
            assert post("/api/chat", asked)["_debug_info"]["rendered_template"] == trained
        assert_answers_as_scored(post, export)


def test_a_gemma_2_whose_lm_head_the_converter_would_drop_is_refused(cli):
    save_gemma(Path("base"))
    module = CausalLM("base", lora={"modules_to_save": ["lm_head"]})
    tiny.trainer("run").fit(module, FineTuneData(ROWS))
    status, _, message = cli("export", "run", "out", "--gguf", "f32")
    assert status == 2 and "LM head" in message and not Path("out").exists()
