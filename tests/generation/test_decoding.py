"""A decode step gives the logits of the model's own forward pass, in few operations."""

import copy
from collections import Counter

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode

from lit_ft import CausalLM, FineTuneData
from lit_ft.compute.cuda import graphs, trial
from lit_ft.compute.fused import decoding, fusions
from lit_ft.generation import local, paged_flash, scheduler
from lit_ft.generation.cache import KERNEL_PAGE, PAGE
from lit_ft.generation.decoding import PagedDecoder
from tests import tiny
from tests.stand_in import cards, counts

ALL_LINEAR = {"target_modules": "all-linear"}
ON_GPU = {"accelerator": "cuda", "devices": 1, "precision": "bf16-mixed"}


def perturbed(family, changes=None, lora=None):
    """Return a tiny model with no weight at its neutral start, where a mistake would not show."""
    torch.manual_seed(0)
    model = tiny.model(family, **changes or {})
    if lora is not None:
        model = get_peft_model(model, LoraConfig(r=4, lora_alpha=6, **lora))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def decoding_error(module, plain, prefix_length=40, steps=1, **trainer):
    """Return the worst relative error of any step's logits against those of `plain`, and the decoder.

    Without `plain`, the reference is the module's model outside lit-ft's forward pass, where it runs its own code.

    Sequences with a shared prefix come and go, and grow into new pages if the prefix ends 8 tokens into one. Three
    sequences then take `steps` steps. Others of that number follow in the same memory, and four in a larger cache.
    """
    generator = torch.Generator().manual_seed(0)
    prefix = torch.randint(2, 200, (prefix_length,), generator=generator)
    own_tokens = torch.randint(2, 200, (4, 280), generator=generator)
    texts = torch.cat([prefix.expand(4, -1), own_tokens], 1)
    outputs = []
    if plain is not None:
        with torch.no_grad():
            outputs.append(plain(input_ids=texts))
    errors = []
    decoders = []

    def decode():
        expected = outputs[0].logits.float().cpu()
        decoder = PagedDecoder(module.network, 1024, prefix_length, max_bytes=0)
        decoders.append(decoder)
        page_size = decoder.cache.page_size
        lengths = {}

        def check(logits, rows):
            for row, row_logits in zip(rows, logits.cpu(), strict=True):
                right = expected[row, lengths[row] - 1]
                errors.append((row_logits - right).norm() / right.norm())

        def prefill(row, own_length):
            lengths[row] = prefix_length + own_length
            ids = texts[None, row, : lengths[row]]
            check(decoder.prefill({"input_ids": ids, "attention_mask": torch.ones_like(ids)}), [row])

        def step():
            tokens = torch.stack([texts[row, length] for row, length in lengths.items()])
            lengths.update({row: length + 1 for row, length in lengths.items()})
            check(decoder.decode_step(tokens.to(decoder.device)), list(lengths))

        prefill(0, 3)
        prefill(1, page_size - 9)
        prefill(2, page_size - 6)
        step()
        step()
        del lengths[0]
        decoder.keep([1, 2])
        step()
        prefill(3, 1)
        for _ in range(steps):
            step()
        del lengths[1]
        decoder.keep([1, 2])
        prefill(0, 5)
        step()
        prefill(1, page_size)
        step()

    def predict_step(*_):
        if plain is None:
            outputs.append(module.model(input_ids=texts.to(module.device)))
        module.engine.infer(decode)

    module.predict_step = predict_step
    tiny.trainer(**trainer).predict(module, FineTuneData(predict=[{"prompt": "the cat"}]))
    return torch.stack(errors).max(), decoders[0]


def error_of(model, **options):
    plain = copy.deepcopy(model)
    return decoding_error(CausalLM(model, tokenizer=tiny.tokenizer()), plain, **options)


@pytest.fixture
def forms(monkeypatch):
    """The names of the decode step's forms that have run."""
    names = set()

    def watch(name, form):
        compute = form._compute
        monkeypatch.setattr(form, "_compute", lambda *args, **kwargs: names.add(name) or compute(*args, **kwargs))

    watch("block", decoding._DecodeBlock)
    watch("MLP", decoding._DecodeMLP)
    return names


