"""An exported classifier gives lit-ft's scores in plain transformers, by the code on its card."""

import re
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, pipeline

from lit_ft import CausalLM, FineTuneData, SequenceClassifier, UsageError
from tests import architectures, tiny, tiny_classifier
from tests.objectives.ranking import pairs
from tests.tiny_classifier import CLASSES, LABELS, rows

pytestmark = pytest.mark.usefixtures("no_plots")
FAST = {"lr": 0.01}
TEXTS = [row["text"] for row in rows(5, seed=3)]


def fit(model, examples, folder="run", **options):
    module = SequenceClassifier(model, optim=FAST, **options)
    tiny.trainer(folder).fit(module, FineTuneData(examples, batch_size=3))
    return module


def predict(module, examples):
    """Return lit-ft's numbers for some rows, (rows, outputs): the classes' probabilities, or else the value."""
    batches = tiny.trainer().predict(module, FineTuneData(predict=examples))
    results = [row for batch in batches for row in batch]
    return torch.tensor([list(row.probabilities.values()) or [row.prediction] for row in results])


def from_pipeline(classify, texts, **options):
    labels = list(classify.model.config.id2label.values())
    answers = classify(texts, top_k=None, batch_size=len(texts), **options)
    return torch.tensor(
        [[{entry["label"]: entry["score"] for entry in row}[name] for name in labels] for row in answers]
    )


def run_card(folder):
    """Run the Python on a model's card, and return the pipeline that it makes."""
    [code] = re.findall(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.DOTALL)
    variables = {}
    exec(code.replace("path/to/this/folder", str(folder)), variables)
    return variables["classify"]


def assert_card_gives_our_scores(module, folder="run/model"):
    expected = predict(module, [{"text": text} for text in TEXTS])
    assert expected.std(0).min() > 1e-4
    assert torch.allclose(from_pipeline(run_card(folder), TEXTS), expected, atol=1e-5)
    return expected


@pytest.mark.parametrize("problem", [*LABELS, "reward"])
def test_a_padded_batch_in_the_pipeline_gives_our_scores(llama, problem):
    module = fit(llama, pairs(6) if problem == "reward" else rows(9, problem))
    assert_card_gives_our_scores(module)

    config = tiny_classifier.load("run/model").config
    assert config.architectures == ["LlamaForSequenceClassification"] and config.pad_token_id == 1
    assert list(config.id2label.values()) == {"reward": ["reward"], "regression": ["value"]}.get(problem, CLASSES)


@pytest.mark.parametrize("family", ["llama", "bert", pytest.param("distilbert", marks=pytest.mark.slow)])
def test_an_adapter_gives_them_by_itself_and_merged(base, cli, family):
    expected = assert_card_gives_our_scores(fit(base(family), rows(9), lora={"r": 2}))
    assert cli("export", "run", "merged", "--merge")[0] == 0
    assert torch.allclose(from_pipeline(pipeline("text-classification", "merged"), TEXTS), expected, atol=1e-5)
    for folder in ("run", "merged"):
        assert torch.allclose(
            predict(SequenceClassifier(folder), [{"text": text} for text in TEXTS]), expected, atol=1e-5
        )


@pytest.mark.slow
def test_an_adapter_whose_head_has_outgrown_its_bases_gives_them(with_head):
    examples = [*rows(8), {"text": "the moon", "label": "moon"}]
    assert assert_card_gives_our_scores(fit(with_head(), examples, lora={"r": 2})).shape[1] == 4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["granite", "mamba", "gemma4_text", "granitemoe", "falcon_h1", "qwen3_5_text"])
def test_a_family_without_a_stock_classifier_and_a_hybrid_give_them(family, monkeypatch):
    import transformers.dynamic_module_utils as dynamic

    monkeypatch.setattr(dynamic, "HF_MODULES_CACHE", str(Path("modules").resolve()))
    base = tiny.save(family, "base") if family == "mamba" else architectures.save(family, "base")
    module = fit(base, rows(9))
    expected = assert_card_gives_our_scores(module)
    assert (module.network.route.name == "PACKED") == (family != "mamba")
    assert torch.allclose(predict(SequenceClassifier("run"), [{"text": text} for text in TEXTS]), expected, atol=1e-5)


def test_dialogues_have_the_tokens_of_the_exported_template(llama):
    def as_dialogue(text):
        return [{"role": "system", "content": "one"}, {"role": "user", "content": text}]

    module = fit(llama, [{"messages": as_dialogue(row["text"]), "label": row["label"]} for row in rows(9)])
    classify = run_card("run/model")
    texts = [classify.tokenizer.apply_chat_template(as_dialogue(text), tokenize=False) for text in TEXTS]
    expected = predict(module, [{"messages": as_dialogue(text)} for text in TEXTS])
    assert torch.allclose(from_pipeline(classify, texts, add_special_tokens=False), expected, atol=1e-5)


def test_one_token_and_a_text_that_ends_in_the_pad_token_are_read_as_transformers_reads_them(with_head):
    tokenizer = AutoTokenizer.from_pretrained(with_head())
    examples = [{"input_ids": [7]}, {"text": "the cat</s>"}, {"text": "the</s> cat"}]
    ids = [[7], *(tokenizer.encode(row["text"]) for row in examples[1:])]
    model = tiny_classifier.load(with_head())
    expected = torch.cat([model(torch.tensor([sequence])).logits.softmax(1) for sequence in ids])
    assert torch.allclose(predict(SequenceClassifier(with_head()), examples), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "distilbert"])
def test_a_quantized_base_keeps_its_head_whole_and_merges_to_what_was_scored(base, cli, family):
    pytest.importorskip("bitsandbytes")
    module = fit(base(family), rows(9), lora={"r": 2}, quantize="nf4")
    kinds = {
        name: type(layer).__name__ for name, layer in module.model.named_modules() if hasattr(layer, "in_features")
    }
    assert "Linear4bit" in kinds.values()
    assert not [name for name, kind in kinds.items() if kind == "Linear4bit" and re.search("score|classifier", name)]

    assert cli("export", "run", "merged", "--merge")[0] == 0
    expected = predict(module, [{"text": text} for text in TEXTS])
    assert torch.allclose(from_pipeline(pipeline("text-classification", "merged"), TEXTS), expected, atol=1e-3)


@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_a_checkpoint_loads_with_its_classes_and_a_language_model_refuses_the_export(llama, lora):
    module = fit(llama, rows(6), lora=lora)
    loaded = SequenceClassifier.load_from_checkpoint(next(Path("run/checkpoints").iterdir()))
    assert tiny.largest_difference(tiny.weights(loaded), tiny.weights(module)) == 0
    assert list(loaded.model.config.id2label.values()) == CLASSES
    with pytest.raises(UsageError, match="--model SequenceClassifier"):
        CausalLM("run").generate(["the"])


def test_files_that_lack_a_weight_of_the_backbone_are_refused():
    from safetensors.torch import load_file, save_file

    path = Path(tiny.save("llama", "base"), "model.safetensors")
    save_file({name: weight for name, weight in load_file(path).items() if name != "model.norm.weight"}, path)
    with pytest.raises(UsageError, match=r"no weight model\.norm\.weight"):
        fit("base", rows(4))
