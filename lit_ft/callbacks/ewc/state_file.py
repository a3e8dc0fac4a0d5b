"""The file `ewc.safetensors`, which carries EWC's Fisher and anchor from one task to the next.

EWC (Elastic Weight Consolidation) holds weights near their old values, the anchor, in proportion to how much each
mattered, the Fisher.

The file holds `fisher/<parameter>` and `anchor/<parameter>` as unsharded fp32 tensors, so it opens under any strategy.
"""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from lit_ft.common.errors import UsageError, first_line
from lit_ft.common.files import DiskFullError, atomic

NAME = "ewc.safetensors"
VERSION = 1
CLASSES = "classes"
"""The key of a classifier's outputs among the model's options in the file."""
_METADATA_KEY = "lit_ft_ewc"
_KINDS = ("fisher", "anchor")
_HEADER_ALIGNMENT = 8
_HEADER_LENGTH_BYTES = 8


def write(
    path: Path, shapes: Mapping[str, torch.Size], model_identity: Mapping[str, object], tensors: Iterator[Tensor]
) -> None:
    """Write a state file one tensor at a time, where safetensors' own writer would need them all at once.

    Args:
        path: The file to write.
        shapes: The unsharded shape of each trained parameter, by name.
        model_identity: The model options, by name, that a later run must have too in order to use the file.
        tensors: Every parameter's Fisher and then every parameter's anchor, both in the order of `shapes`.
    """
    header = _encode_header(shapes, model_identity)
    try:
        with atomic(path) as draft, draft.open("wb") as file:
            file.write(header)
            file.writelines(tensor.float().contiguous().numpy().data for tensor in tensors)
    except DiskFullError as error:
        raise UsageError(f"{error} Then ckpt_path=last finishes the run.") from None


def _encode_header(shapes: Mapping[str, torch.Size], model_identity: Mapping[str, object]) -> bytes:
    """Return the start of a safetensors file: a length, then JSON that says where each tensor's bytes will lie."""
    metadata = json.dumps({"version": VERSION, "model": model_identity})
    header: dict[str, object] = {"__metadata__": {_METADATA_KEY: metadata}}
    start = 0
    for kind, (name, shape) in itertools.product(_KINDS, shapes.items()):
        end = start + torch.float32.itemsize * shape.numel()
        header[f"{kind}/{name}"] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
        start = end

    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % _HEADER_ALIGNMENT)
    return len(encoded).to_bytes(_HEADER_LENGTH_BYTES, "little") + encoded


class EWCStateFile:
    """An existing state file, whose metadata is read at once and whose tensors are read on request.

    Args:
        path: The file, or the folder of the run that wrote it.
    """

    def __init__(self, path: Path) -> None:
        path = path.expanduser()
        self.path = path / NAME if path.is_dir() else path
        try:
            with safe_open(self.path, "pt") as file:
                self._metadata = json.loads((file.metadata() or {})[_METADATA_KEY])
        except (OSError, SafetensorError) as error:
            raise UsageError(f"EWC.state: can't read {self.path}: {first_line(error)}.") from None
        except (KeyError, ValueError):
            raise UsageError(f"EWC.state: {self.path} is not an EWC state. A run with EWC writes {NAME}.") from None

        version = self._metadata["version"]
        if version > VERSION:
            raise UsageError(f"{self.path} has format version {version}, from a newer lit-ft. Upgrade.")

    def check_model(self, model_identity: Mapping[str, object]) -> None:
        """Refuse a model whose options differ from those that the file was written with."""
        for option, saved_value in self._metadata["model"].items():
            if option in model_identity and model_identity[option] != saved_value:
                change = f"{option} has changed ({saved_value} then, {model_identity[option]} now)"
                raise UsageError(
                    f"{self.path} does not fit: {change}. Give the model/ folder of its run as model.pretrained."
                )

    def check_classes(self, labels: Sequence[str]) -> None:
        """Refuse a classifier whose outputs don't begin with those that the file was written for."""
        stored = self._metadata["model"].get(CLASSES, [])
        if list(labels[: len(stored)]) != stored:
            raise UsageError(
                f"{self.path} does not fit: it was written for other outputs, the first of which is {stored[0]}. "
                "Give the model/ folder of its run as model.pretrained, and keep its classes first in model.labels."
            )

    def load_tensors(self) -> dict[str, dict[str, Tensor]]:
        """Return the unsharded tensors by parameter name, under the keys `fisher` and `anchor`.

        They are memory-mapped, so a rank reads only its own shards from the disk.
        """
        tensors: dict[str, dict[str, Tensor]] = {kind: {} for kind in _KINDS}
        for key, tensor in load_file(self.path).items():
            kind, slash, name = key.partition("/")
            if slash and kind in tensors:
                tensors[kind][name] = tensor
        return tensors
