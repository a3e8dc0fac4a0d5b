"""A Lightning user's ordinary moves."""

import itertools

import pytest
import torch
from lightning import LightningDataModule
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.tuner import Tuner
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from lit_ft import EWC, CausalLM, Checkpoints, FineTuneData, UsageError
from tests import reference, tiny
from tests.training.helpers import KillAt, Killed, history

pytestmark = pytest.mark.usefixtures("no_plots")
ROWS, SGD = tiny.rows(12), {"name": "sgd", "lr": 0.1, "schedule": "constant"}
SHORT = {"generation": {"max_new_tokens": 1}}


def plain_weights(folder, rows=ROWS, **options):
    model = reference.load(folder)
    reference.train(model, tiny.tokenizer(), rows, 6, [torch.optim.SGD(model.parameters(), 0.1)], **options)
    return reference.trained(model)


@pytest.mark.parametrize("pass_tokens", [None, 20])
@pytest.mark.slow
def test_a_subclass_may_scale_the_loss_add_a_term_and_log(llama, pass_tokens):
    class Own(CausalLM):
        def training_step(self, batch, batch_idx):
            term = self.model.lm_head.weight.square().mean()
            self.log("term", term)
            self.log("epoch_term", term, on_step=False, on_epoch=True, batch_size=1)
            return 0.25 * super().training_step(batch, batch_idx) + term

        def validation_step(self, batch, batch_idx):
            self.log("val/own", 3.0, batch_size=1)
            return super().validation_step(batch, batch_idx)

    def loss(model, ids, labels):
        return 0.25 * reference.model_loss(model, ids, labels) + model.lm_head.weight.square().mean()

    module = Own(llama, optim=SGD, pass_tokens=pass_tokens, **SHORT)
    tiny.trainer("run").fit(module, FineTuneData(ROWS, val=ROWS[:2], batch_size=6, shuffle=False))
    assert tiny.largest_difference(tiny.weights(module), plain_weights(llama, loss=loss)) < 1e-6
    _, first, last = history("run")
    assert last["epoch_term"] == pytest.approx((first["term"] + last["term"]) / 2) and last["val/own"] == 3
    assert "epoch_term" not in first and "val/own" not in first


@pytest.mark.slow
def test_lr_find_leaves_the_weights_and_sets_the_rate_that_the_fit_takes(llama):
    module = CausalLM(llama, **SHORT)
    data = FineTuneData(ROWS, batch_size=2)
    trainer = tiny.trainer("run", max_epochs=5)
    start = tiny.weights(module)
    finder = Tuner(trainer).lr_find(module, data, min_lr=1e-5, num_training=25)
    assert tiny.largest_difference(tiny.weights(module), start) == 0 and 1e-4 < finder.suggestion() < 0.3
    trainer.fit(module, data)
    other = CausalLM(llama, optim={"lr": finder.suggestion()})
    tiny.trainer(max_epochs=5).fit(other, FineTuneData(ROWS, batch_size=2))
    assert tiny.largest_difference(tiny.weights(module), tiny.weights(other)) == 0
    within = CausalLM(llama)
    tiny.trainer(max_epochs=5, callbacks=[LearningRateFinder(1e-5, num_training_steps=25)]).fit(within, data)
    assert tiny.largest_difference(tiny.weights(within), tiny.weights(other)) == 0


def test_scale_batch_size_gives_the_largest_batch_of_one_pass(llama):
    module, data, trainer = CausalLM(llama, pass_tokens=130, **SHORT), FineTuneData(ROWS), tiny.trainer("run")
    assert Tuner(trainer).scale_batch_size(module, data) == data.batch_size == 4  # rows have up to 27 tokens
    trainer.fit(module, data)
    assert trainer.global_step == 3


def loader(rows=ROWS, side="right", batch_size=2, **options):
    def collate(examples):
        ids = [example_ids[0] for example_ids, _ in examples]
        labels = [example_labels[0] for _, example_labels in examples]
        return {
            "input_ids": pad_sequence(ids, True, 1, side),
            "labels": pad_sequence(labels, True, -100, side),
            "attention_mask": pad_sequence([*map(torch.ones_like, ids)], True, 0, side),
        }

    return DataLoader(
        [reference.encode(tiny.tokenizer(), row) for row in rows], batch_size, collate_fn=collate, **options
    )


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.slow
def test_an_own_loader_gives_the_plain_loops_weights(llama, side, capsys):
    module = CausalLM(llama, optim=SGD)
    tiny.trainer("run", accumulate_grad_batches=3).fit(module, loader(ROWS[:9], side), loader(ROWS[:3]))
    assert tiny.largest_difference(tiny.weights(module), plain_weights(llama, ROWS[:9])) < 1e-6
    assert "With a FineTuneData you would also get" in capsys.readouterr().err and "val/loss" in history("run")[-1]


@pytest.mark.slow
def test_an_own_data_module_that_shuffles_resumes_exactly(llama):
    class Own(LightningDataModule):
        def setup(self, stage):
            self.rows = ROWS

        def train_dataloader(self):
            return loader(self.rows, shuffle=True)

    def fit(folder, *more):
        trainer = tiny.trainer(folder, max_epochs=2, callbacks=[Checkpoints(every_steps=1), *more])
        trainer.fit(CausalLM(llama, optim=SGD), Own(), ckpt_path="last")
        return tiny.exported(folder)

    with pytest.raises(Killed):
        fit("broken", KillAt(8))
    assert tiny.largest_difference(fit("broken"), fit("unbroken")) == 0


@pytest.mark.parametrize(
    ("batch", "callbacks", "message"),
    [
        ({"input_ids": [[5, 6]]}, [], "input_ids and labels"),
        ({"input_ids": [[5, 6]], "labels": [[5, 6]], "position_ids": [[0, 0]]}, [], "position_ids would not reach"),
        ({"input_ids": [[5, 6, 7]], "labels": [[6, 7, -100]]}, [], "shifted"),
        ({"input_ids": [[5, 6]], "labels": [[5, 6]]}, [EWC()], "Pass a FineTuneData"),
    ],
)
def test_what_an_own_loader_cant_do_is_refused(llama, batch, callbacks, message):
    with pytest.raises(UsageError, match=message):
        tiny.trainer(callbacks=callbacks).fit(CausalLM(llama), DataLoader([batch], None))


def test_generate_and_forward_are_the_models_own(llama):
    module, plain, prompts = CausalLM(llama), reference.load(llama), [row["prompt"] for row in ROWS[:3]]
    expected = [tiny.tokenizer().decode(reference.greedy(plain, tiny.tokenizer(), prompt, 4)) for prompt in prompts]
    assert module.generate(prompts, batch_size=2, max_new_tokens=4) == expected
    assert torch.allclose(reference.logits(module), reference.logits(plain), atol=1e-5)
    dialogue = [{"role": "user", "content": "the cat"}]
    [[row]] = tiny.trainer().predict(CausalLM(llama, **SHORT), FineTuneData(predict=[{"messages": dialogue}]))
    assert module.generate([dialogue], max_new_tokens=1) == [row.prediction]
    with pytest.raises(UsageError, match="a list of prompts"):
        module.generate(dialogue)


def test_a_loader_without_a_length_trains_for_max_steps(llama):
    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            return itertools.repeat({"input_ids": torch.tensor([5, 6]), "labels": torch.tensor([5, 6])})

    trainer = tiny.trainer(max_steps=3)
    trainer.fit(CausalLM(llama), DataLoader(Endless(), 2))
    assert trainer.global_step == 3
