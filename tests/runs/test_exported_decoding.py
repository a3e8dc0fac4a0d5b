"""An export answers in transformers, by its model card's example and through `transformers serve`, as it was scored."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers
from transformers.utils import is_serve_available

from lit_ft import CausalLM, FineTuneData, MultimodalLM
from tests import reference, tiny, tiny_vision
from tests.servers import serving

pytestmark = pytest.mark.usefixtures("no_plots")
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<stop>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
QUESTION = [{"role": "user", "content": "Hello"}]
BASE_DECODING = {"do_sample": True, "temperature": 5.0, "top_k": 20, "repetition_penalty": 50.0, "eos_token_id": 1}


def save_base(has_stop_token=True):
    """Save a model whose own decoding settings give other answers than greedy decoding does."""
    tokenizer = tiny.tokenizer()
    if has_stop_token:
        tokenizer.add_tokens(["<stop>"], special_tokens=True)
    tiny.model(vocab_size=len(tokenizer), initializer_range=0.2).save_pretrained("base")
    tokenizer.save_pretrained("base")
    Path("base/generation_config.json").write_text(json.dumps(BASE_DECODING))


def fit(epochs=40, **options):
    """Teach `base` to answer `QUESTION` with a word twice and then a stop token that it didn't have."""
    module = CausalLM("base", optim={"lr": 0.02}, chat_template=TEMPLATE, **options)
    rows = [{"messages": [*QUESTION, {"role": "assistant", "content": "cat cat"}]}]
    tiny.trainer("run", max_epochs=epochs, enable_checkpointing=epochs == 1).fit(module, FineTuneData(rows))
    return module


def run_example(folder):
    """Run the program in a model card, and return its model and the reply that it prints."""
    [program] = re.findall(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.S)
    printed = []
    variables = {"print": printed.extend}
    exec(program.replace("path/to/this/folder", folder), variables)
    return variables["generate"].model, printed[0]["generated_text"][-1]["content"].strip()


@pytest.mark.parametrize(
    "options",
    [
        {"lora": {}, "special_tokens": {"extra": ["<stop>"]}},
        {"lora": {}},
        {"lora": {}, "config": {"rms_norm_eps": 1e-3}},
        {},
        {"generation": {"stop_strings": ["cat"]}},
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_cards_example_gives_the_scored_answer(options):
    save_base(has_stop_token="special_tokens" not in options)
    module = fit(**options)
    [scored] = module.generate([QUESTION])
    assert scored.strip() == ("cat" if "generation" in options else "cat cat")
    model, answer = run_example("run/model")
    assert answer == scored.strip()
    assert torch.allclose(reference.logits(model), reference.logits(module.model), atol=1e-4)


@pytest.mark.slow
def test_the_cards_example_runs_for_an_adapter_that_takes_images():
    module = MultimodalLM(tiny_vision.save("llava", "base"), lora={}, generation={"max_new_tokens": 4})
    tiny.trainer("run").fit(module, FineTuneData(tiny_vision.rows(2)))
    [scored] = module.generate([QUESTION])
    assert run_example("run/model")[1] == scored.strip()


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({"min_new_tokens": 2}, {"do_sample": False, "min_new_tokens": 2}),
        (
            {"do_sample": True, "temperature": 0.5, "top_k": None, "max_new_tokens": 3},
            {"temperature": 0.5, "top_k": 0, "top_p": 1.0, "repetition_penalty": 50.0}
            | {"do_sample": True, "max_new_tokens": 3},
        ),
    ],
    ids=["greedy", "sampling"],
)
def test_the_generation_config_has_the_settings_that_were_scored(generation, expected, cli):
    save_base()
    module = fit(epochs=1, generation=generation)
    assert cli("export", "run", "out")[0] == 0
    for folder in ("run/model", "out"):
        written = json.loads(Path(folder, "generation_config.json").read_text())
        del written["transformers_version"]
        assert written == {**expected, "eos_token_id": [1, len(module.tokenizer) - 1]}
    transformers.GenerationConfig.from_pretrained("out").validate(strict=True)  # or it couldn't be saved again


@pytest.mark.skipif(not is_serve_available(), reason="needs fastapi, openai and uvicorn")
@pytest.mark.slow
def test_transformers_serve_gives_the_scored_answer():
    save_base()
    module = fit()
    folder = str(Path("run/model").resolve())
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", folder, "--device", "cpu"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with serving([*command, "--host", "127.0.0.1", "--port", "{port}"], **offline) as (post, _):
        response = post("/v1/chat/completions", {"model": folder, "messages": QUESTION})
    [choice] = response["choices"]
    assert (choice["message"]["content"].strip(), choice["finish_reason"]) == ("cat cat", "stop")
    assert module.generate([QUESTION])[0].strip() == "cat cat"
    prompt = module.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)
    assert response["usage"]["prompt_tokens"] == len(prompt["input_ids"])
