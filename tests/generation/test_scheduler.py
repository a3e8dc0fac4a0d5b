"""Sequences that start as others finish, on a cached prefix, get the answers that each would get alone."""

import functools

import pytest
import torch
from lightning import Callback

from lit_ft import CausalLM, FineTuneData
from lit_ft.generation import local, scheduler
from lit_ft.generation.decoding import PagedDecoder
from tests import architectures, reference, tiny

SYSTEM = " the sun is very red and" * 6
ROWS = [{"prompt": SYSTEM + row["prompt"] + row["completion"]} for row in tiny.rows(14)]
LIMIT = 40


@pytest.fixture(scope="module")
def alone(saved):
    """Stop tokens that give answers of many lengths, and each row's answer from transformers' `generate`."""

    @functools.cache
    def answers(family, **settings):
        model = reference.load(saved(family))
        prompts = [torch.tensor([tiny.tokenizer().encode(row["prompt"])]) for row in ROWS]
        options = {"max_new_tokens": LIMIT, "do_sample": False, "eos_token_id": None, "pad_token_id": 1, **settings}
        long = [model.generate(ids, **options)[0, ids.shape[1] :].tolist() for ids in prompts]
        stops = [long[0][3], long[1][9]]
        return stops, [ids[: min(map([*ids, *stops].index, stops))] for ids in long]

    return answers


@pytest.fixture
def passes(monkeypatch):
    """For each pass, whether it was a prefill, how many sequences were running, and the bytes of the KV cache."""
    recorded = []

    def watch(name):
        original = getattr(PagedDecoder, name)

        def watched(self, inputs):
            logits = original(self, inputs)
            recorded.append((name == "prefill", len(self.cache.lengths), sum(pool.nbytes for pool in self.cache.pools)))
            return logits

        monkeypatch.setattr(PagedDecoder, name, watched)

    watch("prefill")
    watch("decode_step")
    return recorded


def predict(module, trainer=None, **data):
    batches = tiny.trainer(**trainer or {}).predict(module, FineTuneData(predict=ROWS, **data))
    return [[row.token_ids for row in batch] for batch in batches]


def in_batches(rows, size):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"repetition_penalty": 1.3}),
        ("gemma2", {}),
        *(pytest.param(family, {}, marks=pytest.mark.slow) for family in ("gpt2", "mistral", "gpt_oss", "qwen3")),
    ],
    ids=str,
)
@pytest.mark.slow
def test_each_row_gets_the_answer_that_it_would_alone(saved, alone, passes, family, settings):
    stops, expected = alone(family, **settings)
    module = CausalLM(saved(family), generation={"max_new_tokens": LIMIT, "eos_token_id": stops, **settings})
    assert predict(module, eval_batch_size=4) == in_batches(expected, 4)
    assert max(rows for _, rows, _ in passes) == 4


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=() if family == "qwen3_5_text" else pytest.mark.slow)
        for family in (*architectures.HYBRIDS, "deepseek_v3", "gemma4_text")
    ],
)
@pytest.mark.parametrize("settings", [{}, {"min_new_tokens": 2}], ids=["continuous", "static"])
@pytest.mark.slow
def test_each_row_of_a_hybrid_gets_the_answer_that_it_would_alone(family, settings, passes):
    folder = architectures.save(family, "base")
    texts = [row["prompt"] for row in ROWS[:6]]
    texts += [SYSTEM, SYSTEM[:24], SYSTEM * 2, " the", texts[0]]  # some end inside others
    model = reference.load(folder)
    options = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": 1, **settings}
    prompts = [torch.tensor([tiny.tokenizer().encode(text)]) for text in texts]
    stops = [model.generate(ids, **options)[0, ids.shape[1] + 2].item() for ids in prompts[::5]]
    whole = [model.generate(ids, **options, eos_token_id=stops)[0, ids.shape[1] :].tolist() for ids in prompts]
    module = CausalLM(folder, generation={"max_new_tokens": 12, "eos_token_id": stops, **settings})
    batches = tiny.trainer().predict(
        module, FineTuneData(predict=[{"prompt": text} for text in texts], eval_batch_size=4)
    )
    assert [row.token_ids for batch in batches for row in batch] == [
        [i for i in ids if i not in stops] for ids in whole
    ]
    assert bool(passes) == (family != "jamba")


