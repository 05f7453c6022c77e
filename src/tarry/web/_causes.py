"""Grouping jobs by their last error.

A *cause* is a task, a type of exception and the place in the code that raised it. Its *variants*
are the forms of its messages, without the parts that differ from job to job.
"""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tarry._cron.renames import current_task_name
from tarry._jobs.model.failure import Failure
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.state.engine import Engine
from tarry._stores.contract import JobRow

_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)(?:\n[ |]{4,}(\S.*))?')
_LIBRARY = re.compile(
    r"[/\\](?:site-packages|dist-packages|lib[/\\]python[\d.]*|Lib|tarry[/\\](?:_\w+|contrib))[/\\]"
)
_VARYING = re.compile(
    r"""(?<!\w)'(?![1-5]\d\d )[^']*'|"(?![1-5]\d\d )[^"]*"|[\w.+'-]+@[\w.-]+"""  # quoted, or email
    r"|(?<=\w)/[^\s'\"]*|(?<!\S)/[^\s'\"]+"  # a path, also of a URL
    r"|\b[0-9a-f-]{12,}\b|\b\w*\d\w*(?:[.,:-]\d+)*",  # an id, or a word with a digit
    re.IGNORECASE,
)
_BEFORE_A_CODE = re.compile(r"(?:http|status|code|errno|error|sqlstate|exit|signal)\W*$", re.I)
_HTTP_ERROR = re.compile(r"[45]\d\d")
_MOST_CODES = 12  # a place with more different numbers holds data, such as an order's number


def _digest(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:12]


class _Origin(NamedTuple):
    text: str = ""  # for people
    identity: str = ""  # without the line's number, which deploys change


def _origin(failure: Failure) -> _Origin:
    """The innermost frame in the application's own code, or else the innermost of all."""
    if not (frames := _FRAME.findall(failure.traceback.rpartition("Traceback (most recent")[2])):
        return _Origin()
    own = [frame for frame in frames if not _LIBRARY.search(frame[0])]
    path, line, function, code = (own or frames)[-1]
    file = re.split(r"[/\\]", path)[-1]
    # The task's own function may have been renamed with the task.
    identity = code if len(own) == 1 and code else f"{file} {function} {code}"
    return _Origin(f"{function} at {file}:{line}", identity)


class _Classified(NamedTuple):
    job_id: str
    queue: str
    task: str
    failure: Failure
    origin: str
    cause: str
    form: str
    codes: list[str | None]  # for each varying part: its text, if it may be a status code


def _classify(engine: Engine, row: JobRow) -> _Classified | None:
    if not (errors := JobMetadata.load(row.metadata).errors):
        return None
    failure, task = errors[-1], current_task_name(engine, row.task)
    origin, message = _origin(failure), failure.message.partition("\n")[0][:300]
    codes: list[str | None] = []

    def mask(part: re.Match[str]) -> str:
        is_code = part[0].isalnum() and part[0].isascii() and len(part[0]) <= 5
        is_named = is_code and _BEFORE_A_CODE.search(
            message, max(part.start() - 12, 0), part.start()
        )
        codes.append(part[0] if is_named or _HTTP_ERROR.fullmatch(part[0]) else None)
        return "#"

    is_field_name = failure.type == "KeyError" and message.strip("'").isidentifier()
    form = (
        message if is_field_name and not re.search(r"\d", message) else _VARYING.sub(mask, message)
    )
    cause = _digest(task, failure.type, origin.identity)
    return _Classified(row.id, row.queue, task, failure, origin.text, cause, _digest(form), codes)


def has_cause(engine: Engine, row: JobRow, key: str) -> bool:
    """`key` is that of a cause or of a variant: CAUSE, or CAUSE-FORM, or CAUSE-FORM-PLACE.CODE."""
    if (job := _classify(engine, row)) is None:
        return False
    cause, *rest = key.split("-")
    codes = {f"{place}.{code}" for place, code in enumerate(job.codes) if code}
    return cause == job.cause and rest[:1] in ([], [job.form]) and codes.issuperset(rest[1:])


@dataclass
class FailureGroup:
    key: str
    task: str
    origin: str
    latest: Failure
    job_id: str  # of the latest
    first_at: float
    count: int
    queues: set[str]
    variants: "list[FailureGroup]" = field(default_factory=list)


def _groups(jobs_by_key: dict[str, list[_Classified]]) -> list[FailureGroup]:
    groups = []
    for key, jobs in jobs_by_key.items():
        last, first_at = max(jobs, key=lambda job: job.failure.at), min(j.failure.at for j in jobs)
        groups.append(
            FailureGroup(
                key, last.task, last.origin, last.failure, last.job_id, first_at, len(jobs),
                {job.queue for job in jobs},
            )
        )  # fmt: skip
    return sorted(groups, key=lambda group: -group.count)


def _variants(jobs: list[_Classified]) -> list[FailureGroup]:
    by_form: dict[str, list[_Classified]] = {}
    for job in jobs:
        by_form.setdefault(f"{job.cause}-{job.form}", []).append(job)
    by_variant: dict[str, list[_Classified]] = {}
    for form, same in by_form.items():
        columns = enumerate(map(set, zip(*(job.codes for job in same), strict=False)))
        places = [n for n, codes in columns if None not in codes and len(codes) <= _MOST_CODES]
        for job in same:
            key = "-".join([form, *(f"{place}.{job.codes[place]}" for place in places)])
            by_variant.setdefault(key, []).append(job)
    return _groups(by_variant)


def causes(engine: Engine, pages: Iterable[list[JobRow]]) -> list[FailureGroup]:
    """The largest group comes first. Jobs without an error are left out."""
    by_cause: dict[str, list[_Classified]] = {}
    for job in filter(None, (_classify(engine, row) for rows in pages for row in rows)):
        by_cause.setdefault(job.cause, []).append(job)
    groups = _groups(by_cause)
    for group in groups:
        group.variants = _variants(by_cause[group.key])
    return groups
