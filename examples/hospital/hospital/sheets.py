"""The rows of an uploaded table, as text. The file is CSV or an Excel workbook."""

import csv
import io
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

Row = tuple[int, list[str]]  # with its line number

MAX_REMARKS = 100
MAX_ROWS = 20_000
MAX_COLUMNS = 100
MAX_UNPACKED = 30 << 20
HEADER_WITHIN = 50  # rows


@dataclass(frozen=True, order=True)
class Remark:
    sheet: str  # empty for CSV
    line: int  # 0 for the whole file
    message: str


class Unreadable(Exception):
    """The file as a whole cannot be trusted."""

    def __init__(self, message: str, line: int = 0, sheet: str = "") -> None:
        self.remark = Remark(sheet, line, message)


def read(data: bytes, known_columns: Callable[[list[str]], int]) -> dict[str, list[Row]]:
    """Each sheet's rows, less the empty ones. `known_columns` says how like the header a row is."""
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise Unreadable("this is an .xls file, or has a password: save it as a plain .xlsx file")
    rows = _workbook(data) if data.startswith(b"PK\3\4") else _csv(data, known_columns)
    sheets: dict[str, list[Row]] = {}
    filled = (row for row in rows if any(row[2]))
    for count, (sheet, line, cells) in enumerate(filled, 1):
        if count > MAX_ROWS:
            raise Unreadable(f"the file has more than {MAX_ROWS:,} rows: split it")
        sheets.setdefault(sheet, []).append((line, cells))
    return sheets


def _csv(
    data: bytes, known_columns: Callable[[list[str]], int]
) -> Iterator[tuple[str, int, list[str]]]:
    try:
        lines = list(io.StringIO(data.decode("utf-8-sig"), newline=""))
    except UnicodeDecodeError as error:
        advice = 'this is not UTF-8 text: save the file as .xlsx or as "CSV UTF-8"'
        raise Unreadable(advice, data.count(b"\n", 0, error.start) + 1) from None
    # The line that is most like the header shows the separator. Titles above it may be any text.
    start, separator = max(
        ((number, mark) for number in range(len(lines[:HEADER_WITHIN])) for mark in ",;\t|"),
        key=lambda at: known_columns(lines[at[0]].split(at[1], MAX_COLUMNS)),
        default=(0, ","),
    )
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for row in reader:
            yield "", line, [cell.strip() for cell in row]
            line = start + reader.line_num + 1
    except csv.Error:
        raise Unreadable("a quotation mark is out of place, or a cell is huge", line) from None


def _workbook(data: bytes) -> Iterator[tuple[str, int, list[str]]]:
    import openpyxl  # here, so that the web process never loads it

    try:
        if (
            sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).filelist)
            > MAX_UNPACKED
        ):
            raise Unreadable(f"the workbook unpacks to more than {MAX_UNPACKED >> 20} MiB")
        book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        with closing(book):
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some programs store a wrong size
                rows = sheet.iter_rows(max_col=MAX_COLUMNS, values_only=True)
                for line, row in enumerate(islice(rows, 1 << 20), 1):  # Excel has no more
                    if row.count(None) < len(row):
                        yield sheet.title, line, [_text(value) for value in row]
    except Unreadable:
        raise
    except Exception as error:  # openpyxl has no error class of its own for a damaged file
        raise Unreadable("this is not an .xlsx workbook, or it is damaged") from error


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.15g}"  # as Excel shows it: a sum may be stored as 0.30000000000000004
    return "" if value is None else str(value).strip()
