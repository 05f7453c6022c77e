"""Saying in plain words why a query or a body does not fit its type."""

import re

import msgspec
from msgspec import inspect

_FIELD = re.compile(r"(missing required|unknown) field `(.*)`| - at `\$\.(\w+)")
_WORDS = {
    inspect.StrType: "text",
    inspect.FloatType: "a number",
    inspect.BoolType: "true or false",
    inspect.DictType: "an object",
    inspect.DateTimeType: "a time with an offset, such as 2027-01-31T15:30:00Z",
}


def explain(error: msgspec.ValidationError, kind: type) -> tuple[str, str | None]:
    """Return a message, and the name of the field at fault."""
    info = inspect.type_info(kind)
    fields = {field.name: field.type for field in getattr(info, "fields", ())}
    if (found := _FIELD.search(str(error))) is None:
        return "the body must be a JSON object", None
    name = found[2] or found[3]
    if name not in fields:
        return f"there is no field {name!r}; there are: {', '.join(fields)}", name
    return f"{name} is missing" if found[1] else f"{name} must be {_describe(fields[name])}", name


def _describe(kind: inspect.Type) -> str:
    match kind:
        case inspect.UnionType(types=types):
            return " or ".join(_describe(t) for t in types if not isinstance(t, inspect.NoneType))
        case inspect.LiteralType(values=values):
            return f"one of {', '.join(map(str, values))}"
        case inspect.IntType(ge=low, le=high) if low is not None:
            return f"a whole number from {low:,}" + ("" if high is None else f" to {high:,}")
        case inspect.IntType():
            return "a whole number"
        case inspect.ListType(item_type=item):
            return f"a list, with {_describe(item)} in each place"
    return next((text for one, text in _WORDS.items() if isinstance(kind, one)), "another value")
