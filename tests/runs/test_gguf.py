"""A served model is given the tokens that it was trained on, and stops where it was trained to.

Those that run a server need a clone of llama.cpp in $LLAMA_CPP, and `llama-server` or `ollama` on the PATH.
"""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import transformers

from lit_ft import CausalLM, FineTuneData
from lit_ft.cli import main
from lit_ft.processing.chat import Chat
from lit_ft.runs.gguf import Converter, ollama_modelfile
from tests import tiny
from tests.conftest import SMOLLM

DIALOGUES = [
    [("user", "Is it red?"), ("assistant", "Blue")],
    [("system", 'Say "no".'), ("user", "Hi"), ("assistant", "No"), ("user", "Är du där?"), ("assistant", "Never")],
]
ROWS = [{"messages": [{"role": role, "content": text} for role, text in turns]} for turns in DIALOGUES]


def needs(program):
    is_there = os.environ.get("LLAMA_CPP") and shutil.which(program)
    skip_if_missing = pytest.mark.skipif(not is_there, reason=f"needs $LLAMA_CPP and {program}")
    return lambda test: pytest.mark.slow(skip_if_missing(pytest.mark.download(test)))


@pytest.fixture(scope="module", params=[f"{SMOLLM}-Instruct", SMOLLM], ids=["own template", "built-in template"])
def export(request, tmp_path_factory):
    """The converter knows published tokenizers only."""
    folder = tmp_path_factory.mktemp("gguf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(request.param)
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "bos_token_id": tokenizer.bos_token_id}
    tiny.model("llama", hidden_size=64, intermediate_size=64, **ids).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    module = CausalLM(folder / "base", optim={"lr": 0.01}, generation={"max_new_tokens": 1})
    data = FineTuneData(ROWS, cache_dir=folder / "cache")
    tiny.trainer(folder / "run", max_epochs=60, enable_checkpointing=True).fit(module, data)
    main(["export", str(folder / "run"), str(folder / "export"), "--gguf", "q8_0"])
    [rows] = data.sets["train"]
    return folder / "export", [rows.query(index, 0)[1].input_ids for index in range(len(rows))]


@contextmanager
def serving(command, **environment):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def post(path, body=None):
        sent = body and json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", sent, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
            return json.load(response)

    environment = {**os.environ, **environment, "LLAMA_ARG_PORT": str(port), "OLLAMA_HOST": f"127.0.0.1:{port}"}
    server = subprocess.Popen([str(word).replace("{port}", str(port)) for word in command], env=environment)
    try:
        for _ in range(100):
            with suppress(OSError):
                post("/api/version" if command[0] == "ollama" else "/health")
                break
            time.sleep(0.3)
        yield post, environment
    finally:
        server.terminate()
        server.wait()


def assert_answers_as_trained(post, prompts):
    for row, ids in zip(ROWS, prompts, strict=True):
        *asked, reply = row["messages"]
        response = post("/v1/chat/completions", {"model": "own", "messages": asked, "temperature": 0, "max_tokens": 9})
        [choice] = response["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == (reply["content"], "stop")
        assert response["usage"]["prompt_tokens"] == len(ids)


@needs("llama-server")
def test_llama_cpp(export):
    folder, prompts = export
    with serving(["llama-server", "--model", folder / "model.gguf", "--jinja", "--threads", "1"]) as (post, _):
        for row, ids in zip(ROWS, prompts, strict=True):
            text = post("/apply-template", {"messages": row["messages"][:-1]})["prompt"]
            assert post("/tokenize", {"content": text, "add_special": True})["tokens"] == ids
        assert_answers_as_trained(post, prompts)
        tool = {"parameters": {"type": "object", "properties": {"où": {"type": "string"}}}, "name": "go"}
        asked = {"messages": ROWS[0]["messages"][:-1], "tools": [{"type": "function", "function": tool}]}
        trained = Chat(transformers.AutoTokenizer.from_pretrained(folder)).render(*asked.values(), to_reply=True)
        assert post("/apply-template", asked)["prompt"] == trained


@needs("ollama")
def test_ollama(export, tmp_path):
    folder, prompts = export
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with serving(["ollama", "serve"], HOME=str(tmp_path), OLLAMA_NO_CLOUD="1") as (post, environment):
        subprocess.run(["ollama", "create", "own", "--file", folder / "Modelfile"], env=environment, check=True)
        for row, ids in zip(ROWS, prompts, strict=True):
            asked = {"model": "own", "messages": row["messages"][:-1], "stream": False, "_debug_render_only": True}
            assert post("/api/chat", asked)["_debug_info"]["rendered_template"] == tokenizer.decode(ids)
        assert_answers_as_trained(post, prompts)


def test_a_templates_text_cant_break_out_of_the_modelfile():
    template = '{% for m in messages %}"""{{ "{{" }}{{ m.role }}{{ m.content }}</s>{% endfor %}'
    lines = ollama_modelfile(tiny.tokenizer(chat_template=template), [1], {}).splitlines()
    assert lines[1].count('"""') == 2 and r'{{ "\x22\x22\x22{{user" }}' in lines[1] and 'PARAMETER stop "</s>"' in lines


# It stands in for llama.cpp's converter, and keeps a copy of what that would read.
COPYING_CONVERTER = """
import shutil, sys
shutil.copytree(sys.argv[1], "seen")
shutil.copy(sys.argv[sys.argv.index("--metadata") + 1], "seen/metadata.json")
"""


@pytest.mark.parametrize(
    ("generation", "temperature", "top_k"), [({}, 0, 0), ({"do_sample": True, "temperature": 0.3, "top_k": 7}, 0.3, 7)]
)
def test_the_converter_is_given_the_stop_token_and_the_decoding_settings(generation, temperature, top_k):
    template = "{% for m in messages %}{{ eos_token }}{{ m.content }}<stop>{% endfor %}"
    tokenizer = tiny.tokenizer(chat_template=template)
    tokenizer.add_tokens(["<stop>"], special_tokens=True)
    tokenizer.save_pretrained("export")
    stops = {"eos_token_id": [1, len(tokenizer) - 1], "stop_strings": ["END", "\nFROM x"]}
    Path("export/generation_config.json").write_text(json.dumps({**generation, **stops, "repetition_penalty": 1.2}))
    files = {path: path.read_bytes() for path in Path("export").iterdir()}
    Path("convert_hf_to_gguf.py").write_text(COPYING_CONVERTER)

    Converter("q8_0", Path.cwd())(Path("export"), trust_remote_code=False)

    seen = transformers.AutoTokenizer.from_pretrained("seen")
    assert seen.eos_token == "<stop>"
    assert Chat(seen).render(ROWS[1]["messages"]) == Chat(tokenizer).render(ROWS[1]["messages"])
    assert all(path.read_bytes() == contents for path, contents in files.items())
    sampling = {"temp": temperature, "top_k": top_k, "top_p": 1, "min_p": 0, "penalty_repeat": 1.2}
    metadata = json.loads(Path("seen/metadata.json").read_text())
    assert metadata == {f"general.sampling.{name}": value for name, value in sampling.items()}
    parameters = [line.removeprefix("PARAMETER ") for line in Path("export/Modelfile").read_text().splitlines()[2:]]
    assert parameters[:4] == ['stop "</s>"', 'stop "<stop>"', 'stop "END"', f"temperature {temperature}"]
    assert "repeat_penalty 1.2" in parameters
