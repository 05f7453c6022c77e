"""Finding jobs by their tags: `using(tags=)`.

Each tag of a job has an empty record, which is stored and deleted with the job. The records of one
tag sort from the highest id to the lowest, so one scan lists its newest jobs.
"""

from collections.abc import Iterable, Mapping

from tarry._core import checks
from tarry._errors import InvalidArgument, TooLarge
from tarry._jobs.model.current import CURRENT_RUN
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.key_paths import digest_of
from tarry._jobs.state.feature import JobFeature
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import Store

MAX_TAGS = 20

_PREFIX = "tag/"
_REVERSE_ORDER = str.maketrans("0123456789abcdef", "zyxwvutsrqponmlk", "-")


def checked(given: Iterable[str]) -> tuple[str, ...]:
    if isinstance(given, bytes | Mapping) or not isinstance(given, Iterable):
        raise InvalidArgument(f'tags must be a list of texts, as in ["customer:9"], got {given!r}')
    tags: dict[str, None] = {}
    for tag in [given] if isinstance(given, str) else given:
        tags[checks.name(tag, "a tag")] = None
        if len(tags) > MAX_TAGS:
            raise TooLarge(f"a job takes at most {MAX_TAGS} tags")
    return tuple(tags)


def with_inherited(own: tuple[str, ...]) -> list[str]:
    """Return a call's tags after those of the job that makes the call, as far as they fit."""
    run = CURRENT_RUN.get(None)
    if run is None or run._task.item:  # one run of a bulk task stands for many jobs
        return list(own)
    inherited = [tag for tag in run._metadata.tags if tag not in own]
    return [*inherited[: MAX_TAGS - len(own)], *own]


def job_ids(store: Store, tag: str, limit: int, before: str | None) -> list[str]:
    """The highest ids below `before` among the jobs with this tag."""
    found = store.scan(_prefix(tag), limit, before and _key(tag, before), values=False)
    return [record.key.rpartition("/")[2] for record in found]


def index(tx: JobTransaction, job: LoadedJob) -> None:
    for tag in job.metadata.tags:
        tx.add_record(_key(tag, job.row.id), b"")


def _prefix(tag: str) -> str:
    return f"{_PREFIX}{digest_of(tag)}/"


def _key(tag: str, job_id: str) -> str:
    return f"{_prefix(tag)}{job_id.translate(_REVERSE_ORDER)}/{job_id}"


class JobTags(JobFeature):
    def on_enqueue(self, tx: JobTransaction, job: LoadedJob, task: Definition | None) -> None:
        index(tx, job)

    def on_delete(self, tx: JobTransaction, job: LoadedJob) -> None:
        for tag in job.metadata.tags:
            tx.delete(_key(tag, job.row.id))
