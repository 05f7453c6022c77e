"""The fields of requests. Each refuses a bad value in words that a clerk can act on."""

import re
import unicodedata
from contextlib import suppress
from datetime import date
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from hospital.spellings import common_era


def _day(value: object) -> date:
    with suppress(ValueError):
        day = date.fromisoformat(f"{common_era(int(str(value)[:4]))}{str(value)[4:]}")
        if 2000 <= day.year < 2100:
            return day
    raise ValueError("there is no such day in this century: check the day and the year")


def _name(text: str) -> str:
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    if not 0 < len(text) <= 200:
        raise ValueError("write from 1 to 200 characters")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise ValueError("this has a control character: type it again")
    return text


def _email(text: str) -> str:
    text = text.strip()
    if len(text) > 200 or not re.fullmatch(r"(?a)[\w+'-]+(\.[\w+'-]+)*@[\w-]+(\.[\w-]+)+", text):
        raise ValueError("write one address in Latin letters, such as name@example.com")
    return text


Id = Annotated[int, Field(ge=1, lt=2**31)]
Day = Annotated[date, BeforeValidator(_day)]
Name = Annotated[str, AfterValidator(_name)]
Email = Annotated[str, AfterValidator(_email)]
