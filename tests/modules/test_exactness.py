"""A run equals a plain loop over one example at a time, however it is computed."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from peft import LoraConfig, get_peft_model

from lit_ft import CausalLM, FineTuneData, UsageError
from lit_ft.compute import attention, head
from lit_ft.compute.network import Route
from tests import reference, tiny

ROWS = tiny.rows(14)  # steps of 6, 6 and 2
SGD = {"name": "sgd", "lr": 0.1, "schedule": "constant"}


@functools.cache
def plain_loop(folder):
    model = reference.load(folder)
    start = reference.trained(model)
    reference.train(model, tiny.tokenizer(), ROWS, 6, [torch.optim.SGD(model.parameters(), 0.1)])
    assert tiny.largest_difference(start, reference.trained(model)) > 1e-3
    return reference.trained(model)


def fit(pretrained, accumulation=1, rows=ROWS, trainer=None, **options):
    module = CausalLM(pretrained, **{"optim": SGD, "tokenizer": tiny.tokenizer(), **options})
    data = FineTuneData(rows, batch_size=6 // accumulation, shuffle=False)
    tiny.trainer(accumulate_grad_batches=accumulation, **(trainer or {})).fit(module, data)
    return module


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(("packing", "accumulation"), [("auto", 1), ("auto", 3), (False, 2)])
def test_a_run_equals_the_plain_loop(saved, family, packing, accumulation, capsys):
    module = fit(saved(family), accumulation, packing=packing)
    assert tiny.largest_difference(tiny.weights(module), plain_loop(saved(family))) < 1e-5
    packs = packing and family not in tiny.NOT_PACKABLE
    assert module.network.route is (Route.PACKED if packs else Route.PADDED)
    if packing and not packs:
        assert tiny.NOT_PACKABLE[family] in capsys.readouterr().err


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral"])
@pytest.mark.parametrize(
    "options", [{"activation_checkpointing": True}, {"pass_tokens": 20}, {"pass_tokens": 20, "packing": False}], ids=str
)
@pytest.mark.slow
def test_saving_memory_does_not_change_the_result(saved, family, options):
    assert tiny.largest_difference(tiny.weights(fit(saved(family), **options)), plain_loop(saved(family))) < 1e-5


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_oss"])
def test_the_sizes_of_spans_and_chunks_do_not_change_the_result(saved, family, monkeypatch):
    monkeypatch.setitem(attention._SPAN_TOKENS, "cpu", 5)
    monkeypatch.setattr(attention, "_KEYS_FOR_FLASH", 12)
    monkeypatch.setitem(head._CHUNK_LOGITS, "cpu", 7 * len(tiny.tokenizer()))
    monkeypatch.setattr(head, "_CPU_CACHE_LOGITS", 3 * len(tiny.tokenizer()))
    assert tiny.largest_difference(tiny.weights(fit(saved(family))), plain_loop(saved(family))) < 1e-5


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("phi", {"bias": "lora_only"}),
        ("llama", {"use_rslora": True}),
        ("llama", {"use_dora": True}),
        ("llama", {"modules_to_save": ["lm_head", "norm"]}),
        ("llama", {"target_modules": ["q_proj", "lm_head", "embed_tokens"]}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_lora_with_adamw_and_clipping_equals_plain_peft(saved, family, lora):
    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear", **lora})
    torch.manual_seed(0)
    plain = get_peft_model(reference.load(saved(family)), config)
    optim = {"lr": 1e-2, "args": {"eps": 1e-4}, "schedule": "constant"}
    options = {"args": lora} if "bias" in lora else lora
    module = CausalLM(saved(family), lora={"r": 4, **options}, optim=optim)
    module.engine.load_weights(reference.trained(plain), "peft's start")
    data = FineTuneData(ROWS, batch_size=3, shuffle=False)
    tiny.trainer(accumulate_grad_batches=2, max_epochs=2, gradient_clip_val=0.3).fit(module, data)
    optimizer = torch.optim.AdamW([p for p in plain.parameters() if p.requires_grad], 1e-2, eps=1e-4, weight_decay=0)
    reference.train(plain, tiny.tokenizer(), ROWS, 6, [optimizer], epochs=2, clip=0.3)
    assert tiny.largest_difference(tiny.weights(module), reference.trained(plain)) < 1e-5


def focal(logits, labels):
    losses = F.cross_entropy(logits, labels, reduction="none")
    return (1 - (-losses).exp()) ** 2 * losses


@pytest.mark.parametrize(
    ("options", "token_loss"),
    [({"label_smoothing": 0.2}, functools.partial(F.cross_entropy, label_smoothing=0.2)), ({"loss": focal}, focal)],
)
def test_another_token_loss_equals_the_plain_loop(llama, options, token_loss):
    def loss(model, ids, labels):
        trained = labels[0, 1:] != -100
        return token_loss(model(ids).logits[0, :-1][trained], labels[0, 1:][trained]).mean()

    plain = reference.load(llama)
    reference.train(plain, tiny.tokenizer(), ROWS, 6, [torch.optim.SGD(plain.parameters(), 0.1)], loss=loss)
    assert tiny.largest_difference(tiny.weights(fit(llama, 2, **options)), reference.trained(plain)) < 1e-5
    assert tiny.largest_difference(reference.trained(plain), plain_loop(llama)) > 1e-5


def test_only_what_the_loss_needs_is_computed():
    model, seen = tiny.model(), {}
    rows = [{"prompt": "the red cat sat on", "completion": f" {word}"} for word in ("a mat", "a hill", "one")]
    module = fit(model, rows=rows, loss=lambda logits, labels: seen.update(head=len(logits)) or logits.sum(-1) * 0)
    model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, output: seen.update(blocks=output.shape[:2]))
    tiny.trainer().fit(module, FineTuneData(rows))
    assert seen["blocks"] == (1, 6 + 4)  # "<s> the red cat sat on" once; then "a", "mat", "hill" and "one"
    assert seen["head"] == 3 + 3 + 2


def test_a_model_that_leaks_between_examples_is_caught_by_the_trial():
    model = tiny.model()
    for layer in model.model.layers:  # no config field or module type gives this away
        layer.mlp.register_forward_hook(lambda _, inputs, output: output + F.pad(output, (0, 0, 1, -1)))
    plain = copy.deepcopy(model)
    reference.train(plain, tiny.tokenizer(), ROWS, 6, [torch.optim.SGD(plain.parameters(), 0.1)])
    module = fit(model)
    assert module.network.route is Route.PADDED
    assert tiny.largest_difference(tiny.weights(module), reference.trained(plain)) < 1e-5


def test_a_leak_that_is_smaller_than_bf16s_rounding_is_caught_too():
    model = tiny.model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, x, y: y + 0.02 * F.pad(y, (0, 0, 1, -1)))
    assert fit(model, trainer={"precision": "bf16-mixed"}).network.route is Route.PADDED


def test_demanding_packing_where_it_is_not_exact_is_refused(saved):
    with pytest.raises(UsageError, match=r"not exact.*ALiBi"):
        fit(saved("bloom"), packing=True)


def test_a_model_object_is_usable_as_before_afterwards():
    model = tiny.model()
    fit(model, activation_checkpointing=True)
    assert model.config._attn_implementation == "sdpa"
    assert reference.logits(model).isfinite().all()


def test_dropout_is_on_although_the_model_arrives_in_eval_mode(llama):
    with_dropout = tiny.weights(fit(llama, config={"attention_dropout": 0.5}))
    assert tiny.largest_difference(with_dropout, plain_loop(llama)) > 1e-3


def test_checkpointing_repeats_each_blocks_forward_pass():
    model, calls = tiny.model().eval(), []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda module, _: calls.append(module.training))
    fit(model, activation_checkpointing=True, lora={})
    assert sum(calls) == 2 * 3


@pytest.mark.parametrize("lora", [None, {}])
@pytest.mark.slow
def test_bf16_keeps_fp32_masters_and_follows_the_fp32_run(llama, lora):
    start = tiny.weights(fit(llama, lora=lora, optim={**SGD, "lr": 0.0}))
    runs = [fit(llama, lora=lora, trainer={"precision": precision}) for precision in ("32-true", "bf16-mixed")]
    assert {p.dtype for p in runs[1].engine.trainable().values()} == {torch.float32}
    assert {p.dtype for p in runs[1].parameters() if not p.requires_grad} <= {torch.bfloat16}
    assert runs[1].network.route is Route.PACKED
    moves = [torch.cat([(w - start[name]).flatten() for name, w in tiny.weights(run).items()]) for run in runs]
    assert 0 < (moves[0] - moves[1]).norm() < 0.05 * moves[0].norm()


@pytest.mark.parametrize(
    ("algorithm", "size"), [("norm", torch.linalg.vector_norm), ("value", lambda move: move.abs().max())]
)
def test_clipping_works_in_bf16(llama, algorithm, size):
    trainer = {
        "precision": "bf16-mixed",
        "gradient_clip_val": 0.01,
        "gradient_clip_algorithm": algorithm,
        "max_steps": 1,
    }
    start, end = reference.trained(reference.load(llama)), tiny.weights(fit(llama, trainer=trainer))
    assert size(torch.cat([(end[name] - start[name]).flatten() for name in start])) == pytest.approx(
        0.1 * 0.01, rel=1e-2
    )


def test_32_true_computes_in_fp32_whatever_the_checkpoint(tmp_path):
    tiny.model().bfloat16().save_pretrained(tmp_path)
    assert {p.dtype for p in fit(tmp_path, lora={}).parameters()} == {torch.float32}


def test_a_precision_without_masters_is_refused(llama):
    with pytest.raises(UsageError, match="bf16-mixed"):
        fit(llama, trainer={"precision": "bf16-true"})


def test_passes_are_scaled_like_the_last_one_under_a_loss_scale(llama):
    def run(**options):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
        return tiny.weights(fit(llama, trainer={"plugins": plugin}, **options))

    assert tiny.update_error(reference.trained(reference.load(llama)), run(pass_tokens=20), plain_loop(llama)) < 0.01
