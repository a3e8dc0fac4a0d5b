"""Saves and loads a run's state, sharded or not. Nothing else knows how a checkpoint lies on disk."""

import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from torch import Tensor

from lit_ft.checkpoints import checkpoint_file, parts
from lit_ft.checkpoints.checkpoint import Checkpoint
from lit_ft.common.console import log
from lit_ft.common.errors import first_line
from lit_ft.common.files import NoRoom, atomic, draft_of, publish, remove, writing
from lit_ft.parallel import Backend, Shard

ONE_FILE_BYTES = {"sharded": 2**28, "replicated": 2**32}
"""The most that rank 0 gathers into one file."""
Keep = Callable[[list[int]], Iterable[int | None]]
"""From the steps that are saved to those that are to stay."""


class Checkpointer:
    """The checkpoints of one run's folder. All ranks call each method together."""

    def __init__(self, folder: Path, backend: Backend) -> None:
        self.folder, self.backend = folder, backend
        self._writing: Future[bool] | None = None

    def save(self, step: int, state: dict[str, Any], keep: Keep) -> bool:
        """Write nested state, which may hold `Shard`s. A save that fails costs the run nothing but its checkpoint.

        Large state is copied to the host and written while training goes on. `wait` then says how that went.
        """
        self.wait()
        backend, path = self.backend, checkpoint_file.path_for(self.folder, step)
        index, shards = parts.without_shards(state, backend.shape)
        size = sum(backend.shape(one.parameter).numel() * one.values.itemsize for one in shards)
        if size <= ONE_FILE_BYTES["sharded" if backend.shard_count > 1 else "replicated"]:
            whole = backend.gather(state)
            return backend.on_rank_zero(self._finish, path, keep, lambda: checkpoint_file.write(path, whole))
        token = backend.on_rank_zero(self._begin, path)
        has_room = (
            2 * size / backend.shard_count * min(backend.local_ranks, backend.shard_count)
            < psutil.virtual_memory().available
        )
        sees, fits = map(
            all, zip(*backend.all_gather_object(((draft_of(path) / token).exists(), has_room), "save"), strict=True)
        )
        ranges = self._own_ranges(shards) if sees else self._gathered(shards)
        if not (sees and fits):
            return self._write_parts(path, token, index, ranges, keep)
        pool = ThreadPoolExecutor(1)
        self._writing = pool.submit(self._write_parts, path, token, index, iter(list(ranges)), keep)
        pool.shutdown(wait=False)
        return True

    def wait(self) -> bool:
        """Whether the last save in the background, if there was one, went well."""
        pending, self._writing = self._writing, None
        return pending is None or pending.result()

    def _own_ranges(self, shards: list[Shard]) -> Iterator[tuple[int, int, Tensor]]:
        for number, shard in enumerate(shards) if self.backend.rank < self.backend.shard_count else ():
            if shard.values.numel():
                yield number, self.backend.span(shard.parameter)[0], shard.values.to("cpu", copy=True)

    def _gathered(self, shards: list[Shard]) -> Iterator[tuple[int, int, Tensor]]:
        """For nodes that share no folder: rank 0 writes everything, a tensor at a time."""
        for number, shard in enumerate(shards):
            if (whole := self.backend.gather(shard)) is not None:
                yield number, 0, whole.clone()

    @staticmethod
    def _begin(path: Path) -> str:
        """Make the draft, with a file by which a rank can tell that it sees this very folder."""
        token = secrets.token_hex(8)
        with suppress(OSError):  # writing will fail too, and say why
            for stale in path.parent.glob(".*.partial"):
                remove(stale)
            draft_of(path).mkdir(parents=True)
            (draft_of(path) / token).touch()
        return token

    def _write_parts(
        self, path: Path, token: str, index: dict[str, Any], ranges: Iterator[tuple[int, int, Tensor]], keep: Keep
    ) -> bool:
        own: list[parts.Piece] | Exception
        try:
            with writing(path):
                own = parts.write(draft_of(path), self.backend.rank, ranges)
        except Exception as error:  # the other ranks must hear of it, whatever it is
            own = error
            for _ in ranges:  # they may be gathering with this one
                pass
        of_ranks = self.backend.all_gather_object(own, "save")

        def commit() -> None:
            if failure := next((one for one in of_ranks if isinstance(one, Exception)), None):
                raise failure if isinstance(failure, OSError) else OSError(first_line(failure))
            pieces = [tuple(piece) for one in of_ranks for piece in one]  # type: ignore[union-attr]
            index[checkpoint_file.KEY] |= {"version": checkpoint_file.VERSION, "pieces": pieces}
            checkpoint_file.write(draft_of(path) / checkpoint_file.INDEX, index)
            remove(draft_of(path) / token)
            publish(draft_of(path), path)

        return self.backend.all_gather_object(self.backend.rank == 0 and self._finish(path, keep, commit), "save")[0]

    def _finish(self, path: Path, keep: Keep, write: Callable[[], None]) -> bool:
        try:
            write()
        except (OSError, RuntimeError) as error:
            remove(draft_of(path))
            cause = error if isinstance(error, NoRoom) else f"Could not write {path}: {first_line(error)}."
            log.warning(f"{cause} Earlier checkpoints are untouched.")
            return False
        steps = checkpoint_file.saved_steps(self.folder)
        for step in set(steps) - set(keep(steps)):
            remove(checkpoint_file.path_for(self.folder, step))
        return True

    def newest(self, up_to: int) -> Checkpoint | None:
        self.settle()
        path = self.backend.on_rank_zero(checkpoint_file.newest_whole, self.folder, up_to)
        return None if path is None else Checkpoint.open(path)

    def steps(self) -> list[int]:
        self.settle()
        return self.backend.on_rank_zero(checkpoint_file.saved_steps, self.folder)

    def settle(self) -> None:
        """Wait, and leave the outcome for `wait`."""
        if self._writing is not None:
            self._writing.exception()

    def take_over(self, start: Checkpoint) -> None:
        """Link the checkpoints of another run's folder, up to the one that this run starts from."""
        other = start.path.parent.parent
        for step in checkpoint_file.saved_steps(other) if self.backend.rank == 0 else ():
            source, target = (checkpoint_file.path_for(folder, step) for folder in (other, self.folder))
            if step <= start.step and not target.exists():
                with atomic(target) as draft:
                    shutil.copytree(source, draft, copy_function=_link) if source.is_dir() else _link(source, draft)


def _link(source: Path | str, target: Path | str) -> None:
    try:
        Path(target).hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)
