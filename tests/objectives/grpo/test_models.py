"""GRPO on each kind of model and optimizer: the sampler follows the weights, and the update is right."""

import copy

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging

from lit_ft import CausalLM, FineTuneData, MultimodalLM
from lit_ft.data.sampling.collate import pad_right
from tests import architectures, reference, tiny, tiny_vision
from tests.modules.test_step import limit_memory
from tests.objectives.grpo import plain
from tests.objectives.grpo.helpers import LR, PROMPTS, SGD, fit, objective
from tests.objectives.grpo.rewards import Recorded, graded
from tests.objectives.grpo.watch import Watch

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_plots")]
LORA = {"r": 3, "args": {"init_lora_weights": False}}  # with B at zero, a sampler without the adapter would pass


def assert_updates_as_the_plain_loop(base, model=None, **trainer):
    """Fit, train the transformers model from the same start by its own forward pass, and return the reward."""
    reward, watch = Recorded(graded), Watch()
    grpo = objective(reward, temperature=0.8)
    module = fit(base, grpo, model=model, **trainer | {"callbacks": [watch, *trainer.get("callbacks", [])]})
    actual = tiny.weights(module)

    module.engine.load_weights(watch.start, "The start")
    plain.train(module.model, tiny.tokenizer(), reward.calls, grpo, LR)
    assert tiny.update_error(watch.start, actual, tiny.weights(module)) < 1e-3
    assert len(watch.gaps) == 2 and max(watch.gaps) < 1e-4
    return reward


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"lora": LORA, "quantize": "nf4"}),
        ("llama", {"lora": {**LORA, "use_dora": True, "dropout": 0.5}, "activation_checkpointing": True}),
        ("lfm2", {}),
        ("mamba", {}),
        # At the default scale, one rounding error moves the plain loop's own two steps by more than the tolerance.
        ("qwen3_5_text", {"lora": {**LORA, "alpha": 3}}),
        ("mixtral", {"lora": {**LORA, "experts": True}, "config": {"output_router_logits": False}}),
        ("llama", {"optim": {**SGD, "name": "lomo"}}),
    ],
    ids=["qlora", "dora_with_dropout", "convolutional", "mamba", "delta_net", "experts", "lomo"],
)
def test_each_kind_of_model_samples_from_its_present_weights(saved, family, options):
    if "quantize" in options:
        pytest.importorskip("bitsandbytes")
    base = saved(family) if family in tiny.FAMILIES else architectures.save(family, "base")
    assert_updates_as_the_plain_loop(base, options)


def test_neither_the_models_nor_the_runs_generation_settings_reach_the_samples(talker):
    model = reference.load(talker)
    warped = {"do_sample": True, "temperature": 0.3, "top_k": 3, "top_p": 0.5, "repetition_penalty": 2.0}
    model.generation_config.update(**warped)
    assert_updates_as_the_plain_loop(model, {"tokenizer": tiny.tokenizer(), "generation": warped})


def test_each_of_a_models_stop_tokens_ends_a_sample_and_is_trained(tmp_path):
    model, stop_ids = tiny.model(), list(range(1, 100))
    model.generation_config.eos_token_id = stop_ids
    model.save_pretrained(base := tmp_path / "base")
    tiny.tokenizer().save_pretrained(base)

    samples = [ids for call in assert_updates_as_the_plain_loop(base).calls for ids in call["completion_ids"]]
    assert len({ids[-1] for ids in samples} & set(stop_ids)) > 2
    assert not {token for ids in samples for token in ids[:-1]} & set(stop_ids)


def test_a_step_that_runs_out_of_memory_keeps_its_samples(talker, capsys):
    reward = Recorded(graded)
    limited = limit_memory(reference.load(talker), tokens=30, in_backward=True)
    grpo = objective(reward, num_iterations=2)
    grpo.dropout = True  # the model has none, and the limit holds in training mode only
    module = fit(limited, grpo, model={"tokenizer": tiny.tokenizer()})
    assert "The step starts again" in capsys.readouterr().err and len(reward.calls) == 2

    roomy = fit(talker, objective(graded, num_iterations=2))
    assert tiny.update_error(tiny.weights(CausalLM(talker)), tiny.weights(module), tiny.weights(roomy)) < 1e-4


def test_an_average_is_validated_and_the_optimizers_weights_are_sampled(talker):
    def run(folder, *callbacks):
        reward = Recorded(graded)
        options = {"val_check_interval": 1, "num_sanity_val_steps": 0, "callbacks": list(callbacks)}
        fit(
            talker,
            objective(reward),
            PROMPTS,
            folder,
            {"optim": {**SGD, "lr": 1.0}},
            {"val": PROMPTS[:2], "batch_size": 2},
            **options,
        )
        return [call["completion_ids"] for call in reward.calls]

    averaged, bare = run("averaged", EMAWeightAveraging(decay=0.9)), run("bare")
    assert averaged[::2] == bare[::2] and averaged[-1] != bare[-1]


def test_a_collator_gets_the_samples(talker):
    def padded_further(sequences, pad_id):
        batch = pad_right(sequences, pad_id)
        padding = {"input_ids": pad_id, "attention_mask": 0, "labels": -100}
        return {name: torch.nn.functional.pad(batch[name], (0, 3), value=value) for name, value in padding.items()}

    assert_updates_as_the_plain_loop(talker, data={"train_collator": padded_further})


