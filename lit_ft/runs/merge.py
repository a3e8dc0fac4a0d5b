"""Combining adapters or fine-tunes of one base model, in one process and one block at a time.

What is combined is each model's *change*: its weights, with any adapter added in, minus the base's (Ilharco et al.,
2023). The result is the base plus the combined change, as a whole model. Adding up adapters' two matrices instead would
multiply one adapter's `B` by another's `A`.
"""

import math
import shutil
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import yaml
from peft.utils import merge_utils
from torch import Tensor
from tqdm.auto import tqdm

from lit_ft.checkpoints import provenance
from lit_ft.checkpoints.record import VERSION, RunRecord
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.compute.engine import Engine
from lit_ft.generation.generate import generation_settings
from lit_ft.models.classifier.source import is_exported_classifier
from lit_ft.models.loaded import LoadedModel
from lit_ft.models.merging import merged_weights
from lit_ft.models.spec import ModelSpec, Purpose
from lit_ft.models.structure import blocks_of
from lit_ft.modules import reloading
from lit_ft.modules.causal import CausalLM
from lit_ft.modules.multimodal import MultimodalLM
from lit_ft.parallel import backend_for
from lit_ft.reporting.card import Trained, model_card
from lit_ft.reporting.history import History
from lit_ft.training.export import FILE_BYTES, Chunks, write_folder

METHODS = ("linear", "ties", "dare")
_DEFAULT_DENSITY = 0.5
_GENERATION_CONFIG = "generation_config.json"
_PROGRESS_DELAY_SECONDS = 2


@dataclass
class MergeOptions:
    """How changes are combined.

    Attributes:
        method: `linear` adds them up. `ties` keeps each one's largest values, and averages those that agree in sign
            (Yadav et al., 2023). `dare` keeps random values, scales them up and adds them (Yu et al., 2024).
        weights: The factor of each change.
        density: The share of values that `ties` and `dare` keep.
        seed: Decides which values `dare` keeps.
    """

    method: str
    weights: list[float]
    density: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.method == "linear" and self.density is not None:
            raise UsageError("--density is for --method ties or dare.")
        if self.method != "linear" and self.density is None:
            self.density = _DEFAULT_DENSITY
        if self.density is not None and not 0 < self.density <= 1:
            raise UsageError(f"--density must be above 0 and at most 1, not {self.density}.")
        if not all(map(math.isfinite, self.weights)):
            raise UsageError("--weights must be numbers.")

    def combine(self, name: str, changes: list[Tensor]) -> Tensor:
        """Return the combination of some changes to the weight of this name."""
        weights = torch.tensor(self.weights)
        if self.method == "linear":
            return merge_utils.task_arithmetic(changes, weights)
        if self.method == "ties":
            return merge_utils.ties(changes, weights, self.density)
        with torch.random.fork_rng([]):
            torch.manual_seed(zlib.crc32(f"{self.seed} {name}".encode()))
            return merge_utils.dare_linear(changes, weights, self.density)


def write_merge(
    names: Sequence[str],
    base_name: str | None,
    options: MergeOptions,
    folder: Path,
    dtype: torch.dtype,
    trust: Mapping[str, Any],
) -> None:
    """Write the merge of some models to a folder, with a model card that has the history of each.

    Args:
        names: The models: runs' folders, models' folders or Hub ids.
        base_name: Their base. By default it is the one that they record.
        options: How they are combined.
        folder: Where to write.
        dtype: The type of the written weights.
        trust: The options `trust_remote_code` and `allow_pickle`.
    """
    if len(names) < 2:
        raise UsageError("Name two models or more, and then the folder to write.")
    if len(options.weights) != len(names):
        raise UsageError(f"--weights needs a number for each model, {len(names)} in all.")

    specs = [_spec_of(name, trust) for name in names]
    records = [provenance.record_of(spec.source) or RunRecord() for spec in specs]
    base = _spec_of(base_name, trust) if base_name else _recorded_base(specs, records, trust)
    _check_one_base(specs, records, base, is_named=base_name is not None)
    leader = _model_to_follow(specs, base)

    # The result has the base's config and layout, with the tokenizer that the models were trained with.
    with_tokenizer = replace(base.preprocessor.options, chat_template=_template_text(leader))
    base = replace(base, preprocessor=replace(base.preprocessor, options=with_tokenizer))
    backend = backend_for(None)
    base_model, *models = (Engine.build(spec, backend, Purpose.EXPORT).loaded for spec in (base, *specs))
    chunks = _merged_chunks(base_model, models, options, dtype)
    write_folder(folder, base_model, chunks, None, generation_settings(None), FILE_BYTES)
    if (settings := _generation_config_file(leader)) is not None:
        shutil.copyfile(settings, folder / settings.name)

    record = _record_of_merge(base, records, options)
    facts = {name: value for name, value in vars(options).items() if name != "seed" or options.method == "dare"}
    card = model_card(base, False, leader.tokenizer.chat_template, Trained(record, History(), [], facts, {}))
    (folder / "README.md").write_text(card, encoding="utf-8")
    record.write(folder)


def _spec_of(name: str, trust: Mapping[str, Any], revision: str | None = None) -> ModelSpec:
    """Return the spec of a model, on the base that it was trained on if it is an adapter."""
    spec = CausalLM(name, revision=revision, **trust).spec
    if is_exported_classifier(spec.source):
        raise UsageError(f"{name} is a classifier, whose head the base lacks. Train its tasks with `lit-ft sequence`.")
    if spec.source.quantized_by:
        raise UsageError(f"{name} is stored quantized, so nothing can be added to its weights. Name its original.")
    if Path(spec.source.name, "processor_config.json").is_file():
        spec = MultimodalLM(name, revision=revision, **trust).spec
    return reloading.at_trained_commits(spec)


