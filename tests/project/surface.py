"""What programs may rely on, as one fact per line, read from the reference pages.

`released_surface.txt` holds the facts of every release so far. At a release, add the new ones with
`python -m tests.project.surface`. Annotations are left out, because they may name private types.
"""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASED = Path(__file__).with_name("released_surface.txt")


def sections(page, level):
    parts = re.split(rf"^{'#' * level} (.*)\n", page, flags=re.MULTILINE)
    return zip(parts[1::2], parts[2::2], strict=True)


def signature_facts(name, arguments):
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = dict(zip(positional[::-1], arguments.defaults[::-1], strict=False))
    defaults |= dict(zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True))
    for place, parameter in enumerate(positional):
        called = f" as {parameter.arg}" if parameter in arguments.args else ""
        yield f"{name} takes argument {place}"
        yield f"{name} takes argument {place}{called}"
    for parameter in [*arguments.args, *arguments.kwonlyargs]:
        yield f"{name} takes {parameter.arg}="
        if default := defaults.get(parameter):
            yield f"{name} defaults to {parameter.arg}={ast.unparse(default)}"
    if arguments.vararg:
        yield f"{name} takes *args"
    if arguments.kwarg:
        yield f"{name} takes **kwargs"
    required = [p for p in [*positional, *arguments.kwonlyargs] if not defaults.get(p)]
    names = ["_" if p in arguments.posonlyargs else p.arg for p in required]
    yield f"{name} requires ({', '.join(names)})"


def api_facts(page):
    for module, text in sections(page, 2):
        prefix = f"{module}." if module.startswith("tarry") else ""
        for title, entry in sections(text, 3):
            yield (owner := prefix + title)
            for bases in re.findall(r"Derives from (.*)\.$", entry, re.MULTILINE):
                yield from (f"{owner} derives from {base}" for base in bases.split(", "))
            code = "".join(re.findall(r"^```py\n(.*?)^```", entry, re.MULTILINE | re.DOTALL))
            code = re.sub(r"\n(    |(?=\)))", "", code)  # one line for each declaration
            for mode, member, rest in re.findall(r"^(async )?(\.?\w+)(.*)", code, re.MULTILINE):
                yield (name := owner + member if member.startswith(".") else owner)
                if rest.startswith("("):
                    yield f"{name} is {'async' if mode else 'sync'}"
                    yield from signature_facts(name, ast.parse(f"def f{rest}: ...").body[0].args)


def cli_facts(page):
    for command, text in sections(page, 2):
        yield command
        usage = "".join(re.findall(r"\[OPTIONS\] (.+)", text))
        yield from (f"{command} takes {word}" for word in re.findall(r"[\w=:]+", usage))
        for option in re.findall(r"^  (-\S+(?: \S+)*)", text, re.MULTILINE):
            yield from (f"{command} {flag}" for flag in re.findall(r"(?<!\S)--?[\w-]+", option))
            for choices in re.findall(r" \[(\S+\|\S+)\]", option):
                yield from (f"{command} {option.split()[0]} {it}" for it in choices.split("|"))


def route_facts(page):
    for route, query, body in re.findall(r"^\| `(.*?)` \|(.*?)\|(.*?)\|$", page, re.MULTILINE):
        yield route
        for place, fields in (("query", query), ("body", body)):
            yield from (f"{route} {place} {name}" for name in re.findall(r"`(.*?)`", fields))


READERS = {"api.md": api_facts, "cli.md": cli_facts, "routes.md": route_facts}


def facts(pages):
    """`pages` maps the path of each reference page to its text."""
    return {fact for path, text in pages.items() for fact in READERS[Path(path).name](text)}


def released():
    return set(RELEASED.read_text().splitlines())


def lost(before, now):
    """The facts that no longer hold. A function may require fewer arguments than it did."""

    def required(some):
        pairs = (fact.split(" requires ") for fact in some if " requires (" in fact)
        return {name: set(re.findall(r"\w+", names)) for name, names in pairs}

    def is_relaxed(fact):
        return any(
            name in required_now and required_now[name] <= names
            for name, names in required([fact]).items()
        )

    required_now = required(now)
    return {fact for fact in before - now if not is_relaxed(fact)}


if __name__ == "__main__":
    written = facts({name: (ROOT / "docs" / name).read_text() for name in READERS})
    RELEASED.write_text("".join(f"{fact}\n" for fact in sorted(released() | written)))
