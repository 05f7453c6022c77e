"""Keeping a schedule when its task is renamed with `aliases=`.

`@app.cron` names a schedule after its task, so the schedule is renamed too. Its records stay under
the old name, which is its *stored name*. So workers of the old code and of the new code share one
schedule during a deploy or a rollback. One more record maps the new name to the stored name, for
processes that do not have the code, and for the time after the alias is removed.
"""

from collections.abc import Collection, Mapping

from tarry._core.paging import records as scan
from tarry._cron import records
from tarry._cron.declarations import ScheduleDeclaration
from tarry._cron.records import RENAMES, StoredSchedule
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.transaction import JobTransaction
from tarry._stores.contract import Store


def _read_renames(store: Store) -> dict[str, str]:
    return {it.key.removeprefix(RENAMES): it.value.decode() for it in scan(store, RENAMES)}


def stored_names(
    store: Store, names: Collection[str], declared: Mapping[str, ScheduleDeclaration]
) -> dict[str, str]:
    """Map each public name to its stored name."""
    renames, result = _read_renames(store), {}
    for name in names:
        result[name] = name
        task_names = [name, *(declared[name].aliases if name in declared else ())]
        candidates = [*(renames[it] for it in task_names if it in renames), *task_names[1:]]
        # An old name that the code declares again belongs to that declaration.
        candidates = [it for it in candidates if it not in declared]
        found = records.read(store, {name, *candidates}) if candidates else {}
        if name in found:
            continue
        for candidate in candidates:
            stored = found.get(candidate)
            if stored and stored.code_version is not None and stored.rule.task in task_names:
                result[name] = candidate
                break
    return result


def read_all(
    store: Store, declared: Mapping[str, ScheduleDeclaration]
) -> dict[str, StoredSchedule]:
    """Return every stored schedule, by its public name."""
    found, renames = records.read_all(store), _read_renames(store)
    public = {
        name: stored.rule.task
        for name, stored in found.items()
        if renames.get(stored.rule.task) == name and stored.rule.task not in found
        if stored.code_version is not None and name not in declared
    }
    absent = declared.keys() - found.keys()
    public |= {stored: name for name, stored in stored_names(store, absent, declared).items()}
    return {public.get(name, name): stored for name, stored in found.items()}


def public_name(tx: JobTransaction, name: str, stored: StoredSchedule) -> str:
    task = stored.rule.task
    return task if task != name and tx.record(RENAMES + task) == name.encode() else name


def current_task_name(engine: Engine, task: str) -> str:
    """Return the name that the task has in this app, given that name or an alias."""
    return engine.tasks[task].name if task in engine.tasks else task