def _recorded_base(specs: Sequence[ModelSpec], records: Sequence[RunRecord], trust: Mapping[str, Any]) -> ModelSpec:
    """Return the base of the first model that says which that is."""
    for spec, record in zip(specs, records, strict=True):
        source = spec.source
        if source.adapter is not None:
            return _spec_of(source.base[0], trust, source.commit)
        if record.base:
            return _spec_of(record.base, trust, record.commit)
        # An export doesn't name a local base, but the config of its run does.
        with suppress(OSError, KeyError, TypeError, yaml.YAMLError):
            config = yaml.safe_load((Path(source.name).parent / "config.yaml").read_bytes())
            if Path(name := config["model"]["init_args"]["pretrained"]).is_dir():
                return _spec_of(name, trust)
    raise UsageError("The models don't say which base they were trained from. Name it with --base.")


def _check_one_base(specs: Sequence[ModelSpec], records: Sequence[RunRecord], base: ModelSpec, is_named: bool) -> None:
    """Refuse a model that was trained from other weights than the base's, unless the user has named that base."""
    if base.source.adapter is not None:
        raise UsageError(f"The base {base.source.name} is an adapter. Merge it first, with `lit-ft export --merge`.")
    for spec, record in zip(specs, records, strict=True):
        source = spec.source
        digest = source.base_digest if source.adapter is not None else record.base_digest
        if digest not in (None, base.source.base_digest) and not is_named:
            raise UsageError(
                f"{source.name} was not trained from {base.source.name}, and a merge needs one base. "
                "If all the models descend from one, name it with --base."
            )
        if record.quantize or record.config:
            option = f"model.quantize={record.quantize}" if record.quantize else f"model.config={record.config}"
            log.warning(f"{source.name} was trained with {option}, and is merged into the base without that.")


def _model_to_follow(specs: Sequence[ModelSpec], base: ModelSpec) -> ModelSpec:
    """Return the model whose chat template and generation settings the merge takes, and refuse models that clash."""
    for spec in specs:
        if spec.tokenizer.get_vocab() != base.tokenizer.get_vocab():
            raise UsageError(f"{spec.source.name} has other tokens than its base, so their embeddings don't match.")

    leader = next((spec for spec in specs if spec.tokenizer.chat_template), specs[0])
    for spec in specs:
        if spec.tokenizer.chat_template not in (None, leader.tokenizer.chat_template):
            raise UsageError(f"{leader.source.name} and {spec.source.name} have different chat templates.")
    return leader


def _template_text(spec: ModelSpec) -> str | None:
    """Return a model's chat template, unless it has none or several, which are then the base's."""
    template = spec.tokenizer.chat_template
    return template if isinstance(template, str) else None


def _generation_config_file(spec: ModelSpec) -> Path | None:
    """Return the file with the stop tokens and the decoding settings that a model was exported with."""
    source = spec.source
    if source.adapter is None:
        return source.file(_GENERATION_CONFIG)
    source.fetch_adapter_file(_GENERATION_CONFIG)
    return path if (path := source.adapter / _GENERATION_CONFIG).exists() else None


def _merged_chunks(
    base: LoadedModel, models: Sequence[LoadedModel], options: MergeOptions, dtype: torch.dtype
) -> Chunks:
    """Yield the merged weights by name: each block's, and then all the others."""
    chunks = zip(*map(_whole_weights, (base, *models)), strict=True)
    blocks = len(blocks_of(base.model))
    for base_chunk, *model_chunks in tqdm(chunks, "Merging", blocks + 1, leave=False, delay=_PROGRESS_DELAY_SECONDS):
        for model, chunk in zip(models, model_chunks, strict=True):
            for name in base_chunk.keys() | chunk.keys():
                if name not in chunk or name not in base_chunk or chunk[name].shape != base_chunk[name].shape:
                    raise UsageError(f"{model.spec.source.name} doesn't match its base in the weight {name}.")

        merged = {}
        for name, weight in base_chunk.items():
            changes = [chunk[name].float() - weight.float() for chunk in model_chunks]
            is_changed = any(change.any() for change in changes)
            merged[name] = (weight.float() + options.combine(name, changes) if is_changed else weight).to(dtype)
        yield merged


def _whole_weights(loaded: LoadedModel) -> Iterator[dict[str, Tensor]]:
    """Yield a model's weights with any adapter added in: each block's, and then all the others."""
    if loaded.adapter is not None:
        yield from merged_weights(loaded.adapter)
        return
    remaining = {parameter: name for name, parameter in loaded.model.named_parameters()}
    for module in (*blocks_of(loaded.model), loaded.model):
        yield {remaining.pop(weight): weight.detach() for weight in module.parameters() if weight in remaining}


def _record_of_merge(base: ModelSpec, records: Sequence[RunRecord], options: MergeOptions) -> RunRecord:
    """Return the merge's record, whose one stage has the training of each model."""
    source = base.source
    return RunRecord(
        version=VERSION,
        base=source.name,
        commit=source.commit,
        base_digest=source.base_digest,
        origin=provenance.origin_of(source),
        objective=f"{options.method} merge",
        objective_settings=dict(vars(options)),
        stages_in_memory=[],
        earlier_training=[],
        merged=[record.training for record in records],
    )
