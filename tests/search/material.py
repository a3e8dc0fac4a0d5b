"""The tiny models and the data files that a search trains on."""

from functools import partial
from pathlib import Path

from lit_ft import CausalLM, FineTuneData, MultimodalLM, SequenceClassifier
from tests import tiny, tiny_classifier, tiny_vision
from tests.objectives.ranking import pairs
from tests.search.choices import ADAPTERS, CLASSIFIERS, DISTILLATIONS, FAMILIES, OBJECTIVES, STEP_ROWS, STEPS


def _verdicts(count, seed):
    return [{**row, "label": index % 3 != 1} for index, row in enumerate(tiny.rows(count, seed))]


_ROWS = {
    "completions": tiny.rows,
    "pairs": pairs,
    "verdicts": _verdicts,
    **{problem: partial(tiny_classifier.rows, problem=problem) for problem in tiny_classifier.LABELS},
}


class Material:
    """The paths that one combination needs. `write` makes those that an earlier combination has not made."""

    def __init__(self, root, combination):
        self.root = Path(root, "material")
        self.family = combination.family
        self.has_images = combination.family.startswith("vision_")
        self.is_classifier = combination.objective in CLASSIFIERS
        self.language_model_class = MultimodalLM if self.has_images else CausalLM
        self.module_class = SequenceClassifier if self.is_classifier else self.language_model_class
        self.kind = OBJECTIVES[combination.objective].rows
        # A stream equals cached rows only within their first epoch. Other runs cross an epoch's short last step.
        self.row_count = STEPS * STEP_ROWS if combination.reading.endswith("in_order") else 2 * STEP_ROWS + 1

        self.base = self.root / combination.family
        self.adapter_run = self.root / f"{combination.family}-{combination.adapter}"
        self.starts_from_adapter = combination.adapter.startswith("saved_")
        self.adapter_options = ADAPTERS[combination.adapter.removeprefix("saved_")]
        self.start = str(self.adapter_run / "model" if self.starts_from_adapter else self.base)
        self.teacher = str(self.root / f"{combination.family}-teacher" / "model")
        self.has_teacher = combination.objective in DISTILLATIONS

        rows_folder = self.root / f"{self.kind}-{self.row_count}-{'images' if self.has_images else 'text'}"
        self.train, self.val, self.replay = (str(rows_folder / f"{name}.jsonl") for name in ("train", "val", "earlier"))
        self.general = str(self.root / "general.jsonl")

    def write(self):
        self.root.mkdir(exist_ok=True)
        tiny.write_jsonl(self.general, tiny.rows(5, seed=7))
        if not Path(self.train).exists():
            Path(self.train).parent.mkdir()
            for seed, (path, count) in enumerate({self.train: self.row_count, self.val: 3, self.replay: 3}.items()):
                self._write_rows(Path(path), _ROWS[self.kind](count, seed=10 * seed))
        if not self.base.exists():
            FAMILIES[self.family](self.base)
        if self.starts_from_adapter:
            self._fit_once(self.adapter_run, **self.adapter_options)
        if self.has_teacher:
            self._fit_once(Path(self.teacher).parent)

    def _write_rows(self, path, rows):
        """Write the rows. For a vision model, two in three get an image, and some share theirs."""
        for index, row in enumerate(rows):
            if self.has_images and index % 3:
                image_path = path.with_name(f"{index % 4}.png")
                tiny_vision.image(index % 4).save(image_path)
                column = "prompt" if "prompt" in row else "text"
                row.update({"images": [image_path.name], column: "<image>" + row[column]})
        tiny.write_jsonl(path, rows)

    def _fit_once(self, folder, **options):
        if not folder.exists():
            options |= {"optim": {"lr": 1e-2}, "generation": {"max_new_tokens": 1}}
            module = self.language_model_class(str(self.base), **options)
            tiny.trainer(folder).fit(module, FineTuneData(self.general))
