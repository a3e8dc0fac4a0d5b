"""Encodes a few prompts as `predict` does, but in memory, so that nothing is written to the cache.

This serves prompts that are passed directly, as to `model.generate`, rather than through a data option.
"""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from lit_ft.data.encoding.encode import Encoder
from lit_ft.data.encoding.prepare import DatasetEncoder
from lit_ft.data.encoding.store import EncodedSet
from lit_ft.data.io.sources import Source, find_sources
from lit_ft.data.sets import SequenceSet, Summary
from lit_ft.processing.inputs import InputSpec

_NO_LENGTH_LIMIT = 2**31 - 1
_NO_FOLDER = Path()


def encode_prompts(rows: Sequence[Mapping[str, object]], spec: InputSpec, raw_prompts: bool) -> SequenceSet:
    """Return rows of any format as a set of tokenized prompts. A row that is broken or too long is refused.

    With `raw_prompts`, a prompt that is a plain text skips the chat template.
    """
    max_length = spec.context_length or _NO_LENGTH_LIMIT
    encoder = Encoder(spec, max_length, window=max_length, long_rows="error", raw_prompts=raw_prompts)
    dataset_encoder = _InMemoryEncoder(encoder, columns={}, skip_bad_rows=False, prompts_only=True, row_kind=spec.rows)
    [source] = find_sources({"prompts": rows}, "predict")
    return dataset_encoder.load(source, _NO_FOLDER)


class _InMemoryEncoder(DatasetEncoder):
    """A `DatasetEncoder` whose `load` neither reads nor writes the cache that it is given."""

    def _load_through_cache(self, source: Source, cache: Path) -> EncodedSet:
        """Encode a source into memory. `cache` is unused, and is there to match the base class."""
        vision = self.encoder.vision
        summary = Summary(placeholder=vision.placeholder if vision else None)
        record_batches = list(self._encode_source(source, summary, image_stamps={}))
        return _InMemorySet(source.name, record_batches, summary)


class _InMemorySet(EncodedSet):
    """An `EncodedSet` that holds its records itself, not in a file. It can't be pickled for a worker process."""

    def __init__(self, name: str, record_batches: list[pa.RecordBatch], summary: Summary) -> None:
        self._batches = record_batches
        self._batch_starts = list(itertools.accumulate(map(len, record_batches), initial=0))

        row_indices = self._whole_column("row")
        lengths = self._whole_column("length")
        trained_tokens = self._whole_column("trained")
        has_prompt = np.ones(len(row_indices), dtype=bool)
        SequenceSet.__init__(self, name, summary, row_indices, lengths, trained_tokens, has_prompt)
