"""Saves and loads a run's state, sharded or not. No other package knows how a checkpoint lies on disk.

Small state is gathered on rank 0 and written as one file. Large state becomes a folder, to which each rank writes its
own shards. Either is written under a draft name and then renamed, so that a crash never leaves half a checkpoint.

A `Shard` is this rank's part of a parameter-shaped tensor, such as a weight or an optimizer moment. A folder's `index`
is the state without the shards' values. Its `marker` is a file by which ranks tell that they see the same draft folder.
"""

import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
from lightning_utilities import apply_to_collection
from torch import Tensor

from lit_ft.checkpoints import checkpoint_file, parts, plugin
from lit_ft.checkpoints.checkpoint import Checkpoint
from lit_ft.checkpoints.parts import NestedState, Piece, TensorRange
from lit_ft.common.console import log
from lit_ft.common.errors import first_line
from lit_ft.common.files import DiskFullError, atomic, draft_path, publish, remove, reporting_full_disk
from lit_ft.parallel import Backend, Shard

ONE_FILE_BYTES = {"sharded": 2**28, "replicated": 2**32}
"""The largest state that rank 0 gathers into one file, by whether the strategy shards that state."""
_HOST_MEMORY_MARGIN = 2
"""A save runs in the background only if the host has this many times the memory that its copies take."""
_CHANNEL = "save"
"""The name of the channel on which ranks talk during a save, so that a background save can overlap with training."""

KeepRule = Callable[[list[int]], Iterable[int | None]]
"""Given the steps that have a checkpoint, returns those whose checkpoints are not to be deleted."""