def test_a_router_loss_is_over_the_trained_samples_however_they_are_divided(saved):
    whole = fit(saved("mixtral"), objective(graded))
    divided = fit(saved("mixtral"), objective(graded), data={"batch_size": 1}, accumulate_grad_batches=3)
    without = fit(saved("mixtral"), objective(graded), model={"config": {"output_router_logits": False}})

    start = tiny.weights(CausalLM(saved("mixtral")))
    assert tiny.update_error(start, tiny.weights(divided), tiny.weights(whole)) < 1e-4
    assert tiny.update_error(start, tiny.weights(without), tiny.weights(whole)) > 1e-3


@pytest.mark.parametrize("name", ["muon", "galore", "adafactor"])
def test_an_optimizer_learns_after_a_first_step_without_signal(talker, name):
    def late(trainer_state, **kwargs):
        return [bool(trainer_state.global_step) * (reward or 0) for reward in graded(**kwargs)]

    optim = {"name": name, "lr": 1e-3, "warmup": 0, "weight_decay": 0, "args": {"rank": 4} if name == "galore" else {}}
    module = fit(talker, objective(late), model={"optim": optim})
    start, trained = tiny.weights(CausalLM(talker)), tiny.weights(module)
    update = (trained["model.layers.0.mlp.up_proj.weight"] - start["model.layers.0.mlp.up_proj.weight"]).abs()
    assert update.max() < 1 and update.count_nonzero() > 0.9 * update.numel()


def test_ids_that_only_pad_the_vocabulary_are_trained_and_have_no_text(tmp_path):
    size = len(tiny.tokenizer())
    call, _ = assert_updates_as_the_plain_loop(tiny.save("llama", tmp_path / "padded", vocab_size=2 * size)).calls
    known_ids = [[token for token in ids if token < size] for ids in call["completion_ids"]]
    assert known_ids != call["completion_ids"]
    assert call["completions"] == tiny.tokenizer().batch_decode(known_ids, skip_special_tokens=True)


@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen3_vl"])
def test_images_give_the_plain_update_and_their_placeholder_is_never_sampled(family):
    processor, model = tiny_vision.processor(family), tiny_vision.model(family)
    plain_model = copy.deepcopy(model).eval()
    reward, watch = Recorded(), Watch()
    grpo = objective(reward, num_generations=3, max_completion_length=4)
    module = MultimodalLM(model, processor=processor, vision={"train": "full"}, objective=grpo, optim=SGD)
    rows = tiny_vision.rows(6)
    tiny.trainer(callbacks=[watch]).fit(module, FineTuneData(rows, batch_size=6))

    [call] = reward.calls
    advantages = plain.advantages_of(call["rewards"], 3, "group")
    token_count = sum(map(len, call["completion_ids"]))
    for row_id, ids, advantage in zip(call["id"], call["completion_ids"], advantages, strict=True):
        inputs = dict(tiny_vision.encode(processor, rows[int(row_id[1:])], reply=False))
        prompt_length = inputs["input_ids"].shape[1]
        for name, appended in {"input_ids": ids, "attention_mask": [1] * len(ids)}.items():
            inputs[name] = torch.cat([inputs[name], torch.tensor([appended])], 1)
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(ids)))
        log_probs = plain_model(**inputs).logits[0, prompt_length - 1 : -1].log_softmax(-1)[range(len(ids)), ids]
        (-advantage * log_probs.sum() / token_count).backward()
    torch.optim.SGD(plain_model.parameters(), LR).step()

    expected = {name: weight for name, weight in reference.trained(plain_model).items() if name in watch.start}
    assert tiny.update_error(watch.start, tiny.weights(module), expected) < 1e-3
    assert watch.gaps[0] < 0.02  # the share of the placeholder, which the sampler leaves out

    placeholder = module.spec.vision.placeholder
    favour = torch.nn.functional.one_hot(torch.tensor(placeholder), model.lm_head.out_features) * 20.0
    model.lm_head.bias = torch.nn.Parameter(favour)
    tiny.trainer().fit(module.changed(), FineTuneData(rows, batch_size=6))
    assert all(placeholder not in ids for ids in reward.calls[-1]["completion_ids"])


def test_a_reward_gets_a_rows_images_as_trl_gives_them(tmp_path):
    first, second = tiny_vision.image(0), tiny_vision.image(1)
    first.save("first.png")
    rows = [
        {"id": "one", "prompt": "the cat", "image": first},
        {"id": "two", "prompt": "a dog", "images": [second, first]},
        {"id": "path", "prompt": "a mat", "image": "first.png"},
    ]
    reward = Recorded()
    module = MultimodalLM(tiny_vision.save("llava", tmp_path / "llava"), objective=objective(reward))
    tiny.trainer().fit(module, FineTuneData(rows))

    [call] = reward.calls
    one, two, path = (call["id"].index(row["id"]) for row in rows)
    assert call["image"][one].tobytes() == first.tobytes()
    assert [image.tobytes() for image in call["images"][two]] == [second.tobytes(), first.tobytes()]
    assert (call["image"][path], call["image"][two]) == ("first.png", None)
