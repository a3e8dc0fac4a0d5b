"""Fine-tuning of causal and multimodal language models on PyTorch Lightning."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from lit_ft.callbacks.drift import Drift
    from lit_ft.callbacks.early_stop import EarlyStopWithRestart
    from lit_ft.callbacks.ewc.callback import EWC
    from lit_ft.callbacks.lwf import LwF
    from lit_ft.callbacks.predictions import PredictionWriter
    from lit_ft.common.errors import UsageError
    from lit_ft.data.finetune import FineTuneData
    from lit_ft.data.protein.module import ProteinData
    from lit_ft.metrics.text import BoxAccuracy
    from lit_ft.modules.causal import CausalLM
    from lit_ft.modules.classifier import SequenceClassifier
    from lit_ft.modules.multimodal import MultimodalLM
    from lit_ft.objectives.distillation import Distill
    from lit_ft.objectives.grpo.objective import GRPO
    from lit_ft.objectives.objective import Objective
    from lit_ft.objectives.preference import DPO, KTO, ORPO, SimPO
    from lit_ft.objectives.recover import Recover
    from lit_ft.runs.sequence import run_sequence
    from lit_ft.training.checkpoints import Checkpoints

# The module that defines each public name. It is imported on first use, so `lit-ft --help` doesn't wait for torch.
_DEFINING_MODULES = {
    "BoxAccuracy": "metrics.text",
    "CausalLM": "modules.causal",
    "Checkpoints": "training.checkpoints",
    "Drift": "callbacks.drift",
    "DPO": "objectives.preference",
    "KTO": "objectives.preference",
    "ORPO": "objectives.preference",
    "SimPO": "objectives.preference",
    "Distill": "objectives.distillation",
    "Recover": "objectives.recover",
    "EarlyStopWithRestart": "callbacks.early_stop",
    "EWC": "callbacks.ewc.callback",
    "FineTuneData": "data.finetune",
    "GeneratedReplay": "callbacks.lwf",  # not for users, but the config of a sequence's task names it
    "GRPO": "objectives.grpo.objective",
    "LwF": "callbacks.lwf",
    "MultimodalLM": "modules.multimodal",
    "Objective": "objectives.objective",
    "PredictionWriter": "callbacks.predictions",
    "ProteinData": "data.protein.module",
    "SequenceClassifier": "modules.classifier",
    "UsageError": "common.errors",
    "run_sequence": "runs.sequence",
}
__all__ = [
    "DPO",
    "EWC",
    "GRPO",
    "KTO",
    "ORPO",
    "BoxAccuracy",
    "CausalLM",
    "Checkpoints",
    "Distill",
    "Drift",
    "EarlyStopWithRestart",
    "FineTuneData",
    "LwF",
    "MultimodalLM",
    "Objective",
    "PredictionWriter",
    "ProteinData",
    "Recover",
    "SequenceClassifier",
    "SimPO",
    "UsageError",
    "run_sequence",
]

# A script may build its Trainer before it uses any of our names. These two modules must be imported by then: the first
# notes which arguments a Trainer was given, and the second registers our strategies' names.
if "lightning" in sys.modules:
    importlib.import_module("lit_ft._compat.lightning.trainer")
    importlib.import_module("lit_ft.parallel")


def __getattr__(name: str) -> Any:
    """Import a public name from its module, on first use."""
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'lit_ft' has no attribute {name!r}")
    module = importlib.import_module(f"lit_ft.{_DEFINING_MODULES[name]}")
    return getattr(module, name)


def __dir__() -> list[str]:
    """List the public names, whether or not they have been imported yet."""
    return [*__all__, "__version__"]
