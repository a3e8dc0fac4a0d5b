"""The samples of a prompt share its prefill and its pages, and each is what the model's own forward pass gives."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch

from lit_ft import CausalLM, FineTuneData, MultimodalLM
from lit_ft.compute.vision.features import ImageFeatures
from lit_ft.generation import local, scheduler
from lit_ft.generation.cache import KERNEL_PAGE, PAGE, KVCache
from lit_ft.generation.decoding import PagedDecoder
from lit_ft.generation.local import LocalSampler
from lit_ft.generation.sampler import Request, SamplingParams
from tests import architectures, tiny, tiny_vision
from tests.generation.test_decoding import ON_GPU, perturbed
from tests.stand_in import cards, counts

CPU = torch.device("cpu")
STOPS = tuple(range(1, 280, 12))
PAGE_BYTES = PAGE * 2 * 2 * 2 * 8 * 4  # tokens, layers, keys and values, heads, the size of a head, bytes of a value


def random_ids(length, seed):
    return np.random.default_rng(seed).integers(2, 200, length).tolist()


def samples_of(prompts, sample_counts, **options):
    params = SamplingParams(**{"max_new_tokens": 8, "stop_token_ids": STOPS, "log_probs": True, **options})
    return [
        Request((row, sample), prompt, params, seed=(row, sample))
        for row, (prompt, count) in enumerate(zip(prompts, sample_counts, strict=True))
        for sample in range(count)
    ]


def sample(model, requests, max_running=None, **trainer):
    """Return the completions, and the worst error of a log-probability against the model's own forward pass."""
    plain = copy.deepcopy(model.eval())
    module = CausalLM(model, tokenizer=tiny.tokenizer())
    completions = []
    module.predict_step = lambda *_: completions.extend(LocalSampler(module.engine, max_running).generate(requests))
    tiny.trainer(**trainer).predict(module, FineTuneData(predict=[{"prompt": "the cat"}]))

    errors = []
    for request, completion in zip(requests, completions, strict=True):
        with torch.no_grad():
            logits = plain(torch.tensor([request.prompt_ids + completion.token_ids])).logits[0]
        log_probs = logits[len(request.prompt_ids) - 1 : -1].log_softmax(-1)
        expected = log_probs[range(len(log_probs)), completion.token_ids]
        errors.append((torch.tensor(completion.log_probs) - expected).abs().max())
    return [completion.token_ids for completion in completions], torch.stack(errors).max()


