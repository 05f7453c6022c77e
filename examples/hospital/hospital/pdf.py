"""A long table as a PDF, with Thai and Vietnamese text that can be read and searched."""

import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import BinaryIO

import fontpkg
import pikepdf
from reportlab import rl_config
from reportlab.lib.colors import Color, HexColor, white
from reportlab.lib.pagesizes import A4
from reportlab.pdfbase.pdfmetrics import getFont, registerFont, stringWidth
from reportlab.pdfbase.ttfonts import TTFont, shapeStr
from reportlab.pdfgen.canvas import Canvas

from hospital.passwords import saslprep

rl_config.useA85 = False  # which only makes a file larger and slower
registerFont(TTFont("Regular", fontpkg.path("Sarabun")))
registerFont(TTFont("Bold", fontpkg.path("Sarabun", weight=700)))

_WIDTH, _HEIGHT = A4
_MARGIN, _PADDING, _LINE, _SIZE = 36, 4, 16, 9
_INK, _BAND, _STRIPE = map(HexColor, ["#1c2733", "#17566e", "#eef3f6"])
_THAI_GLYPHS = {"yoYingthai": "0E0D", "doChadathai": "0E0E", "toPatakthai": "0E0F"}
_THAI_GLYPHS |= {"thoThanthai": "0E10", "loChulathai": "0E2C"}


def write(
    output: BinaryIO,
    title: str,
    columns: Sequence[str],
    widths: Sequence[float],
    rows: Iterable[Sequence[str]],
    password: str | None = None,
) -> None:
    plain = io.BytesIO()
    table = _Table(Canvas(plain, A4, initialFontName="Regular"), title, columns, widths)
    count = 0
    for count, row in enumerate(rows, 1):
        table.add(row, background=_STRIPE if count % 2 == 0 else None)
    table.add([f"Rows: {count:,}"], font="Bold")
    table.canvas.save()
    # Revision 6 is AES-256. Readers should apply SASLprep to what is typed, but some do not.
    # A PDF has two passwords, so it can take both forms.
    encryption = pikepdf.Encryption(saslprep(password), password, R=6) if password else None
    with pikepdf.open(plain) as document:
        for font in document.pages[0].Resources.Font.values():  # all pages share the fonts
            if "/ToUnicode" in font:
                _name_shaped_glyphs(font)
        document.save(output, encryption=encryption)


def _name_shaped_glyphs(font: pikepdf.Object) -> None:
    """For readers that ignore ActualText: reportlab gives shaped glyphs private characters."""
    source = getFont("Bold" if "Bold" in str(font.BaseFont) else "Regular")

    def characters(private: re.Match[str]) -> str:
        glyph = source.hbFont().glyph_to_string(source.face.charToGlyph[int(private[1], 16)])
        name = glyph.partition(".")[0]  # such as uni0E48.small
        code = name[3:] if name.startswith("uni") else _THAI_GLYPHS.get(name, private[1])
        return f"<{code[4:]}0E4D>" if code.startswith("0E4D") else f"<{code}>"  # the tone is first

    table = font.ToUnicode.read_bytes().decode()
    font.ToUnicode.write(re.sub("<(E[0-9A-F]{3})>", characters, table).encode())


class _Table:
    """Drawn row by row: reportlab's own Table would hold and measure every cell first."""

    def __init__(
        self, canvas: Canvas, title: str, columns: Sequence[str], widths: Sequence[float]
    ) -> None:
        self.canvas, self._title, self._columns, self._widths = canvas, title, columns, widths
        self._lefts = list(accumulate(widths, initial=_MARGIN + _PADDING))
        self._word = lru_cache(4096)(self._shape)  # shaping is slow, and words repeat
        canvas.setTitle(title)
        self._start_page()

    def _start_page(self) -> None:
        self._y = _HEIGHT - _MARGIN - 24
        self.canvas.setFillColor(_INK)
        self.canvas.setFont("Bold", 14)
        self.canvas.drawString(_MARGIN, self._y + 10, self._title)
        self.canvas.setFont("Regular", _SIZE)
        self.canvas.drawRightString(_WIDTH - _MARGIN, 24, f"Page {self.canvas.getPageNumber()}")
        self.add(self._columns, "Bold", white, _BAND)

    def add(
        self,
        row: Sequence[str],
        font: str = "Regular",
        ink: Color = _INK,
        background: Color | None = None,
    ) -> None:
        cells = [_wrap(text, font, width) for text, width in zip(row, self._widths, strict=False)]
        height = _LINE * max(map(len, cells))
        if self._y - height < _MARGIN + 4:
            self.canvas.showPage()
            self._start_page()
        if background:
            self.canvas.setFillColor(background)
            self.canvas.rect(_MARGIN, self._y, sum(self._widths), -height, stroke=0, fill=1)
        self.canvas.setFillColor(ink)
        for left, lines in zip(self._lefts, cells, strict=False):
            for number, line in enumerate(lines, 1):
                self._draw(left, self._y - number * _LINE + 4, line, font)
        self._y -= height

    def _draw(self, x: float, y: float, line: str, font: str) -> None:
        code = []
        for word in [line] if line.isascii() else line.split():
            drawing, width = self._word(word, font)
            # Not `cm`: a reader would then place the ActualText at the corner of the page.
            code.append(f"BT 1 0 0 1 {x:.2f} {y:.2f} Tm {drawing}")
            x += width
        if not line.isascii():  # some shaped glyphs have no character, so tell searches the text
            code = [
                f"/Span <</ActualText <feff{line.encode('utf-16-be').hex()}>>> BDC",
                *code,
                "EMC",
            ]
        self.canvas.addLiteral(" ".join(code))

    def _shape(self, word: str, font: str) -> tuple[str, float]:
        """PDF code that draws a word, and its width. Unshaped Thai marks collide."""
        text = self.canvas.beginText()
        text.setFont(font, _SIZE)
        text.textLine(word if word.isascii() else shapeStr(word, font, _SIZE))
        return text.getCode().partition(" Tm ")[2], stringWidth(f"{word} ", font, _SIZE)


@lru_cache(1024)
def _wrap(text: str, font: str, width: float) -> tuple[str, ...]:
    """Thai has no spaces between words, so a line that has none breaks anywhere."""
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    room, lines = width - 2 * _PADDING, []
    while stringWidth(text, font, _SIZE) > room:
        ends = accumulate(stringWidth(character, font, _SIZE) for character in text)
        fits = sum(end <= room for end in ends)  # marks have no width, so stay with their letter
        cut = text.rfind(" ", 0, fits) + 1 or fits
        lines.append(text[:cut].rstrip())
        text = text[cut:].lstrip()
    return (*lines, text)
