"""The sampler's promises, on our decoding loop with either kind of batching and on transformers' loop."""

from dataclasses import replace

import pytest
import torch

from lit_ft import CausalLM, FineTuneData, UsageError
from lit_ft.generation import local
from lit_ft.generation.decoding import PagedDecoder
from lit_ft.generation.local import LocalSampler
from lit_ft.generation.predictor import continue_prompts
from lit_ft.generation.sampler import Blanks, Request, SamplingParams
from tests import reference, tiny

PROMPTS = [tiny.tokenizer().encode(row["prompt"]) for row in tiny.rows(7)]
STOPS = tuple(range(1, 280, 9))
TOKEN_BYTES = 2 * 2 * 2 * 8 * 4  # layers, keys and values, heads, the size of a head, and the bytes of a value
LOOPS = {
    "continuous": ("auto", {}),
    "static": ("auto", {"max_time": 1000.0}),  # a rule that isn't per sequence, and changes nothing
    "transformers": (False, {}),
}


def engine_of(folder, packing="auto"):
    engine = CausalLM(folder).engine
    engine.prepare(packing, training=False)
    return engine


def requests_with(params, prompts=PROMPTS):
    return [Request(index, prompt, params, seed=(7, index)) for index, prompt in enumerate(prompts)]


def tokens_by_key(sampler, requests):
    return {completion.key: completion.token_ids for completion in sampler.generate(requests)}


@pytest.fixture(params=LOOPS)
def loop(request, llama):
    """An engine and sampling parameters that together lead to one of the loops."""
    packing, settings = LOOPS[request.param]
    params = SamplingParams(max_new_tokens=10, temperature=0.7, stop_token_ids=STOPS, other_settings=settings)
    return engine_of(llama, packing), params


@pytest.mark.parametrize("do_sample", [True, False])
def test_log_probs_are_those_of_a_plain_forward_pass_and_the_stop_token_comes_back(llama, loop, do_sample):
    engine, params = loop
    requests = requests_with(replace(params, do_sample=do_sample, log_probs=True))
    completions = list(LocalSampler(engine).generate(requests))

    model = reference.load(llama)
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        logits = model(torch.tensor([prompt + completion.token_ids])).logits[0, len(prompt) - 1 : -1]
        log_probs = (logits / (0.7 if do_sample else 1.0)).log_softmax(-1)
        expected = log_probs[range(len(logits)), completion.token_ids]
        assert completion.log_probs == pytest.approx(expected.tolist(), abs=1e-4)

        has_stopped = completion.token_ids[-1] in STOPS
        assert completion.finish_reason == ("stop" if has_stopped else "length")
        assert completion.text_ids == [token for token in completion.token_ids if token not in STOPS]
        assert has_stopped or len(completion.token_ids) == 10
    assert not do_sample or {completion.finish_reason for completion in completions} == {"stop", "length"}


def test_a_completion_depends_on_its_seed_and_not_on_the_loop_the_batch_or_the_order(llama, loop):
    engine, params = loop
    requests = requests_with(params)
    alone = tokens_by_key(
        LocalSampler(engine_of(llama), max_running=1), requests_with(replace(params, other_settings={}))
    )
    assert tokens_by_key(LocalSampler(engine), requests) == alone
    assert tokens_by_key(LocalSampler(engine, max_running=3), requests[::-1]) == alone
    assert tokens_by_key(LocalSampler(engine), [replace(request, seed=8) for request in requests]) != alone
    assert not list(LocalSampler(engine).generate([]))


def test_requests_may_differ_in_their_parameters(loop):
    engine, params = loop
    variants = [params, replace(params, max_new_tokens=2), replace(params, do_sample=False)]
    requests = [Request(index, prompt, variants[index % 3], seed=index) for index, prompt in enumerate(PROMPTS)]
    sampler = LocalSampler(engine)
    with sampler.session():
        alone = {request.key: tokens_by_key(sampler, [request])[request.key] for request in requests}
    assert tokens_by_key(sampler, requests) == alone


