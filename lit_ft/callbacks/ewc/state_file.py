"""`ewc.safetensors`: `fisher/<parameter>` and `anchor/<parameter>` as whole fp32 tensors, under any strategy."""

import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from lit_ft.common.errors import UsageError, first_line
from lit_ft.common.files import NoRoom, atomic

NAME = "ewc.safetensors"
VERSION = 1
_KEY = "lit_ft_ewc"
_KINDS = ("fisher", "anchor")


def write(path: Path, shapes: Mapping[str, torch.Size], model: dict[str, Any], tensors: Iterator[Tensor]) -> None:
    """Takes each Fisher and then each anchor. safetensors' own writer would need them all at once."""
    header: dict[str, Any] = {"__metadata__": {_KEY: json.dumps({"version": VERSION, "model": model})}}
    end = 0
    for kind, (name, shape) in itertools.product(_KINDS, shapes.items()):
        header[f"{kind}/{name}"] = {
            "dtype": "F32",
            "shape": shape,
            "data_offsets": [end, end := end + 4 * shape.numel()],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    try:
        with atomic(path) as draft, draft.open("wb") as stream:
            stream.write(len(text).to_bytes(8, "little") + text)
            stream.writelines(tensor.float().contiguous().numpy().data for tensor in tensors)
    except NoRoom as error:
        raise UsageError(f"{error} Then ckpt_path=last finishes the run.") from None


class Stored:
    """A state file. It reads the header at once, and the tensors when asked."""

    def __init__(self, given: Path) -> None:
        given = given.expanduser()
        self.path = given / NAME if given.is_dir() else given
        try:
            with safe_open(self.path, "pt") as file:
                self._header = json.loads((file.metadata() or {})[_KEY])
        except (OSError, SafetensorError) as error:
            raise UsageError(f"EWC.state: can't read {self.path}: {first_line(error)}.") from None
        except (KeyError, ValueError):
            raise UsageError(f"EWC.state: {self.path} is not an EWC state. A run with EWC writes {NAME}.") from None
        if self._header["version"] > VERSION:
            raise UsageError(f"{self.path} has format version {self._header['version']}, from a newer lit-ft. Upgrade.")

    def check_model(self, now: dict[str, Any]) -> None:
        for name, then in self._header["model"].items():
            if name in now and now[name] != then:
                raise UsageError(
                    f"{self.path} does not fit: {name} has changed ({then} then, {now[name]} now). "
                    "Give the model/ folder of its run as model.pretrained."
                )

    def tensors(self) -> dict[str, dict[str, Tensor]]:
        """They are mapped, not loaded, so a rank reads only its own parts."""
        found = load_file(self.path).items()
        return {kind: {k.partition("/")[2]: v for k, v in found if k.startswith(f"{kind}/")} for kind in _KINDS}
