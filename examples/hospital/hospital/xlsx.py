"""A table of any length as a workbook, in constant memory."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Self

import xlsxwriter

ROWS_PER_SHEET = 1_048_575  # Excel's limit, less the header. More rows get more sheets.


class Table:
    def __init__(self, path: Path, name: str, widths: Mapping[str, int]) -> None:
        options = {"constant_memory": True, "use_zip64": True, "tmpdir": path.parent}
        self._book = xlsxwriter.Workbook(path, options)
        self._name, self._widths = name, widths
        self._day = self._book.add_format({"num_format": "yyyy-mm-dd", "align": "left"})
        self._head = self._book.add_format({"bold": True, "color": "white", "bg_color": "#17566e"})
        self.rows = 0
        self._add_sheet()

    def _add_sheet(self) -> None:
        number = len(self._book.worksheets()) + 1
        self._sheet = self._book.add_worksheet(f"{self._name} {number}")
        self._sheet.freeze_panes(1, 0)
        self._sheet.set_default_row(20)  # Thai stacks two marks above a letter
        self._sheet.repeat_rows(0)
        self._sheet.fit_to_pages(1, 0)
        for column, (title, width) in enumerate(self._widths.items()):
            self._sheet.set_column(column, column, width)
            self._sheet.write_string(0, column, title, self._head)

    def extend(self, rows: Iterable[Sequence[str | date]]) -> None:
        for row in rows:
            if self.rows and self.rows % ROWS_PER_SHEET == 0:
                self._add_sheet()
            for column, value in enumerate(row):
                self._write(self.rows % ROWS_PER_SHEET + 1, column, value)
            self.rows += 1

    def _write(self, row: int, column: int, value: str | date) -> None:
        if isinstance(value, date):
            self._sheet.write_datetime(row, column, value, self._day)
        elif value.startswith("<r>"):  # xlsxwriter would copy this into the file as markup
            self._sheet.write_rich_string(row, column, "<", "r", value[2:])
        else:  # not write(), which turns "=..." into a formula
            self._sheet.write_string(row, column, value)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._book.close()