@pytest.fixture
def usage(monkeypatch):
    """The numbers of `prefills` and of their `tokens`, and the most `pages` and `bytes` that the KV cache has had."""
    counted = Counter()
    prefill = PagedDecoder.prefill
    begin_pass = KVCache.begin_pass

    def count_tokens(embedding, ids, output):
        counted["tokens"] += ids[0].numel()

    def counted_prefill(self, prompts):
        if prompts["input_ids"].numel() == 1:  # it measures a page
            return prefill(self, prompts)
        counted["prefills"] += 1
        with self._network.model.get_input_embeddings().register_forward_hook(count_tokens):
            return prefill(self, prompts)

    def counted_begin_pass(self, *args):
        begin_pass(self, *args)
        counted["pages"] = max(counted["pages"], self.page_count)
        counted["bytes"] = max(counted["bytes"], sum(pool.nbytes for pool in self.pools))

    monkeypatch.setattr(PagedDecoder, "prefill", counted_prefill)
    monkeypatch.setattr(KVCache, "begin_pass", counted_begin_pass)
    return counted


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"max_time": 1000.0}),  # a static batch
        pytest.param("gemma2", {}, marks=pytest.mark.slow),  # soft-capping and a sliding window
        pytest.param("gpt_oss", {}, marks=pytest.mark.slow),  # sinks
        pytest.param("lfm2", {}, marks=pytest.mark.slow),
        pytest.param("qwen3_5_text", {}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_prompt_is_prefilled_once_and_held_once(family, settings, usage):
    lengths = [2 * PAGE + 5, PAGE, 2 * PAGE - 3, 7]
    prompts = [random_ids(length, seed) for seed, length in enumerate(lengths)]
    requests = samples_of(prompts, [10, 3, 2, 2], other_settings=settings, stop_token_ids=(0,))
    model = architectures.model(family) if family in architectures.HYBRIDS else perturbed(family)
    completions, error = sample(model, requests)

    assert error < 1e-4
    assert len({tuple(ids) for ids in completions}) == len(requests)
    assert (usage["prefills"], usage["tokens"]) == (1, sum(lengths))
    shared_pages = 2 + 1 + 1
    own_pages = 10 + 3 + 2 * 2 + 2
    assert usage["pages"] == shared_pages + own_pages


def test_later_samples_take_their_prompt_from_the_cache(usage):
    system = random_ids(PAGE + 4, seed=9)
    prompts = [system + random_ids(length, seed) for seed, length in enumerate([2 * PAGE, 2 * PAGE - 4])]
    requests = samples_of(prompts, [7, 7])
    completions, error = sample(perturbed("llama"), requests, max_running=4)

    assert error < 1e-4
    later_prefills = usage["prefills"] - 2
    assert later_prefills >= 3
    assert usage["tokens"] <= sum(map(len, prompts)) - PAGE + later_prefills * PAGE
    assert completions == sample(perturbed("llama"), requests[::-1], max_running=1)[0][::-1]


@pytest.mark.slow
def test_later_samples_of_a_hybrid_share_the_pages_of_earlier_ones(usage):
    requests = samples_of([random_ids(3 * PAGE, seed=0)], [7])
    _, error = sample(architectures.model("qwen3_5_text"), requests, max_running=3)
    assert error < 1e-4
    assert usage["prefills"] >= 3 and usage["pages"] == 3 + 3


def test_memory_is_counted_for_a_prompt_once_and_a_preempted_sample_finds_its_prompt(usage, monkeypatch):
    prompts = [random_ids(4 * PAGE - 3, seed) for seed in range(2)]
    requests = samples_of(prompts, [4, 4], stop_token_ids=(0,))
    pages = 2 * 3 + 8 + 5  # enough for all to start, and for five to grow by a page
    monkeypatch.setattr(local, "spare_memory", lambda *_: 2 * pages * PAGE_BYTES)
    monkeypatch.setattr(scheduler, "_HEADROOM_TOKENS", 0)
    _, error = sample(perturbed("llama"), requests)

    assert error < 1e-4
    assert usage["prefills"] == 2 and usage["bytes"] <= pages * PAGE_BYTES
    assert usage["tokens"] == sum(map(len, prompts)) + PAGE - 3 + 2 * 4  # two samples had four tokens each


@pytest.mark.slow
def test_equal_images_are_encoded_and_held_once_and_others_are_kept_apart(usage, monkeypatch):
    module = MultimodalLM(tiny_vision.save("llava", "base"), generation={"max_new_tokens": 4})
    rows = [{"prompt": "<image>" + " the cat" * PAGE, "images": [tiny_vision.image(seed)]} for seed in (0, 1)]

    def predict(rows, batch_size):
        batches = tiny.trainer().predict(module, FineTuneData(predict=rows, eval_batch_size=batch_size))
        return [row.token_ids for batch in batches for row in batch]

    alone = predict(rows, batch_size=1)
    tokens_alone, pages_alone = usage["tokens"], usage["pages"]
    usage.clear()
    encoded = []
    encode = ImageFeatures._encode
    monkeypatch.setattr(ImageFeatures, "_encode", lambda *args: encoded.append(args[1].key) or encode(*args))

    assert predict(rows * 3, batch_size=6) == alone * 3 and alone[0] != alone[1]
    assert len(encoded) == 2
    assert usage["tokens"] <= tokens_alone and usage["pages"] == 2 * (pages_alone + 2)


@pytest.mark.parametrize("for_kernel", [False, True])
def test_each_sequence_keeps_its_own_keys_while_others_come_and_go(for_kernel):
    """A page holds a number for its tokens and all before them, which no move or reuse of a page may change."""
    rng = np.random.default_rng(0)
    kv_cache = KVCache(CPU, prefix_length=0, max_bytes=0, for_kernel=for_kernel)
    size = kv_cache.page_size
    sequences = []

    def contents(pages):
        return [hash(tuple(pages[: number + 1])) for number in range(len(pages))]

    for _ in range(60):
        kept = np.flatnonzero(rng.random(len(sequences)) < rng.choice([0, 0.7, 1, 1])).tolist()
        kv_cache.keep(kept)
        prompts = [rng.integers(2, size=rng.integers(1, 5)).tolist() for _ in range(rng.integers(1, 40))]
        sequences = [sequences[slot] for slot in kept] + prompts
        hashes = [kv_cache.page_hashes(np.repeat(pages, size)) for pages in prompts]
        kv_cache.begin_pass(size * np.array([len(pages) for pages in sequences]), hashes)

        pool = kv_cache.next_pages(torch.zeros(1, 1, 1, dtype=torch.long))[:, 0, 0, 0].numpy()
        table = kv_cache.page_table()
        for places, pages in zip(table, sequences, strict=True):
            for place, content in zip(places, contents(pages), strict=False):
                if place in kv_cache.new_pages:
                    pool[place] = content
        for places, pages in zip(table, sequences, strict=True):
            assert pool[places[: len(pages)]].tolist() == contents(pages)
        assert kv_cache.page_count == len({content for pages in sequences for content in contents(pages)})


@pytest.mark.stand_in
@pytest.mark.parametrize("card", ["H100", "T4"])
def test_samples_share_pages_on_a_gpu_with_one_host_sync_for_a_token(card, usage, monkeypatch):
    step = scheduler.Scheduler._step
    syncs = []

    def counted_step(self):
        prefills = usage["prefills"]
        with counts.counting() as counted:
            step(self)
        if usage["prefills"] == prefills:
            syncs.append(counted.syncs.total())

    monkeypatch.setattr(scheduler.Scheduler, "_step", counted_step)
    prompts = [random_ids(length, seed) for seed, length in enumerate([KERNEL_PAGE + 3, KERNEL_PAGE])]
    requests = samples_of(prompts, [4, 4], stop_token_ids=STOPS[::2], max_new_tokens=12)
    model = perturbed("llama", {"max_position_embeddings": 1024})
    with cards.using(card):
        _, error = sample(model, requests, max_running=6, **ON_GPU | {"precision": "16-mixed"})

    assert error < 0.03
    page_size = KERNEL_PAGE if card == "H100" else PAGE
    assert usage["pages"] == 2 * KERNEL_PAGE // page_size + 6
    assert usage["prefills"] > 1 and np.median(syncs) == 1  # a graph's first replay is checked, with more
