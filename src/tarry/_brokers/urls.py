"""What the URLs of both brokers have in common."""

import re
from dataclasses import replace

from tarry._stores.common.url import URL, parse_url

# An option after the login, with a value as `urlencode` writes it.
_FORM_ENCODED = re.compile(r"(?<=[?&])([\w.]+)=([\w.%+~/-]*)(?=&[^@]*$|$)")
_CREDENTIAL = re.compile("password|passphrase|secret|username", re.IGNORECASE)


def parse_broker_url(text: str) -> URL:
    """Split a URL, and leave out options with no value.

    `urlencode` writes a space as `+`, and pika's manual builds URLs with it. So in an option a `+`
    is a space. In a credential it stays a `+`.
    """

    def decode_spaces(option: re.Match[str]) -> str:
        return option[0] if _CREDENTIAL.search(option[1]) else option[0].replace("+", "%20")

    url = parse_url(_FORM_ENCODED.sub(decode_spaces, text))
    pairs = [(name.strip(), value) for name, value in url.pairs if value]
    # Messages show no options, because a secret can be inside one or under a mistyped name.
    return replace(url, description=url.description.partition("?")[0], pairs=pairs)
