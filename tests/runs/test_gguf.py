"""What `--gguf` gives llama.cpp's converter and Ollama. `test_gguf_servers.py` runs those programs themselves."""

import json
from pathlib import Path

import pytest
import transformers
from tokenizers import AddedToken

from lit_ft.common.errors import UsageError
from lit_ft.processing.chat import Chat
from lit_ft.runs.gguf import Converter
from lit_ft.runs.modelfile import ollama_modelfile
from tests import tiny

DIALOGUE = [{"role": "user", "content": "Is it red?"}, {"role": "assistant", "content": "Blue"}]
TEMPLATE = "{% for m in messages %}{{ eos_token }}{{ m.content }}<stop>{% endfor %}"
# It stands in for llama.cpp's converter, and keeps a copy of what that would read. The file that it writes has one key,
# which is true, and no LM head.
COPYING_CONVERTER = r"""
import pathlib, shutil, sys
options = dict(zip(sys.argv[2::2], sys.argv[3::2]))
shutil.copytree(sys.argv[1], "seen")
shutil.copy(options["--metadata"], "seen/metadata.json")
pathlib.Path("seen/name").write_text(options["--model-name"])
key = b"\x1c\0\0\0\0\0\0\0tokenizer.ggml.add_bos_token\7\0\0\0"
pathlib.Path(options["--outfile"]).write_bytes(b"blk.0.attn_output.weight" + key + b"\1")
"""


def convert(generation=None, template=TEMPLATE, tokens=(), is_chat=True, is_tied=True, tokenizer=None):
    """Convert a folder without weights, check that its files stay as they were, and return its tokenizer."""
    tokenizer = tokenizer or tiny.tokenizer()
    tokenizer.chat_template = template
    tokenizer.add_tokens([*tokens, "<stop>"], special_tokens=True)
    tokenizer.save_pretrained("export")
    generation = {"eos_token_id": [1, len(tokenizer) - 1], **(generation or {})}
    Path("export/generation_config.json").write_text(json.dumps(generation))
    transformers.LlamaConfig(tie_word_embeddings=is_tied).save_pretrained("export")
    files = {path: path.read_bytes() for path in Path("export").iterdir()}
    Path("convert_hf_to_gguf.py").write_text(COPYING_CONVERTER)

    Converter("q8_0", Path.cwd())(Path("export"), is_chat, trust_remote_code=False)
    assert all(path.read_bytes() == contents for path, contents in files.items())
    return tokenizer


@pytest.mark.parametrize(("is_chat", "eos_token"), [(True, "<stop>"), (False, "</s>")])
def test_the_converters_eos_is_the_token_that_replies_were_trained_to_end_with(is_chat, eos_token):
    tokenizer = convert(is_chat=is_chat)
    seen = transformers.AutoTokenizer.from_pretrained("seen")
    assert seen.eos_token == eos_token
    assert Chat(seen).render(DIALOGUE) == Chat(tokenizer).render(DIALOGUE)


@pytest.mark.parametrize(
    ("generation", "temperature", "top_k"), [({}, 0, 0), ({"do_sample": True, "temperature": 0.3, "top_k": 7}, 0.3, 7)]
)
def test_both_servers_get_the_decoding_settings(generation, temperature, top_k, capsys):
    convert({**generation, "repetition_penalty": 1.2, "max_new_tokens": 9, "stop_strings": ["END", "\nFROM x"]})
    assert "scored with max_new_tokens, stop_strings, which" in capsys.readouterr().err

    sampling = {"temp": temperature, "top_k": top_k, "top_p": 1, "min_p": 0}
    penalty = {"penalty_repeat": 1.2, "penalty_last_n": 131072}
    metadata = json.loads(Path("seen/metadata.json").read_text())
    assert metadata == {f"general.sampling.{name}": value for name, value in (sampling | penalty).items()}

    parameters = [line.removeprefix("PARAMETER ") for line in Path("export/Modelfile").read_text().splitlines()[2:]]
    assert parameters[:4] == ['stop "</s>"', 'stop "<stop>"', 'stop "END"', f"temperature {temperature}"]
    assert parameters[-3:] == ["repeat_penalty 1.2", "repeat_last_n 131072", "num_predict 9"]


@pytest.mark.parametrize(
    ("start", "is_chat", "adds_bos"), [("{{ bos_token }}", True, True), ("", True, False), ("", False, True)]
)
def test_servers_add_bos_only_if_the_training_rows_had_it(start, is_chat, adds_bos):
    convert(template=start + TEMPLATE, is_chat=is_chat)
    assert Path("export/model.gguf").read_bytes()[-1] == adds_bos


@pytest.mark.parametrize(
    ("rstrip", "others", "name"),
    [(True, ["<unk>", "<|endoftext|>"], "phi3"), (False, ["<unk>", "<|endoftext|>"], "model"), (True, [], "model")],
)
def test_a_tokenizer_like_phi_3s_gets_the_name_by_which_llama_cpp_knows_it(rstrip, others, name):
    convert(tokens=[AddedToken("<|user|>", rstrip=rstrip), *others])
    assert Path("seen/name").read_text() == name


@pytest.mark.parametrize(
    ("legacy", "start", "expected"), [(False, "<s>", False), (True, "<s>", True), (False, "", True)]
)
def test_the_converter_is_told_of_a_prefix_space_that_chat_prompts_lack(legacy, start, expected):
    vocabulary = {token: index for index, token in enumerate(["<unk>", "<s>", "</s>", "▁", "a"])}
    template = start + "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    tokenizer = transformers.LlamaTokenizer(vocabulary, legacy=legacy, add_prefix_space=True)
    tokenizer.init_kwargs["legacy"] = legacy  # or it would not be saved
    convert(template=template, tokenizer=tokenizer)
    assert json.loads(Path("seen/tokenizer_config.json").read_text())["add_prefix_space"] == expected


def test_a_conversion_that_drops_an_untied_lm_head_is_refused():
    with pytest.raises(UsageError, match="LM head"):
        convert(is_tied=False)


def test_a_templates_text_cant_break_out_of_the_modelfile():
    template = '{% for m in messages %}"""{{ "{{" }}{{ m.role }}{{ m.content }}</s>{% endfor %}'
    lines = ollama_modelfile(tiny.tokenizer(chat_template=template), {}).splitlines()
    assert lines[1].count('"""') == 2 and r'{{ "\x22\x22\x22{{user" }}' in lines[1]
