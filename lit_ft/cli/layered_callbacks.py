"""Keeps `trainer.callbacks` from losing a guard when several configs and flags set it.

To the parser, each of them replaces the list. So a hidden flag is put around each, whose action sees the list before
and after that layer, and puts back what must stay.
"""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Callback

from lit_ft.cli.config_files import CONFIG_FLAGS, is_recipe
from lit_ft.common.options import as_list
from lit_ft.optim.lookup import import_class
from lit_ft.training.extension import Extension

FLAG = "--callback_layer"
_KEY = "trainer.callbacks"
_LAYER_FLAGS = (*CONFIG_FLAGS, "--trainer", f"--{_KEY}")


class LayeredCallbacks(argparse.Action):
    """The action of the hidden flag, whose value says what stood before it: `recipe`, `other`, or no layer.

    A recipe adds its callbacks to the earlier ones, and a later layer doesn't drop them. There are two exceptions: a
    callback of the same class takes the earlier one's place, and an empty list removes all. Among the user's own files
    and flags a later list replaces an earlier one, with a warning if one of lit-ft's callbacks is lost.

    Attributes:
        warnings: What the latest command line has lost, as sentences.
    """

    def __init__(self, option_strings: Sequence[str], **_: object) -> None:
        super().__init__(option_strings, argparse.SUPPRESS, default=argparse.SUPPRESS, help=argparse.SUPPRESS)
        self.warnings: list[str] = []
        self._earlier: list[Namespace] = []
        self._recipe_classes: set[type[Callback]] = set()

    def mark_layers(self, arguments: list[str]) -> list[str]:
        """Start on a command line, and return it with the hidden flag before and after each layer."""
        self.warnings = []
        self._recipe_classes = set()
        return list(_with_flags(arguments))

    def __call__(self, parser: object, config: Any, layer: object, option_string: str | None = None) -> None:
        """Note the callbacks before a layer, or after it put back those that it must not drop."""
        entries = as_list(config.get(_KEY))
        if layer == "start":
            self._earlier = [entry.clone() for entry in entries]
        elif entries and entries != self._earlier:
            self._merge(config, entries, from_recipe=layer == "recipe")
        elif not entries:
            self._recipe_classes = set()
            if config.get(_KEY) is None:  # unlike an empty list, this is what a printed config has by default
                for earlier in self._earlier:
                    self._warn_of_loss(callback_class(earlier))

    def _merge(self, config: Namespace, entries: list[Namespace], from_recipe: bool) -> None:
        """Put the earlier callbacks that must stay in front of `entries`, which are what a layer has left."""
        kept = []
        for earlier in self._earlier:
            if earlier in entries:
                continue
            cls = callback_class(earlier)
            if is_replaced_by(cls, entries):
                if from_recipe:
                    self.warnings.append(f"A recipe's {cls.__name__} takes the place of the one that was set before.")
            elif from_recipe or cls in self._recipe_classes:
                kept.append(earlier)
            else:
                self._warn_of_loss(cls)

        if from_recipe:
            self._recipe_classes |= {callback_class(entry) for entry in entries if entry not in self._earlier}
        if kept:
            config[_KEY] = [*kept, *entries]

    def _warn_of_loss(self, cls: type[Callback]) -> None:
        """Note that a layer has dropped a callback of this class, if it is one of lit-ft's."""
        if issubclass(cls, Extension):
            self.warnings.append(
                f"{cls.__name__} is left out, because a later {_KEY} replaces the list. "
                f"To add to the list, write `callbacks+:` in a file, or --{_KEY}+."
            )


def _with_flags(arguments: list[str]) -> Iterator[str]:
    """Yield the arguments, with the hidden flag around each that may replace the callbacks."""
    remaining = iter(arguments)
    for argument in remaining:
        flag, equals_sign, value = argument.partition("=")
        if flag not in _LAYER_FLAGS:
            yield argument
            continue

        yield f"{FLAG}=start"
        yield argument
        if not equals_sign:
            value = next(remaining, "")
            yield from filter(None, [value])
        yield f"{FLAG}={'recipe' if flag in CONFIG_FLAGS and is_recipe(value) else 'other'}"


def is_replaced_by(cls: type[Callback], entries: Sequence[Namespace]) -> bool:
    """Return whether one of the entries takes the place of a callback of `cls`, as its class, a subclass or a base."""
    return any(issubclass(new, cls) or issubclass(cls, new) for new in map(callback_class, entries))


def callback_class(entry: Namespace | Mapping[str, str]) -> type[Callback]:
    """Import the class that an entry of `trainer.callbacks` names."""
    return import_class(_KEY, entry["class_path"], Callback)
