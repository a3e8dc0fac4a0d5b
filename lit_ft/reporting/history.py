"""Read and write `metrics.csv`: a record for each optimizer step, with the scores of any validation that followed."""

import csv
import io
from pathlib import Path

from lit_ft.common.errors import UsageError
from lit_ft.common.files import reporting_full_disk, write_text

Record = dict[str, float]
"""One line of `metrics.csv`: the values that were logged at a step, by name, such as `step` and `train/loss`."""


class History:
    """The metrics that a run has logged, parsed from the text of a `metrics.csv`.

    Attributes:
        records: The records, in the order of logging. A running fit appends to this list, and then calls `write`.
    """

    def __init__(self, text: str = "") -> None:
        complete_lines = text[: text.rfind("\n") + 1]  # a line that a kill cut short has no line end
        reader = csv.DictReader(io.StringIO(complete_lines, newline=""))
        self.records: list[Record] = [{name: float(cell) for name, cell in line.items() if cell} for line in reader]
        self._columns_in_file: list[str] = []  # empty while it is not known what the file holds
        self._num_written = 0

    @classmethod
    def from_run_folder(cls, folder: Path) -> "History":
        """Read the history in a run's folder. It is empty if the folder has no `metrics.csv`."""
        path = folder / "metrics.csv"
        try:
            return cls(path.read_text(encoding="utf-8") if path.exists() else "")
        except (ValueError, TypeError, csv.Error) as error:
            raise UsageError(f"{path} is damaged, or is not lit-ft's ({error}).") from None

    @property
    def fit_records(self) -> list[Record]:
        """The records of the fit, without those that `validate` and `test` added, which have no `epoch`."""
        return [record for record in self.records if "epoch" in record]

    def text(self) -> str:
        """Return the whole history as the text of a CSV file."""
        return _to_csv(self.columns(), self.records, with_header=True)

    def columns(self) -> list[str]:
        """Return every name that was logged: `step`, and then the others in the order of their first use."""
        return list(dict.fromkeys(["step", *(name for record in self.records for name in record)]))

    def write(self, path: Path) -> None:
        """Append the new records to the file at `path`, so that a live run can be watched.

        The whole file is rewritten on the first call, and when a record has a new column.
        """
        new_records = self.records[self._num_written :]
        columns = self._columns_in_file
        if columns and all(name in columns for record in new_records for name in record):
            self._columns_in_file = []  # so that the next call rewrites the file if appending fails half-way
            with reporting_full_disk(path), path.open("a", encoding="utf-8", newline="") as file:
                file.write(_to_csv(columns, new_records, with_header=False))
            self._columns_in_file = columns
        else:
            write_text(path, self.text())
            self._columns_in_file = self.columns()
        self._num_written = len(self.records)


def _to_csv(columns: list[str], records: list[Record], with_header: bool) -> str:
    """Return records as lines of CSV, with nine significant digits, which keep a float32 exactly."""
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, columns, lineterminator="\n")
    if with_header:
        writer.writeheader()
    for record in records:
        writer.writerow({name: f"{value:.9g}" for name, value in record.items()})
    return buffer.getvalue()
