"""A classifier's and a reward model's updates equal those of a plain loop, and of TRL."""

from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from lit_ft import EWC, FineTuneData, SequenceClassifier
from lit_ft.callbacks.ewc.state_file import EWCStateFile
from lit_ft.common.batch import Batch, Encoded
from lit_ft.compute.network import Route
from lit_ft.objectives.scores import PairwiseReward
from tests import reference, tiny, tiny_classifier
from tests.objectives.plain import train
from tests.objectives.ranking import pairs
from tests.tiny_classifier import CLASSES, LABELS, LR, SGD, label_loss, pair_loss, rows

pytestmark = pytest.mark.usefixtures("no_plots")
SINGLE = "single_label_classification"


def assert_update(folder, examples, loss, options=None, accumulation=1, tolerance=1e-4):
    """Train on steps of four rows in lit-ft and in a plain loop, compare the updates, and return the module."""
    model, tokenizer = tiny_classifier.load(folder), AutoTokenizer.from_pretrained(folder)
    start = reference.trained(model)
    steps = [examples[first : first + 4] for first in range(0, len(examples), 4)]
    train(model, steps, partial(loss, model, tokenizer), LR)

    module = SequenceClassifier(folder, optim=SGD, **(options or {}))
    data = FineTuneData(examples, batch_size=4 // accumulation, shuffle=False)
    tiny.trainer(accumulate_grad_batches=accumulation).fit(module, data)
    assert tiny.update_error(start, tiny.weights(module), reference.trained(model)) < tolerance
    return module


@pytest.mark.parametrize("problem", LABELS)
@pytest.mark.parametrize("family", ["llama", "distilbert"])
def test_labels_give_the_update_of_the_models_own_loss(with_head, family, problem):
    module = assert_update(with_head(family, problem), rows(9, problem), label_loss)
    assert module.network.route is (Route.PACKED if family == "llama" else Route.WHOLE)


@pytest.mark.parametrize(
    ("family", "route"),
    [
        ("bloom", Route.PADDED),
        *(pytest.param(name, Route.PACKED, marks=pytest.mark.slow) for name in ("gpt2", "opt", "gemma2", "mixtral")),
        pytest.param("bert", Route.WHOLE, marks=pytest.mark.slow),
    ],
)
def test_other_families_give_it_too(with_head, family, route):
    assert assert_update(with_head(family), rows(8), label_loss).network.route is route


@pytest.mark.parametrize(
    ("options", "accumulation"),
    [({}, 1), ({"pass_tokens": 12}, 2), ({"packing": False, "activation_checkpointing": True}, 4)],
)
def test_pairs_give_the_plain_update_however_a_step_is_divided(with_head, options, accumulation):
    examples = pairs(7)
    examples[1]["margin"] = 2.0
    options |= {"margin": 0.5, "center_rewards_coefficient": 0.1}
    loss = partial(pair_loss, margin=0.5, centering=0.1)
    assert_update(with_head("llama", "reward"), examples, loss, options, accumulation)


@pytest.mark.parametrize(("margin", "expected"), [(0, 0.313262), (0.5, 0.474077)])
def test_a_worked_pair(margin, expected):
    pair = [Encoded("", [1, 2], [-100, 2], role=role) for role in ("chosen", "rejected")]
    losses = PairwiseReward(margin).losses(torch.tensor([[1.2], [0.2]]), Batch.from_sequences(pair))
    assert losses.tolist() == pytest.approx([expected], abs=1e-6)


def test_a_pairs_prompt_is_computed_once(with_head):
    module = SequenceClassifier(with_head("llama", "reward"))
    prompt = " ".join(tiny.WORDS)
    tiny.trainer().fit(module, FineTuneData([{"prompt": prompt, "chosen": " cat", "rejected": " dog"}]))
    assert module.network.computed["tokens"] == len(tiny.tokenizer().encode(prompt)) + 2


@pytest.mark.slow
@pytest.mark.parametrize("is_chat", [False, True])
def test_pairs_give_trls_update(is_chat):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    base = tiny.save_chat_model("base") if is_chat else tiny.save("llama", "base")
    folder = tiny_classifier.save_with_head(base, "start", "reward")
    examples = [{**row, "margin": index / 4} for index, row in enumerate(pairs(4))]
    if is_chat:
        roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
        examples = [row | {name: [{"role": roles[name], "content": row[name]}] for name in roles} for row in examples]

    model = tiny_classifier.load(folder)
    start = reference.trained(model)
    options = {"optim": "sgd", "learning_rate": LR, "lr_scheduler_type": "constant", "max_grad_norm": 0, "bf16": False}
    config = trl.RewardConfig(
        "trl", center_rewards_coefficient=0.1, max_steps=3, use_cpu=True, save_strategy="no", **options
    )
    tokenizer = AutoTokenizer.from_pretrained(folder)
    trl.RewardTrainer(
        model, config, train_dataset=datasets.Dataset.from_list(examples), processing_class=tokenizer
    ).train()

    module = SequenceClassifier(folder, optim=SGD, center_rewards_coefficient=0.1)
    tiny.trainer(max_epochs=3).fit(module, FineTuneData(examples))
    assert tiny.update_error(start, tiny.weights(module), reference.trained(model)) < 1e-4


@pytest.mark.parametrize(("family", "targets"), [("llama", ["q_proj", "down_proj"]), ("distilbert", ["q_lin", "lin2"])])
def test_an_adapter_and_its_head_give_pefts_update(with_head, family, targets):
    folder = with_head(family)
    with torch.random.fork_rng():
        config = LoraConfig(r=2, target_modules=targets, init_lora_weights=False, task_type="SEQ_CLS")
        model = get_peft_model(tiny_classifier.load(folder), config)
    model.save_pretrained("adapter")
    start = reference.trained(model)
    train(model, [rows(4)] * 2, partial(label_loss, model, AutoTokenizer.from_pretrained(folder)), LR)

    module = SequenceClassifier("adapter", optim=SGD)
    tiny.trainer(max_epochs=2).fit(module, FineTuneData(rows(4)))
    assert tiny.update_error(start, tiny.weights(module), reference.trained(model)) < 1e-4


def test_a_language_models_adapter_trains_on_under_a_new_head(llama):
    adapter = tiny.save_adapter(llama, "adapter")
    module = SequenceClassifier(adapter, optim=SGD)
    tiny.trainer().fit(module, FineTuneData(rows(4)))  # a head at zero sends no gradient to the adapter yet

    ids = torch.tensor([[0, 5, 6, 7]])
    expected = reference.load(adapter).model(ids).last_hidden_state
    assert torch.allclose(module.model.get_base_model().model(ids).last_hidden_state, expected, atol=1e-5)
    assert {name.rpartition(".")[0].rpartition(".")[0].rpartition(".")[2] for name in tiny.weights(module)} == {
        "lora_A",
        "lora_B",
        "modules_to_save",
    }


@pytest.mark.parametrize("problem", LABELS)
def test_the_fisher_is_the_sum_of_each_rows_squared_gradient(with_head, problem):
    examples = rows(5, problem)
    trainer = tiny.trainer("run", callbacks=[EWC(labels="empirical")])
    trainer.fit(SequenceClassifier(with_head("llama", problem), optim=SGD), FineTuneData(examples))

    model, tokenizer = tiny_classifier.load("run/model"), tiny.tokenizer()
    expected = dict.fromkeys(reference.trained(model), 0)
    scale = 0
    for row in examples:
        outputs = []
        with model.register_forward_hook(lambda _, __, output, outputs=outputs: outputs.append(output.logits)):
            loss = label_loss(model, tokenizer, [row])
        grad_logits, *gradients = torch.autograd.grad(loss, [outputs[0], *model.parameters()])
        scale += grad_logits.square().sum()
        expected = {
            name: total + grad.square() for (name, total), grad in zip(expected.items(), gradients, strict=True)
        }

    fisher = EWCStateFile(trainer.lightning_module.last_fit_folder).load_tensors()["fisher"]
    assert all(torch.allclose(fisher[name], expected[name] / scale, rtol=1e-3, atol=1e-6) for name in expected)


def test_sampled_labels_follow_the_models_probabilities():
    from lit_ft.callbacks.ewc.score_likelihood import score_gradient
    from lit_ft.models.classifier.head import ScoreHead

    scores = torch.tensor([[1.0, 0.0, -1.0]]).expand(20_000, 3)
    draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(0))
    for problem, probabilities in ((SINGLE, scores.softmax(1)), ("multi_label_classification", scores.sigmoid())):
        gradient = score_gradient(ScoreHead(problem, tuple(CLASSES)), scores, draws, are_draws=True)
        assert torch.allclose(gradient.square().mean(0), (probabilities * (1 - probabilities))[0], atol=0.01)