@pytest.mark.parametrize(
    ("family", "changes", "lora", "expected_forms"),
    [
        ("llama", {}, None, {"block"}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 12}, ALL_LINEAR, {"block"}),
        ("llama", {}, {"target_modules": ["q_proj", "v_proj", "up_proj"]}, {"block"}),
        ("mistral", {}, None, {"block"}),
        ("qwen2", {}, None, {"block"}),
        ("qwen3", {}, ALL_LINEAR, {"block"}),
        ("granite", {}, ALL_LINEAR, {"MLP"}),
        ("llama", {}, {**ALL_LINEAR, "alpha_pattern": {"k_proj": 1}}, set()),
        ("llama", {}, {**ALL_LINEAR, "use_dora": True}, set()),
    ],
    ids=str,
)
def test_a_step_gives_the_models_own_logits(family, changes, lora, expected_forms, forms):
    error, _ = error_of(perturbed(family, changes, lora))
    assert error < 1e-5
    assert forms == expected_forms


def test_a_step_on_prepacked_weights_gives_the_models_own_logits(monkeypatch, forms):
    monkeypatch.setattr(fusions, "_MIN_PREPACKED_BYTES", 0)
    error, _ = error_of(perturbed("qwen2", lora=ALL_LINEAR))
    assert error < 1e-5 and forms


@pytest.mark.parametrize("lora", [None, ALL_LINEAR], ids=["fp32 weights", "LoRA"])
def test_a_step_in_mixed_precision_gives_the_models_own_logits(lora, forms):
    error, _ = error_of(perturbed("qwen2", lora=lora), precision="bf16-mixed")
    assert 1e-4 < error < 0.05 and forms


def with_4_bit_weights():
    """Return a module for QLoRA whose adapters have an effect."""
    pytest.importorskip("bitsandbytes")
    model = perturbed("qwen2", {"hidden_size": 64, "intermediate_size": 128})
    model.save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    return CausalLM("base", lora={"r": 4, "args": {"init_lora_weights": False}}, quantize="nf4")


@pytest.mark.slow
def test_a_step_on_4_bit_weights_gives_the_logits_of_the_layers_own_code(forms):
    module = with_4_bit_weights()
    error, _ = decoding_error(module, None)
    assert error < 1e-5 and forms


def test_a_hook_inside_a_block_is_called_in_each_step():
    model = perturbed("llama")
    model.model.layers[0].self_attn.v_proj.register_forward_hook(lambda _, __, output: 2 * output)
    assert error_of(model)[0] < 1e-5


def test_a_later_call_sees_changed_weights():
    model = perturbed("qwen3", lora=ALL_LINEAR)
    module = CausalLM(model, tokenizer=tiny.tokenizer())
    decoding_error(module, model)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    assert decoding_error(module, model.eval())[0] < 1e-5


@pytest.mark.stand_in
def test_a_kernel_that_ignores_the_order_of_the_pages_is_not_used(monkeypatch):
    flash_forward = paged_flash.flash_forward

    def wrong(*args, block_table, **options):
        return flash_forward(*args, block_table=block_table.sort().values, **options)

    monkeypatch.setattr(paged_flash, "flash_forward", wrong)
    monkeypatch.setattr(trial, "_outcomes", {})
    error, decoder = error_of(perturbed("llama"), **ON_GPU)
    assert error < 0.05 and decoder.cache.page_size == PAGE


def scaled_by_the_host(hidden, decoder, positions):
    """Multiply by one, as long as the first position is what the host has for it now. A graph keeps an older number."""
    return hidden * (positions[0] - int(decoder.cache.prefix_length + decoder.cache.lengths[0]) + 2)


@pytest.mark.stand_in
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda hidden, *_: hidden + 0 * hidden.max().item(), "not permitted when stream is capturing"),
        (scaled_by_the_host, "a replay gave other values"),
    ],
    ids=["a host sync", "a number from the host"],
)
def test_a_step_that_no_graph_can_hold_stays_eager(fault, reason, monkeypatch):
    run_step = PagedDecoder._run_step
    warnings = []

    def faulty(self, tokens, positions, make_mask):
        return fault(run_step(self, tokens, positions, make_mask), self, positions)

    monkeypatch.setattr(PagedDecoder, "_run_step", faulty)
    monkeypatch.setattr(graphs.StepGraphs, "has_failed", False)
    monkeypatch.setattr(graphs.log, "warning", warnings.append)
    error, _ = error_of(perturbed("llama"), steps=7, **ON_GPU)
    assert error < 0.05
    assert [reason in warning for warning in warnings if "CUDA graphs" in warning] == [True]


