"""The promises. Jobs report here, and each report is compared with the store at that instant."""

import contextlib
import logging
from collections import Counter, defaultdict

import tarry
from tarry._jobs.features.batches import BatchMetadata
from tarry._jobs.features.workflows import log, signals
from tarry._jobs.features.workflows.children import ChildMetadata
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.runtime.outcome_log import ERROR_FIELD
from tarry._stores.contract import FINAL, JobFilter, State
from tests.simulation.workload import GROUP_SIZE, LIMIT, PERIOD, RATE

START_DELAY = 0.1  # from admission to the start of a job, when nothing is paused


class Checks(logging.Handler):
    """It reads the store directly, so a check takes no virtual time and meets no fault."""

    def __init__(self, kernel, store):
        super().__init__(logging.WARNING)
        self._kernel, self._store = kernel, store
        self.violations = []
        self.seen = Counter()  # how often each check had something to look at
        self.confirmed = []  # the ids of each enqueue that returned
        self.disturbed = []  # periods in which a pause or a clock step may distort a rate
        self.app = tarry.App("memory://")
        self.app._core.opened = store
        self.events_of = defaultdict(list)  # by customer: the ordered jobs known to be stored
        self._live = {}
        self._rated_starts = []
        self._charges, self._timed_starts = Counter(), Counter()
        self._step_tries = Counter()
        self._callbacks = defaultdict(set)

    def require(self, name, holds, detail):
        self.seen[name] += 1
        if not holds:
            self.violations.append(f"{name}: {detail}, at {self._kernel.now():.3f} s")

    def emit(self, record):
        is_internal = record.exc_info and not hasattr(record, ERROR_FIELD)  # not a job's own error
        self.require("no internal error", not is_internal, is_internal and self.format(record))

    def rows(self, **where):
        return self._store.find(JobFilter(**where), 10_000)

    def _owns(self, job_id, token):
        row = self._store.get([job_id]).get(job_id)
        return row is not None and row.state is State.RUNNING and row.token == token

    @contextlib.contextmanager
    def running(self, run, process, limit_key=None):
        self._live = {key: value for key, value in self._live.items() if not value[0].dead}
        if self._owns(run.id, run._token):
            overlaps = any(job_id == run.id for job_id, _ in self._live)
            lost_lease = run._metadata.lease_expirations > 0
            self.require("runs overlap only after a lost lease", lost_lease or not overlaps, run)
        self._live[run.id, run._token] = process, limit_key
        if limit_key is not None:
            same_key = [key for key, (_, other) in self._live.items() if other == limit_key]
            owners = [key for key in same_key if self._owns(*key)]
            self.require("a concurrency limit holds", len(owners) <= LIMIT, owners)
        try:
            yield
        finally:
            self._live.pop((run.id, run._token), None)

    def rated_start(self, run):
        now = self._kernel.now()
        self._rated_starts.append(now)
        if not any(start <= now <= end + 2 * PERIOD for start, end in self.disturbed):
            recent = [at for at in self._rated_starts if at > now - PERIOD + START_DELAY]
            self.require("a rate holds", len(recent) <= RATE, recent)

    def timed_start(self, run):
        self._timed_starts[run.id] += 1

    def _only_the_bad_timed_job_suffers(self, has_faults):
        for row in self._store.get(self._timed_starts).values():
            metadata = JobMetadata.load(row.metadata)
            if b"return" in row.payload and not has_faults and not metadata.reason:
                facts = row.state, self._timed_starts[row.id], metadata.errors, metadata.crashes
                expected = State.SUCCEEDED, 1, [], 0
                self.require("a timeout or crash hits only its job", facts == expected, facts)

    def is_only_unique_job(self, run, key):
        if self._owns(run.id, run._token):
            rows = self._store.get([row.id for row in self.rows(task="unique")]).values()
            same = [r for r in rows if r.state not in FINAL and r.payload == run._job.payload]
            self.require("a unique job has no twin", len(same) == 1, same)

    def earlier_links_succeeded(self, run):
        for chain in self.confirmed:
            if chain[-1:] == [run.id]:
                states = {row.state for row in self._store.get(chain[:-1]).values()}
                self.require("a chain keeps its order", states == {State.SUCCEEDED}, states)

    def _enqueued_with(self, job_id):
        return next((ids for ids in self.confirmed if job_id in ids), [job_id])

    def is_next_of_its_key(self, run, earlier):
        if self._owns(run.id, run._token):
            ids = self._enqueued_with(run.id)
            rows = self._store.get([*earlier, *ids[: ids.index(run.id)]]).values()
            unfinished = [row.id for row in rows if row.state not in FINAL]
            self.require("an ordered job follows the earlier ones", not unfinished, unfinished)

    def took_its_turn(self, run, place):
        if place > 1:
            (other,) = self._store.get(self._enqueued_with(run.id)[-1:]).values()
            is_passed = other.state is State.READY and other.started_at is None
            self.require("a fair key is not overtaken", not is_passed, other)

    def group(self, run, items):
        is_one = len({item["shard"] for item in items}) == 1 and len(items) <= GROUP_SIZE
        self.require("a group has one key and fits its size", is_one, items)

    def _items_end_by_themselves(self, has_faults):
        for row in self.rows(task="index"):
            (item,) = self.app.job(row.id).status().args.values()
            if row.state is State.SUCCEEDED:
                self.require("an item has its own result", int(row.result) == item["number"], row)
            elif row.state is State.FAILED and not has_faults:
                self.require("a bad item fails alone", item["then"] != "return", row)

    def callback(self, name, subject):
        jobs = self._callbacks[name, subject]
        jobs.add(tarry.current().id)
        self.require("a callback has one job", len(jobs) == 1, (name, jobs))

    def batch_callback(self, name, run):
        self.callback(name, run.batch.id)
        if not self._owns(run.id, run._token):
            return
        ids = [job.id for job in self.app.find_batch(run.batch.id).jobs()]
        states = [row.state for row in self._store.get(ids).values()]
        self.require("a callback finds its members", len(states) == len(ids), states)
        due = {
            "then": set(states) <= {State.SUCCEEDED},
            "catch": State.FAILED in states,
            "always": set(states) <= FINAL,
        }
        self.require("a callback runs when it is due", due[name], (name, states))

    def step(self, run, name):
        if self._owns(run.id, run._token):
            stored = self._store.read([log.value_key(run.id, name)])
            self.require("a stored step does not run again", not stored, (run, name))

    def _steps(self, job_id):
        return {step.name: step for step in self.app.job(job_id).steps()}

    def undoable_step(self, run, name) -> str:
        if self._owns(run.id, run._token):
            step = self._steps(run.id).get(name)
            is_stored = step and step.state == "succeeded"
            self.require("a stored step does not run again", not is_stored, (run, name))
        self._kernel.sleep(self._kernel.random.random() * 0.2)
        return name

    def fail_once(self, run):
        self._step_tries[run.id] += 1
        if self._step_tries[run.id] == 1:
            raise OSError("as planned")

    def undo(self, run, name):
        job_id, _ = run._metadata.of(ChildMetadata).undoes
        self.callback("undo", (job_id, name))
        steps = self._steps(job_id)
        earlier = [job_id, *(i for step in steps.values() for i in step.job_ids)]
        if name == "a" and "b" in steps and steps["b"].state == "succeeded":
            earlier.append(steps["b"].undo_job_id)
        states = {row.state for row in self._store.get(earlier).values()}
        is_due = None not in earlier and states <= FINAL
        self.require("an undo follows the children and the later undos", is_due, (name, states))

    def _workflows_are_accounted_for(self):
        for row in self.rows(task="order"):
            steps = self._steps(row.id).values()
            undone = {s.name for s in steps if self._callbacks["undo", (row.id, s.name)]}
            due = {s.name for s in steps if s.undo_task and s.state == "succeeded"}
            due = set() if row.state is State.SUCCEEDED else due
            self.require("each finished step is undone if its job is", undone == due, (undone, due))
            taken = [s.value for s in steps if s.kind == "receive" and s.state == "succeeded"]
            left = signals.pending(JobMetadata.load(row.metadata).of(log.WorkflowMetadata))
            sent = len(self._store.scan(signals.id_key(row.id), 9))
            is_whole = taken == [1, 2, 3][: len(taken)] and len(taken) + left == sent
            self.require("a signal is taken once or kept", is_whole, (taken, left, sent))

    def charged(self, order):
        self._charges[order] += 1
        self.require(
            "a keyed job that must not crash starts once", self._charges[order] == 1, order
        )

    def tick(self, run):
        self.callback("tick", run.tick)

    def unfinished(self):
        rows = (row for state in State if state not in FINAL for row in self.rows(state=state))
        unwinding = [record.key.partition("/")[2] for record in self._store.scan("unwind/", 99)]
        return [row for row in rows if row.task != "tick"] + [*self._store.get(unwinding).values()]

    def at_the_end(self, has_faults):
        self._only_the_bad_timed_job_suffers(has_faults)
        self._workflows_are_accounted_for()
        self._items_end_by_themselves(has_faults)
        ids = {job_id for enqueue in self.confirmed for job_id in enqueue}
        missing = ids - self._store.get(ids).keys()
        self.require("no job is lost", not missing, missing)
        for row in self.rows(task="doomed", state=State.FAILED):
            self.require("on_failure runs", self._callbacks["on_failure", row.id], row.id)
        for row in self.rows(task="charge", state=State.CANCELLED):
            self.require("on_cancel runs", self._callbacks["on_cancel", row.id], row.id)
        for row in self.rows(task="reports", state=State.SUCCEEDED):
            progress = JobMetadata.load(row.metadata).progress
            self.require("a success keeps its last progress", progress == (2, 2, ""), progress)
            lines = [line.message.strip() for line in self.app.job(row.id).logs()]
            is_whole = lines[-2:] == [f"{row.token} 1", f"{row.token} 2"]
            self.require(
                "a success has each line once", is_whole and len({*lines}) == len(lines), lines
            )
        tagged = [status.id for status in self.app.jobs(tag="report")]
        self.require(
            "a tag finds its jobs", tagged == [r.id for r in self.rows(task="reports")], tagged
        )
        for row in self.rows(task="callback"):
            batch_id = JobMetadata.load(row.metadata).of(BatchMetadata).callback_of
            self.require("`always` runs", self._callbacks["always", batch_id], batch_id)
        for row in self.rows(state=State.FAILED):
            errors = JobMetadata.load(row.metadata).errors
            self.require("the app's on_failure runs", self._callbacks["any failure", row.id], row)
            planned = row.task in ("flaky", "doomed", "member", "hangs", "crashes", "timed")
            planned |= row.task in ("order", "parcel") and errors[-1].type in ("Abort", "JobFailed")
            planned |= row.task in ("event", "paid_event", "index") and errors[-1].type == "Abort"
            self.require("only a bad job fails", planned or errors[-1].type == "Crashed", errors)
        prefixes = "unique/", "debounce/", "order/", "blocked/"
        keys = [record for prefix in prefixes for record in self._store.scan(prefix, 9)]
        self.require("an ended job holds no key", not keys, keys)