class Checkpointer:
    """The writer and reader of the checkpoints in one run's folder. All ranks call each method together."""

    def __init__(self, folder: Path, backend: Backend) -> None:
        self.folder = folder
        self.backend = backend
        self.plugin = plugin.plugin_of(backend)
        """The user's `CheckpointIO`, which gets a copy of each checkpoint that is one file."""
        self._background_save: Future[bool] | None = None

    def save(self, step: int, state: NestedState, keep: KeepRule, prefers_one_file: bool = False) -> bool:
        """Write nested state, which may hold `Shard`s, and then delete the checkpoints that `keep` leaves out.

        A save that fails is a warning, and costs the run nothing but that checkpoint. Large state is copied to the host
        and written while training goes on, as is all state under `AsyncCheckpointIO`. With `prefers_one_file`, large
        state is one file too, unless it is sharded.

        Returns:
            False if the save has failed. For a save in the background it is True, and `wait` gives the outcome.
        """
        self.wait()
        backend = self.backend
        path = checkpoint_file.path_for(self.folder, step)
        index, shards = parts.extract_shards(state, backend.shape)

        total_bytes = sum(backend.shape(shard.parameter).numel() * shard.values.itemsize for shard in shards)
        is_sharded = backend.shard_count > 1
        is_large = total_bytes > ONE_FILE_BYTES["sharded" if is_sharded else "replicated"]
        if is_large and (is_sharded or not prefers_one_file):
            return self._save_as_folder(path, index, shards, total_bytes, keep)

        whole_state = backend.gather(state)
        if not plugin.is_async(backend):
            return backend.on_rank_zero(self._write_file, path, whole_state, keep)

        # The copy is made before the next step changes the weights, which a gathered tensor may be a view of.
        state_copy = apply_to_collection(whole_state, Tensor, Tensor.clone)
        backend.all_gather_object(None, _CHANNEL)  # only the main thread may open the channel
        self._start_in_background(partial(self._write_file_for_all_ranks, path, state_copy, keep))
        return True

    def _write_file(self, path: Path, state: NestedState, keep: KeepRule) -> bool:
        """On rank 0, write a checkpoint that is one file, hand it to any plugin, and return whether it was written."""

        def write() -> None:
            checkpoint_file.write(path, state)
            if self.plugin is not None:
                plugin.save(self.plugin, path, state)

        return self._write_and_prune(path, keep, write)

    def _write_file_for_all_ranks(self, path: Path, state: NestedState, keep: KeepRule) -> bool:
        """Have rank 0 write a checkpoint that is one file, and return its outcome. This may run in the background."""
        succeeded = self.backend.rank == 0 and self._write_file(path, state, keep)
        return self.backend.all_gather_object(succeeded, _CHANNEL)[0]

    def _start_in_background(self, save: Callable[[], bool]) -> None:
        """Run a save on a thread of its own. `wait` gives its outcome."""
        pool = ThreadPoolExecutor(1)
        self._background_save = pool.submit(save)
        pool.shutdown(wait=False)

    @property
    def has_pending_save(self) -> bool:
        """Whether a save has been started in the background, and not waited for."""
        return self._background_save is not None

    def _save_as_folder(
        self, path: Path, index: NestedState, shards: list[Shard], total_bytes: int, keep: KeepRule
    ) -> bool:
        """Save large state as a folder, in the background if all ranks see that folder and have the memory."""
        marker = self.backend.on_rank_zero(_create_draft_folder, path)
        has_memory = self._has_host_memory_for(total_bytes)
        sees_draft = (draft_path(path) / marker).exists()
        reports = self.backend.all_gather_object((sees_draft, has_memory), _CHANNEL)
        all_see_draft = all(sees_draft for sees_draft, _ in reports)
        all_have_memory = all(has_memory for _, has_memory in reports)

        ranges = self._local_ranges(shards) if all_see_draft else self._gathered_ranges(shards)
        if not (all_see_draft and all_have_memory):
            return self._write_folder(path, marker, index, ranges, keep)

        host_copies = list(ranges)  # made before the next step changes the weights
        self._start_in_background(partial(self._write_folder, path, marker, index, iter(host_copies), keep))
        return True

    def _has_host_memory_for(self, total_bytes: int) -> bool:
        """Return whether this node's RAM can hold its ranks' shards of a state of this size."""
        bytes_per_rank = total_bytes / self.backend.shard_count
        writing_ranks = min(self.backend.local_ranks, self.backend.shard_count)
        return _HOST_MEMORY_MARGIN * bytes_per_rank * writing_ranks < psutil.virtual_memory().available

    def _local_ranges(self, shards: list[Shard]) -> Iterator[TensorRange]:
        """Yield CPU copies of the shards that this rank must write. Of replicated state, rank 0 writes everything."""
        if self.backend.rank >= self.backend.shard_count:
            return
        for number, shard in enumerate(shards):
            if shard.values.numel():
                start, _ = self.backend.shard_span(shard.parameter)
                yield TensorRange(number, start, shard.values.to("cpu", copy=True))

    def _gathered_ranges(self, shards: list[Shard]) -> Iterator[TensorRange]:
        """Yield whole tensors on rank 0, one at a time, for nodes that share no folder. All ranks must iterate."""
        for number, shard in enumerate(shards):
            whole = self.backend.gather(shard)
            if whole is not None:
                yield TensorRange(number, 0, whole.clone())

    def _write_folder(
        self, path: Path, marker: str, index: NestedState, ranges: Iterator[TensorRange], keep: KeepRule
    ) -> bool:
        """Write this rank's ranges to the draft, have rank 0 complete the checkpoint, and return whether it could."""
        outcome: list[Piece] | Exception
        try:
            with reporting_full_disk(path):
                outcome = parts.write(draft_path(path), self.backend.rank, ranges)
        except Exception as error:  # the other ranks must hear of it, whatever it is
            outcome = error
            for _ in ranges:  # the other ranks may be waiting to gather these with this one
                pass
        outcomes = self.backend.all_gather_object(outcome, _CHANNEL)

        succeeded = False
        if self.backend.rank == 0:
            succeeded = self._write_and_prune(path, keep, partial(_commit_folder, path, marker, index, outcomes))
        return self.backend.all_gather_object(succeeded, _CHANNEL)[0]

    def _write_and_prune(self, path: Path, keep: KeepRule, write: Callable[[], None]) -> bool:
        """On rank 0, call `write` and return whether it succeeded. Only then are old checkpoints deleted."""
        try:
            write()
        except (OSError, RuntimeError) as error:
            remove(draft_path(path))
            cause = error if isinstance(error, DiskFullError) else f"Could not write {path}: {first_line(error)}."
            log.warning(f"{cause} Earlier checkpoints are untouched.")
            return False

        steps = checkpoint_file.saved_steps(self.folder)
        for step in set(steps) - set(keep(steps)):
            old_path = checkpoint_file.path_for(self.folder, step)
            if self.plugin is not None and old_path.is_file():
                plugin.remove(self.plugin, old_path)
            remove(old_path)
        return True

    def wait(self) -> bool:
        """Wait for the save in the background, and return whether it succeeded. With none pending, return True."""
        pending = self._background_save
        self._background_save = None
        return pending is None or pending.result()

    def finish_pending_save(self) -> None:
        """Wait for the save in the background, if there is one, but leave its outcome for `wait` to report."""
        if self._background_save is not None:
            self._background_save.exception()  # this blocks as `result` does, but raises nothing

    def open_newest(self, up_to: int) -> Checkpoint | None:
        """Open the newest undamaged checkpoint at or before the step `up_to`, if there is one."""
        self.finish_pending_save()
        path = self.backend.on_rank_zero(checkpoint_file.newest_intact, self.folder, up_to)
        return None if path is None else Checkpoint.open(path)

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, in ascending order, as rank 0 sees them."""
        self.finish_pending_save()
        return self.backend.on_rank_zero(checkpoint_file.saved_steps, self.folder)

    def link_earlier_checkpoints(self, start: Checkpoint) -> None:
        """Link another run's checkpoints into this run's folder, up to `start`, from which this run resumes.

        A run that resumes in a new folder can then still go back to an earlier step, such as its best.
        """
        if self.backend.rank != 0:
            return
        other_run = start.path.parent.parent
        for step in checkpoint_file.saved_steps(other_run):
            source = checkpoint_file.path_for(other_run, step)
            target = checkpoint_file.path_for(self.folder, step)
            if step > start.step or target.exists():
                continue
            with atomic(target) as draft:
                if source.is_dir():
                    shutil.copytree(source, draft, copy_function=_link_or_copy)
                else:
                    _link_or_copy(source, draft)


def _create_draft_folder(path: Path) -> str:
    """Replace stale drafts with an empty draft folder for `path`, and return the name of a marker file in it.

    The name is random, so a rank that finds the marker knows that it sees this very folder.
    """
    marker = secrets.token_hex(8)
    with suppress(OSError):  # writing will fail too, and say why
        for stale_draft in path.parent.glob(".*.partial"):
            remove(stale_draft)
        draft_path(path).mkdir(parents=True)
        (draft_path(path) / marker).touch()
    return marker


def _commit_folder(path: Path, marker: str, index: NestedState, outcomes: list[list[Piece] | Exception]) -> None:
    """Write the index, which lists every rank's pieces, and rename the draft folder to `path`.

    `outcomes` has each rank's pieces or its error. The first error is raised as an `OSError`, before anything is done.
    """
    pieces: list[tuple[object, ...]] = []
    for outcome in outcomes:
        if isinstance(outcome, OSError):
            raise outcome
        if isinstance(outcome, Exception):
            raise OSError(first_line(outcome))
        pieces += [tuple(piece) for piece in outcome]  # plain tuples load without running code

    draft = draft_path(path)
    index[checkpoint_file.METADATA_KEY] |= {"version": checkpoint_file.VERSION, "pieces": pieces}
    checkpoint_file.write(draft / checkpoint_file.INDEX, index)
    remove(draft / marker)
    publish(draft, path)


def _link_or_copy(source: Path | str, target: Path | str) -> None:
    """Hard-link a file, or copy it where the file system can't."""
    try:
        Path(target).hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)
