"""A teacher that the user names: finding it, loading it beside the student, and checking that it can teach."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager

from torch import nn

from lit_ft.common.batch import Batch
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.compute.engine import Engine
from lit_ft.compute.frozen import OwnBase, SeparateModel
from lit_ft.compute.network import Network, Route
from lit_ft.compute.output import ModelOutput
from lit_ft.models.own_base import is_own_base
from lit_ft.models.source import ModelSource
from lit_ft.models.spec import ModelSpec, Preprocessor
from lit_ft.models.structure import embeddings_of
from lit_ft.models.vocabulary import TokenizerOptions

_MAX_POSITION_OFFSET = 2  # some tables of positions begin with rows that are never used


class Teacher:
    """A frozen model with the student's tokenizer.

    Args:
        name: A Hub id, a model folder or an adapter folder.
        option: The option that names it, such as `Distill.teacher`, for messages.
        quantize: How its weights are held, as in `model.quantize`.
        revision: A branch, tag or commit on the Hub.
    """

    def __init__(self, name: str, option: str, quantize: str | None = None, revision: str | None = None) -> None:
        self.name = name
        self._option = option
        self._quantize = quantize
        self._revision = revision
        self._spec: ModelSpec | None = None
        self._model: SeparateModel | OwnBase | None = None

    def is_of(self, name: str, quantize: str | None, revision: str | None) -> bool:
        """Return whether these arguments describe this teacher."""
        return (name, quantize, revision) == (self.name, self._quantize, self._revision)

    def spec_beside(self, student: ModelSpec) -> ModelSpec:
        """Return the teacher's spec, and refuse a student that it can't teach. This loads no weights."""
        if self._spec is not None:
            pinned_spec = self._spec.at_commits(student.teacher_commits)
            if pinned_spec.source.commits == self._spec.source.commits:
                return self._spec
            self._model = None  # a run of an older teacher resumes

        objective = self._option.partition(".")[0]
        if student.vision is not None:
            raise UsageError(f"{objective}'s teacher reads no images. Train on its predictions instead.")
        source = ModelSource(
            self.name,
            overrides={},
            revision=self._revision,
            trust_remote_code=student.source.trust_remote_code,
            allow_pickle=student.source.allow_pickle,
            option=self._option,
            pinned_commits=student.teacher_commits,
        )
        spec = ModelSpec(Preprocessor(source, TokenizerOptions(None, {}, None, {})), quantize=self._quantize)

        student_ids, teacher_ids = student.tokenizer.get_vocab(), spec.tokenizer.get_vocab()
        mismatch = min((token for token, index in student_ids.items() if teacher_ids.get(token) != index), default="")
        if mismatch:
            raise UsageError(
                f"{objective} needs one tokenizer, and that of {self.name} has another id for {mismatch!r}, or none. "
                "Choose a teacher of the model's family, or train on its predictions."
            )
        self._spec = spec
        return spec

    def load(self, student: Engine, batches: Iterable[Batch]) -> None:
        """Load the teacher in the student's precision and on its device, unless it is there already.

        `batches` is this rank's share of the run's rows. They are read only if they may be too long for the teacher.
        """
        spec = self.spec_beside(student.spec)
        if is_own_base(spec, student.spec) and OwnBase.is_reachable(student):
            log.info(f"The teacher {self.name} is the model without its adapter, so it is not loaded again.")
            self._model = OwnBase(student)
        elif not (isinstance(self._model, SeparateModel) and self._model.suits(student)):
            self._model = SeparateModel(spec, beside=student)
        self._has_checked_values = False
        self._has_warned_of_length = False

        context = self._context_length = spec.source.context_length
        self.max_length = context if context and _has_position_table(self._model.network, context) else None
        """The most tokens that the teacher can compute at all, if it looks its positions up in a table."""
        if self.max_length and self.max_length < (student.spec.source.context_length or math.inf):
            longest = max(map(_longest_sequence, batches), default=0)
            self._check_length(max(student.backend.all_gather_object(longest)))

    def release(self) -> None:
        """Let go of the student, if the teacher runs on its layers."""
        if isinstance(self._model, OwnBase):
            self._model = None

    def as_engine(self) -> AbstractContextManager[Engine]:
        """Return a context with an engine that is the teacher, to generate with. All ranks enter it together."""
        assert self._model is not None
        return self._model.as_engine()

    def __call__(self, batch: Batch) -> ModelOutput:
        """Return the teacher's predictions at the batch's trained positions. All ranks call this together."""
        assert self._model is not None
        self._check_length(_longest_sequence(batch))  # streamed and sampled rows could not be checked ahead
        output = self._model(batch)
        self._check_values(output)
        return output

    def _check_length(self, length: int) -> None:
        """Refuse a sequence for which the teacher has no positions, and warn of one that is only past its context."""
        assert self._model is not None
        context = self._context_length
        is_packed = self._model.network.route is Route.PACKED  # then a sequence's last token is not computed
        if context is None or length <= context + is_packed:
            return

        way_out = f"Set data.max_length to {context}, or choose a teacher with a longer context."
        if self.max_length:
            raise UsageError(
                f"The teacher {self.name} takes {context:,} tokens at most, and a row has {length:,}. {way_out}"
            )
        if not self._has_warned_of_length:
            log.warning(
                f"The teacher {self.name} was made for {context:,} tokens, and a row has {length:,}. "
                f"Its predictions beyond that may be poor. {way_out}"
            )
        self._has_warned_of_length = True

    def _check_values(self, output: ModelOutput) -> None:
        """Warn if the teacher's first pass is not finite. Checking every pass would wait for the device each time."""
        if not self._has_checked_values and not output.states.hidden.isfinite().all():
            log.warning(
                f"The teacher {self.name} gives NaN or infinite values, and so does the loss. "
                "Check it with `lit-ft validate`, or try another precision."
            )
        self._has_checked_values = True


def _longest_sequence(batch: Batch) -> int:
    return max(batch.inputs["attention_mask"].sum(1).tolist(), default=0)


def _has_position_table(network: Network, context_length: int) -> bool:
    """Return whether a model looks its positions up in a table, which ends with its context."""
    model = network.model
    tables = [module for module in embeddings_of(model) if module is not model.get_input_embeddings()]
    sizes = [table.num_embeddings for table in tables if isinstance(table, nn.Embedding)]
    sizes += [len(buffer) for buffer in model.buffers() if buffer.ndim == 2]
    return any(0 <= size - context_length <= _MAX_POSITION_OFFSET for size in sizes)
