"""The filters of a listing of jobs, as a URL gives them."""

from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import msgspec

from tarry._core import checks, typed_times
from tarry._errors import InvalidArgument, TarryError
from tarry._jobs.api.search import JobSearch
from tarry._jobs.state.queues import job_filter
from tarry._stores.contract import JobFilter
from tarry.web._http import HttpError


class JobQuery(msgspec.Struct, kw_only=True):
    state: str | None = None
    queue: str | None = None
    task: str | None = None
    owner: str | None = None
    tag: str | None = None
    key: str | None = None
    batch: str | None = None
    parent: str | None = None
    since: str | None = None
    until: str | None = None
    tz: str | None = None  # of `since` and `until`, if they have no offset
    q: str | None = None
    cause: str | None = None
    waits_for: str | None = None  # a limit's name
    before: str | None = None

    @property
    def reads_each_job(self) -> bool:
        """Whether it has a filter for which there is no index."""
        return bool(self.q or self.cause or self.waits_for)

    def where(self) -> JobFilter:
        return self.search().where

    def search(self) -> JobSearch:
        name = ""
        try:
            for name in JobQuery.__struct_fields__:
                if name == "state":
                    job_filter(self.state, None, None, None)
                elif (value := getattr(self, name)) is not None:
                    checks.name(value, "the search" if name == "q" else name)
            name = "tz"
            zone = self.zone()
            name = "since"
            since = None if self.since is None else typed_times.parse(self.since, "since", zone)
            name = "until"
            until = None if self.until is None else typed_times.parse(self.until, "until", zone)
            return JobSearch.of(
                self.state, self.queue, self.task, self.owner, self.tag, self.key, self.batch,
                self.parent, since, until,
            )  # fmt: skip
        except TarryError as error:
            raise HttpError(400, str(error), name) from None

    def zone(self) -> ZoneInfo | None:
        try:
            return ZoneInfo(self.tz.strip()) if self.tz else None
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise InvalidArgument("tz must be a time zone, such as Asia/Bangkok") from None

    def from_form(self) -> "JobQuery":
        """Without the spaces around each field, which pasted text often has."""
        fields = msgspec.structs.asdict(self).items()
        query = JobQuery(**{name: value and value.strip() for name, value in fields})
        query.tz = (query.tz or "UTC") if query.since or query.until else None
        query.state = query.where().state
        return query
