"""Write the `Modelfile` with which Ollama prompts, decodes and stops an exported model as it was scored."""

import json

from transformers import PreTrainedTokenizerBase

from lit_ft.common.console import log
from lit_ft.common.options import as_list
from lit_ft.generation.sampler import Settings
from lit_ft.processing.chat import PROBE, Chat, start_ids

# The sampling settings that leave a model's distribution as it is, by Ollama's names. The servers' defaults don't.
_NEUTRAL_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repeat_penalty": 1.0}
# transformers penalizes every earlier token, and the servers by default only the last 64. They have no value for "all".
_PENALIZED_TOKENS = 2**17


def ollama_modelfile(tokenizer: PreTrainedTokenizerBase, generation_config: Settings) -> str:
    """Return the text of the `Modelfile` for `model.gguf`.

    It always has a template, because Ollama would otherwise guess at one.
    """
    template = _go_template(tokenizer) if tokenizer.chat_template else "{{ .Prompt }}"
    lines = ["FROM ./model.gguf", f'TEMPLATE """{template}"""']

    stop_tokens = tokenizer.convert_ids_to_tokens(as_list(generation_config.get("eos_token_id")))
    for stop in [*stop_tokens, *as_list(generation_config.get("stop_strings"))]:
        if '"' in stop or not stop.isprintable():  # it could end its line, and begin another instruction
            log.warning(f"The Modelfile leaves out the stop string {stop!r}. Send it as `stop` with each request.")
        else:
            lines.append(f'PARAMETER stop "{stop}"')

    lines += [f"PARAMETER {name} {value:g}" for name, value in sampling_parameters(generation_config).items()]
    if max_new_tokens := generation_config.get("max_new_tokens"):
        lines.append(f"PARAMETER num_predict {max_new_tokens}")
    return "\n".join(lines) + "\n"


def sampling_parameters(generation_config: Settings) -> dict[str, float]:
    """Return a generation config's sampling settings by Ollama's names. Greedy decoding is a temperature of 0."""
    chosen = {**generation_config, "repeat_penalty": generation_config.get("repetition_penalty")}
    if not generation_config.get("do_sample"):
        chosen["temperature"] = 0.0

    parameters = _NEUTRAL_SAMPLING | {name: chosen[name] for name in _NEUTRAL_SAMPLING if chosen.get(name) is not None}
    if parameters["repeat_penalty"] != 1:
        parameters["repeat_last_n"] = _PENALIZED_TOKENS
    return parameters


def _go_template(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return a Go template that writes the same text around a dialogue's messages as the tokenizer's chat template.

    A `Modelfile` takes no Jinja. So short dialogues are rendered with the marker `PROBE` as every message's content,
    and the text between the markers is copied.
    """
    chat = Chat(tokenizer)
    start_text = tokenizer.decode(start_ids(tokenizer))  # left out, because Ollama adds the start tokens itself

    def text_around(*roles: str) -> list[str]:
        """Return the text before, between and after the contents of messages with these roles, as Go literals."""
        messages = [{"role": role, "content": PROBE} for role in roles]
        rendered = chat.probe(messages, to_reply=True).removeprefix(start_text)
        return [_go_literal(text) for text in rendered.split(PROBE)]

    opening, after_question, after_reply, generation_prompt = text_around("user", "assistant", "user")
    around_system = text_around("system", "user")
    if len(around_system) == 3:  # the chat template wrote both messages, so it supports a system prompt
        with_system = around_system[0] + "{{ .System }}" + around_system[1]
        opening = "{{ if .System }}" + with_system + "{{ else }}" + opening + "{{ end }}"

    if_last_message = "{{ if eq (len (slice $.Messages $i)) 1 }}"
    question_end = if_last_message + generation_prompt + "{{ else }}" + after_question + "{{ end }}"
    return "".join(
        [
            opening,
            "{{ range $i, $_ := .Messages }}",
            '{{ if eq .Role "user" }}{{ .Content }}' + question_end,
            '{{ else if eq .Role "assistant" }}{{ .Content }}' + after_reply,
            "{{ end }}",
            "{{ end }}",
        ]
    )


def _go_literal(text: str) -> str:
    """Return a Go template action that writes `text`, with quotes escaped so that they can't end the template."""
    quoted = json.dumps(text, ensure_ascii=False).replace('\\"', "\\x22")
    return "{{ " + quoted + " }}"