def test_a_request_goes_on_from_a_completion_and_a_tools_result(llama, loop):
    engine, params = loop
    greedy = replace(params, do_sample=False, max_new_tokens=4, stop_token_ids=None)
    [first_turn] = LocalSampler(engine).generate([Request(0, PROMPTS[0], greedy, seed=0)])
    prompt = PROMPTS[0] + first_turn.token_ids + PROMPTS[1]
    [second_turn] = LocalSampler(engine).generate([Request(0, prompt, greedy, seed=0)])
    expected = reference.load(llama).generate(torch.tensor([prompt]), max_new_tokens=4, pad_token_id=1)
    assert prompt + second_turn.token_ids == expected[0].tolist()


def test_tokens_are_streamed_while_they_are_generated(loop):
    engine, params = loop
    events = []
    engine.network.model.get_input_embeddings().register_forward_hook(lambda *_: events.append("pass"))
    request = Request(0, PROMPTS[0], replace(params, stop_token_ids=(1,)), seed=0, on_token=events.append)
    [completion] = LocalSampler(engine).generate([request])
    assert events[:20] == [event for token in completion.text_ids for event in ("pass", token)]


def test_a_stop_string_is_a_stop_without_a_stop_token(loop):
    engine, params = loop
    settings = {**params.other_settings, "stop_strings": ["a", "e", "o"]}
    params = replace(params, max_new_tokens=60, stop_token_ids=(0,), other_settings=settings)
    for completion in LocalSampler(engine).generate(requests_with(params)):
        texts = [tiny.tokenizer().decode([token]) for token in completion.token_ids]
        assert [bool({*text} & {*"aeo"}) for text in texts] == [False] * (len(texts) - 1) + [True]
        assert completion.finish_reason == "stop" and not completion.has_stop_token


def test_the_default_parameters_ignore_the_models_own_generation_config(llama):
    engine = engine_of(llama)
    requests = requests_with(SamplingParams(max_new_tokens=5))
    plain = tokens_by_key(LocalSampler(engine), requests)
    engine.network.model.generation_config.min_p = 0.99
    assert tokens_by_key(LocalSampler(engine), requests) == plain
    with_defaults = requests_with(SamplingParams(max_new_tokens=5, use_model_defaults=True))
    assert tokens_by_key(LocalSampler(engine), with_defaults) != plain


def test_a_sampled_beam_search_follows_the_seed_and_has_no_log_probs(llama):
    sampler = LocalSampler(engine_of(llama))
    params = SamplingParams(max_new_tokens=4, other_settings={"num_beams": 2})
    requests = requests_with(params, [PROMPTS[0]] * 3)
    tokens = tokens_by_key(sampler, requests)
    assert tokens == tokens_by_key(sampler, requests[::-1]) and tokens[0] != tokens[1]
    with pytest.raises(UsageError, match="Log-probabilities need"):
        sampler.generate(requests_with(replace(params, log_probs=True)))


def test_blanks_are_filled_from_the_allowed_tokens_by_the_requests_seed(llama):
    params = SamplingParams(log_probs=True)
    allowed = [20, 30, 40, 50]
    requests = [Request(n, PROMPTS[0], params, n, blanks=Blanks([2, 4, 5][:n], allowed)) for n in range(4)]
    sampler = LocalSampler(engine_of(llama))
    completions = list(sampler.generate(requests))
    assert [len(completion.token_ids) for completion in completions] == [0, 1, 2, 3]
    assert tokens_by_key(sampler, requests[3:]) == {3: completions[3].token_ids}

    filled = torch.tensor(PROMPTS[0])
    filled[[2, 4, 5]] = torch.tensor(completions[3].token_ids)
    log_probs = reference.load(llama)(filled[None]).logits[0, [1, 3, 4]][:, allowed].log_softmax(-1)
    expected = log_probs[range(3), [allowed.index(token) for token in completions[3].token_ids]]
    assert completions[3].log_probs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("packing", ["auto", False])