def test_a_row_takes_cache_for_its_own_length(llama, passes):
    rows = [{"prompt": " the cat" * 50}, *({"prompt": row["prompt"]} for row in tiny.rows(12))]
    tiny.trainer().predict(CausalLM(llama, generation={"max_new_tokens": 3}), FineTuneData(predict=rows))
    token_bytes = 2 * 2 * 2 * 8 * 4
    assert max(rows for _, rows, _ in passes) == 13
    pages = sum(-(-(len(tiny.tokenizer().encode(row["prompt"])) + 2) // 32) for row in rows)
    assert max(size for _, _, size in passes) <= 1.25 * pages * 32 * token_bytes


def test_a_long_answer_holds_up_no_other_and_the_prefix_is_computed_once(llama, alone, passes):
    stops, expected = alone("llama", repetition_penalty=1.3)
    tokens = []
    module = CausalLM(llama, generation={"max_new_tokens": LIMIT, "eos_token_id": stops, "repetition_penalty": 1.3})
    module.engine.prepare("auto", training=False)
    module.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: tokens.append(ids[0].numel()))
    predict(module, eval_batch_size=4)
    steps = [min(len(ids), LIMIT - 1) for ids in expected]
    assert sum(not is_prefill for is_prefill, _, _ in passes) < sum(map(max, in_batches(steps, 4)))
    prompts = sum(len(tiny.tokenizer().encode(row["prompt"])) for row in ROWS)
    assert sum(tokens) <= prompts - 32 * (len(ROWS) - 1) + sum(steps)


def test_as_many_rows_run_as_fit_and_those_that_outgrow_the_memory_go_on_later(llama, alone, passes, monkeypatch):
    stops, expected = alone("llama", repetition_penalty=1.3)
    module = CausalLM(llama, generation={"max_new_tokens": LIMIT, "eos_token_id": stops, "repetition_penalty": 1.3})
    assert predict(module, batch_size=2) == in_batches(expected, 2)
    assert max(rows for _, rows, _ in passes) > 10
    memory = 4 * 32 * (2 * 2 * 2 * 8 * 4)  # rows, tokens, and the bytes of one
    monkeypatch.setattr(local, "spare_memory", lambda *_: 2 * memory)
    monkeypatch.setattr(scheduler, "_HEADROOM_TOKENS", 0)
    passes.clear()
    assert predict(module, batch_size=2) == in_batches(expected, 2)
    assert max(rows for _, rows, _ in passes) == 4 and max(size for _, _, size in passes) <= memory


def test_batches_beyond_the_trainers_limit_are_not_answered(llama, passes):
    module = CausalLM(llama, generation={"max_new_tokens": 2})
    assert len(predict(module, {"limit_predict_batches": 2}, batch_size=3)) == 2
    assert max(rows for _, rows, _ in passes) == 6


def test_a_hook_may_change_the_prompts(llama):
    class Shorten(Callback):
        def on_predict_batch_start(self, trainer, module, batch, *_):
            batch.prompts = {name: value[:, :-1] for name, value in batch.prompts.items()}

    predicted = predict(CausalLM(llama, generation={"max_new_tokens": 3}), {"callbacks": [Shorten()]}, batch_size=5)
    model = reference.load(llama)
    prompts = [row["prompt"].rpartition(" ")[0] for row in ROWS]
    assert predicted == in_batches([reference.greedy(model, tiny.tokenizer(), text, 3) for text in prompts], 5)


def test_a_sampled_answer_is_the_same_with_and_without_continuous_batching(llama):
    settings = {"max_new_tokens": 12, "do_sample": True, "repetition_penalty": 2.0, "top_p": 0.9}
    padded = predict(CausalLM(llama, generation=settings, packing=False), batch_size=3)
    assert predict(CausalLM(llama, generation=settings), eval_batch_size=3) == padded
