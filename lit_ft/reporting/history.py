"""`metrics.csv`: one row for each optimizer step, with the scores of any validation that followed it."""

import csv
import io
from pathlib import Path

from lit_ft.common.errors import UsageError
from lit_ft.common.files import write_text, writing

Row = dict[str, float]


class History:
    def __init__(self, text: str = "") -> None:
        # A row that a kill cut short has no line end, and is left out.
        lines = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1], newline=""))
        self.rows: list[Row] = [{name: float(cell) for name, cell in row.items() if cell} for row in lines]
        self._columns: list[str] = []
        self._written = 0

    @classmethod
    def of_run(cls, folder: Path) -> "History":
        path = folder / "metrics.csv"
        try:
            return cls(path.read_text(encoding="utf-8") if path.exists() else "")
        except (ValueError, TypeError, csv.Error) as error:
            raise UsageError(f"{path} is damaged, or is not lit-ft's ({error}).") from None

    @property
    def steps(self) -> list[Row]:
        """The rows of the fit, without those that `validate` and `test` added."""
        return [row for row in self.rows if "epoch" in row]

    def text(self) -> str:
        columns = self.columns()
        return _as_csv(columns, self.rows, header=True)

    def columns(self) -> list[str]:
        return list(dict.fromkeys(["step", *(name for row in self.rows for name in row)]))

    def write(self, path: Path) -> None:
        """Append the new rows, so that a live run can be watched. A new column rewrites the file."""
        new = self.rows[self._written :]
        if self._columns and all(name in self._columns for row in new for name in row):
            columns, self._columns = self._columns, []  # if this fails half-way, the next call rewrites
            with writing(path), path.open("a", encoding="utf-8", newline="") as stream:
                stream.write(_as_csv(columns, new, header=False))
            self._columns = columns
        else:
            write_text(path, self.text())
            self._columns = self.columns()
        self._written = len(self.rows)


def _as_csv(columns: list[str], rows: list[Row], header: bool) -> str:
    stream = io.StringIO()
    writer = csv.DictWriter(stream, columns, lineterminator="\n")
    if header:
        writer.writeheader()
    writer.writerows({name: f"{value:.9g}" for name, value in row.items()} for row in rows)
    return stream.getvalue()