@pytest.mark.stand_in
def test_a_hook_on_a_block_is_called_in_each_step_on_a_gpu():
    model = perturbed("llama")
    calls = []
    model.model.layers[0].register_forward_hook(lambda _, __, output: calls.append(output.shape[1]))
    error_of(model, steps=7, **ON_GPU)
    assert calls[-10:] == [3] * 6 + [45, 3, 296, 4]


@pytest.mark.stand_in
def test_a_static_batch_of_short_answers_fits_in_whole_pages(llama, monkeypatch):
    cache_bytes = 3 * KERNEL_PAGE * (2 * 2 * 2 * 8 * 2)  # pages, their tokens, and the bytes of one
    prefill = PagedDecoder.prefill
    sizes = []

    def measured(self, prompts):
        logits = prefill(self, prompts)
        sizes.append(sum(pool.nbytes for pool in self.cache.pools))
        return logits

    monkeypatch.setattr(PagedDecoder, "prefill", measured)
    monkeypatch.setattr(local, "spare_memory", lambda *_: 2 * cache_bytes)
    module = CausalLM(llama, generation={"max_new_tokens": 2, "min_new_tokens": 2})
    tiny.trainer(**ON_GPU).predict(module, FineTuneData(predict=tiny.rows(6), eval_batch_size=6))
    assert sizes == [cache_bytes, cache_bytes]


def at_32_blocks(count_for):
    """Return a count for 32 blocks from those for one and two, since it is linear in their number."""
    widths = {"hidden_size": 64, "intermediate_size": 128}
    one, two = (count_for(tiny.save("llama", f"base{count}", num_hidden_layers=count, **widths)) for count in (1, 2))
    return one + 31 * (two - one)


def count_of_a_step(folder, counting, monkeypatch, options, tokens=3, **trainer):
    """Return what `counting` counts in the scheduler's last step, in which it also picks the tokens."""
    step = scheduler.Scheduler._step
    step_counts = []

    def counted_step(self):
        with counting() as count:
            step(self)
        step_counts.append(count)

    module = CausalLM(folder, generation={"max_new_tokens": tokens, "eos_token_id": 0}, **options)
    module.never_train()  # as the commands do
    with monkeypatch.context() as patches:
        patches.setattr(scheduler.Scheduler, "_step", counted_step)
        tiny.trainer(**trainer).predict(module, FineTuneData(predict=tiny.rows(4)))
    assert len(step_counts) == tokens
    return step_counts[-1]


class Operations(TorchDispatchMode):
    """Counts the operators that are no views."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator] += not operator.is_view
        return operator(*args, **kwargs or {})


@pytest.mark.slow
@pytest.mark.parametrize(("options", "most"), [({}, 1200), ({"lora": {"r": 16}}, 1450)], ids=["base", "LoRA"])
def test_a_token_takes_few_operations_on_a_cpu(options, most, monkeypatch):
    def count_for(folder):
        return count_of_a_step(folder, Operations, monkeypatch, options).counts.total()

    assert at_32_blocks(count_for) <= most


@pytest.mark.stand_in
@pytest.mark.parametrize(
    ("card", "options", "most"),
    [
        ("H100", {}, 600),
        ("H100", {"lora": {"r": 16}}, 900),
        ("H100", {"lora": {"r": 16}, "quantize": "nf4"}, 1150),
        ("T4", {"lora": {"r": 16}}, 1150),
    ],
    ids=["base", "LoRA", "QLoRA", "LoRA without FlashAttention"],
)
def test_a_token_takes_few_launches_and_one_host_sync(card, options, most, monkeypatch):
    if "quantize" in options:
        pytest.importorskip("bitsandbytes")
    trainer = ON_GPU | {"precision": "16-mixed" if card == "T4" else "bf16-mixed"}

    def count_for(folder):
        counted = count_of_a_step(folder, counts.counting, monkeypatch, options, **trainer)
        assert counted.syncs.total() == 1, counted.describe()  # for the tokens that were picked
        return counted.launches.total()

    with cards.using(card):
        assert at_32_blocks(count_for) <= most


@pytest.mark.stand_in
def test_a_token_takes_a_few_launches_once_its_step_is_a_graph(llama, monkeypatch):
    counted = count_of_a_step(llama, counts.counting, monkeypatch, {"lora": {"r": 4}}, tokens=7, **ON_GPU)
    assert counted.launches.total() <= 35 and counted.syncs.total() == 1, counted.describe()