def test_a_static_batch_is_split_to_fit_and_self_generated_data_does_not_notice(llama, packing, monkeypatch):
    def sample_twice():
        torch.manual_seed(0)
        settings = {"do_sample": True, "max_new_tokens": 12, "eos_token_id": STOPS}
        return [continue_prompts(engine, [PROMPTS[0]] * 7, settings) for _ in range(2)]

    engine = engine_of(llama, packing)
    options = {"do_sample": True, "max_new_tokens": 12, "eos_token_id": list(STOPS), "pad_token_id": 1}
    model = reference.load(llama)
    torch.manual_seed(0)
    outputs = [model.generate(torch.tensor([PROMPTS[0]] * 7), **options)[:, len(PROMPTS[0]) :] for _ in range(2)]
    expected = [[[token for token in ids if token not in STOPS] for ids in output.tolist()] for output in outputs]
    assert sample_twice() == expected

    batch_sizes = []
    decode_batch = LocalSampler._decode_batch

    def watched(self, batch):
        batch_sizes.append(len(batch.sequences))
        decode_batch(self, batch)

    monkeypatch.setattr(LocalSampler, "_decode_batch", watched)
    monkeypatch.setattr(local, "spare_memory", lambda *_: 2 * 3 * (len(PROMPTS[0]) + 12) * TOKEN_BYTES)
    assert sample_twice() == expected
    assert batch_sizes == [3, 3, 1] * 2


def test_sampling_without_a_seed_is_batched_continuously_and_follows_torchs_seed(llama, monkeypatch):
    prefills = []
    prefill = PagedDecoder.prefill

    def watched(self, prompts):
        prefills.append(len(prompts["input_ids"]))
        return prefill(self, prompts)

    def sample(batch_size):
        return module.generate(["the cat"] * 4, batch_size, do_sample=True, max_new_tokens=5)

    module = CausalLM(llama)
    monkeypatch.setattr(PagedDecoder, "prefill", watched)
    torch.manual_seed(0)
    first = sample(batch_size=4)
    assert prefills == [1, 4]  # a pass over one token shows what a page takes of the cache
    assert len({*first, *sample(batch_size=4)}) == 8
    torch.manual_seed(0)
    assert sample(batch_size=1) == first


def test_generate_writes_no_file(llama, monkeypatch):
    def refuse(*_, **__):
        raise AssertionError("An Arrow file was written.")

    monkeypatch.setattr("pyarrow.ipc.new_file", refuse)
    [text] = CausalLM(llama).generate(["the cat"], max_new_tokens=3)
    assert text == tiny.tokenizer().decode(reference.greedy(reference.load(llama), tiny.tokenizer(), "the cat", 3))


@pytest.mark.parametrize("packing", ["auto", False])
def test_sampling_inside_a_training_step_changes_nothing_of_the_run(llama, packing):
    class Samples(CausalLM):
        def training_step(self, batch, batch_idx):
            rng_state = torch.get_rng_state()
            list(LocalSampler(self.engine).generate(requests_with(SamplingParams(max_new_tokens=3))))
            assert torch.get_rng_state().equal(rng_state) and self.network.model.training
            return super().training_step(batch, batch_idx)

    class Plain(CausalLM):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx)

    def fit(module_class):
        torch.manual_seed(0)
        module = module_class(llama, packing=packing, config={"attention_dropout": 0.3}, optim={"lr": 0.01})
        trainer = tiny.trainer(precision="bf16-mixed", accumulate_grad_batches=2)
        trainer.fit(module, FineTuneData(tiny.rows(8), batch_size=2))
        return tiny.weights(module)

    assert tiny.largest_difference(fit(Samples), fit(Plain)) == 0
