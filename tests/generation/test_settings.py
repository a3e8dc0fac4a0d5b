"""Each generation setting gives a prompt the answer that transformers gives it alone, or is refused clearly."""

import pytest
import torch
from transformers import GenerationConfig

from lit_ft import CausalLM, FineTuneData, UsageError
from lit_ft.generation.local import LocalSampler
from lit_ft.generation.sampler import Request, SamplingParams
from tests import reference, tiny
from tests.own_model import Own

PROMPTS = [[7], [0, 30, 31, 30], [0, *range(40, 52)]]
LENGTH = 6


@pytest.fixture(scope="module")
def loaded_module():
    return CausalLM(tiny.model("llama"), tokenizer=tiny.tokenizer())


def sampler_of(folder, packing="auto", **options):
    engine = CausalLM(folder).engine
    engine.prepare(packing, training=False)
    return LocalSampler(engine, **options)


def answers(sampler, settings):
    params = SamplingParams.from_settings({"max_new_tokens": LENGTH, **settings})
    return [completion.token_ids for completion in sampler.generate([Request(0, ids, params, 0) for ids in PROMPTS])]


def plain_answers(folder, settings):
    model = reference.load(folder)
    options = {"max_new_tokens": LENGTH, "pad_token_id": 1, **settings}
    return [model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist() for ids in PROMPTS]


@pytest.mark.slow
@pytest.mark.parametrize("packing", ["auto", False])
def test_no_logits_processor_sees_the_padding(llama, packing):
    first_token = plain_answers(llama, {})[0][0]
    sampler = sampler_of(llama, packing, pad_id=first_token)  # a processor that sees the padding then acts on it
    for settings in [
        {"min_length": 4, "eos_token_id": first_token},
        {"no_repeat_ngram_size": 1},
        {"encoder_no_repeat_ngram_size": 1},
        {"encoder_repetition_penalty": 0.2},
        {"forced_bos_token_id": 9},
        {"bad_words_ids": [[first_token, 7, first_token]]},
        {"sequence_bias": [[[first_token, 7, 9], 50.0]]},
        {"repetition_penalty": 5.0, "min_new_tokens": 2},
        {"num_beams": 2, "no_repeat_ngram_size": 1, "forced_bos_token_id": 9},
        {"guidance_scale": 1.5, "forced_bos_token_id": 9},
        {"prompt_lookup_num_tokens": 2},
    ]:
        assert answers(sampler, settings) == plain_answers(llama, settings), settings


@pytest.mark.parametrize("packing", ["auto", False])
@pytest.mark.parametrize("settings", [{}, {"do_sample": True}], ids=["greedy", "sampled"])
def test_a_models_own_stop_strings_end_an_answer_unless_others_are_given(llama, packing, settings):
    sampler = sampler_of(llama, packing)
    whole = answers(sampler, settings)
    stop_strings = [text for text in map(tiny.tokenizer().decode, whole[0][:-1] + whole[1][:-1]) if text.isascii()]
    stopped = answers(sampler, {**settings, "stop_strings": stop_strings})

    sampler._network.model.generation_config.stop_strings = stop_strings
    assert answers(sampler, settings) == stopped != whole
    assert answers(sampler, {**settings, "stop_strings": None}) == whole


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"token_healing": True}, "token_healing"),
        ({"dola_layers": "high"}, "dola_layers"),
        ({"penalty_alpha": 0.6}, "penalty_alpha"),
        ({"penalty_alpha": 0.6, "top_k": 4}, "penalty_alpha"),
        ({"num_beams": 4, "num_beam_groups": 2}, "num_beam_groups"),
        ({"num_beams": 2, "force_words_ids": [[5]]}, "force_words_ids"),
        ({"do_sample": True, "temperature": -1}, "temperature"),
        ({"do_sample": True, "temperature": 0}, "temperature"),
        ({"do_sample": True, "top_k": -1}, "top_k"),
        ({"do_sample": True, "top_p": "most"}, "top_p"),
        ({"do_sample": True, "min_p": 2}, "min_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"bad_words_ids": [5]}, "bad_words_ids"),
    ],
    ids=str,
)
def test_a_setting_that_cannot_work_is_refused_when_it_is_to_be_used(loaded_module, settings, name):
    with pytest.raises(UsageError, match=f"model.generation.{name}"):
        loaded_module.generate(["the cat"], **settings)


def test_a_fit_that_will_generate_refuses_such_a_setting_before_the_weights_load(llama):
    module = CausalLM(llama, generation={"dola_layers": "high"})
    with pytest.raises(UsageError, match=r"model\.generation\.dola_layers"):
        tiny.trainer("run").fit(module, FineTuneData(tiny.rows(2)))
    assert not module.is_loaded


@pytest.mark.slow
def test_a_fit_that_never_generates_takes_such_a_setting_and_does_not_export_it(llama, no_plots, capsys):
    module = CausalLM(llama, generation={"token_healing": True})
    tiny.trainer().fit(module, FineTuneData(tiny.rows(2)))
    tiny.trainer("run").fit(module, FineTuneData([{"text": "the red cat sat"}]))
    assert not GenerationConfig.from_pretrained("run/model").token_healing
    assert "The export decodes greedily" in capsys.readouterr().err


def test_a_setting_that_this_model_cannot_honour_is_a_usage_error():
    module = CausalLM(tiny.model("llama"), tokenizer=tiny.tokenizer())
    with pytest.raises(UsageError, match=r"model\.generation .* use_mtp"):
        module.generate(["the cat"], max_new_tokens=2, use_mtp=True)


def test_a_penalty_that_sampling_ignores_is_named(llama, capsys):
    CausalLM(llama, generation={"do_sample": True, "penalty_alpha": 0.6})
    assert "penalty_alpha has no effect" in capsys.readouterr().err


def test_a_whole_number_may_stand_for_a_float(llama):
    def sample(number):
        torch.manual_seed(0)
        return module.generate(["the"], max_new_tokens=4, do_sample=True, temperature=number, repetition_penalty=number)

    module = CausalLM(llama)
    assert sample(2) == sample(2.0)


@pytest.mark.slow
def test_a_module_without_generate_writes_its_own_text():
    tokenizer = tiny.tokenizer()
    module = CausalLM(Own(len(tokenizer)), tokenizer=tokenizer)
    data = FineTuneData(val="self")
    tiny.trainer().validate(module, data, verbose=False)
    assert 0 < len(data.sets["val"][0]) <= 32
