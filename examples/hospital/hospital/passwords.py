"""A PDF's password, in the form that AES-256 needs."""

import stringprep
import unicodedata

MAX_BYTES = 127  # readers drop the rest


def saslprep(password: str) -> str:
    """Apply RFC 4013, which turns ำ into two characters. Refuse what a reader might not take."""
    kept = (" " if stringprep.in_table_c12(c) else c for c in password)
    text = unicodedata.normalize("NFKC", "".join(c for c in kept if not stringprep.in_table_b1(c)))
    if not text.isprintable() or any(map(stringprep.in_table_d1, text)):
        raise ValueError("leave out control characters and letters that run from right to left")
    if not 8 <= len(text) <= 64:
        raise ValueError("use from 8 to 64 characters")
    if max(len(text.encode()), len(password.encode())) > MAX_BYTES:
        raise ValueError("this is too long for a PDF: use fewer characters")
    return text
