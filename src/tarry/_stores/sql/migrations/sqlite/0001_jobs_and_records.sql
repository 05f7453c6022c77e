CREATE TABLE {jobs} (
    seq INTEGER PRIMARY KEY,
    id TEXT NOT NULL,
    task TEXT NOT NULL,
    queue TEXT NOT NULL,
    priority INTEGER NOT NULL,
    owner TEXT,
    enqueued_at REAL NOT NULL,
    state TEXT NOT NULL,
    due REAL NOT NULL,
    watched INTEGER NOT NULL DEFAULT 0,
    gate TEXT,
    attempt INTEGER NOT NULL DEFAULT 0,
    token TEXT,
    started_at REAL,
    finished_at REAL,
    notes BLOB NOT NULL,
    result BLOB,
    payload BLOB NOT NULL
);

CREATE UNIQUE INDEX {jobs_id} ON {jobs} (id);

-- The other indexes are partial, so that a plain enqueue writes only to the next one.
CREATE INDEX {jobs_ready} ON {jobs} (queue, priority DESC, due) WHERE state = 'ready';

CREATE INDEX {jobs_running} ON {jobs} (queue) WHERE state = 'running';

CREATE INDEX {jobs_listed} ON {jobs} (state, queue, task, id)
    WHERE state NOT IN ('ready', 'running');

CREATE INDEX {jobs_timed} ON {jobs} (state, due) WHERE state NOT IN ('ready', 'running');

CREATE INDEX {jobs_gated} ON {jobs} (gate, priority DESC, due) WHERE gate IS NOT NULL;

CREATE INDEX {jobs_owned} ON {jobs} (owner, id) WHERE owner IS NOT NULL;

-- The number of jobs in each state. Ready and running jobs are counted from their indexes.
CREATE TABLE {tallies} (
    state TEXT NOT NULL,
    queue TEXT NOT NULL,
    task TEXT NOT NULL,
    n INTEGER NOT NULL,
    PRIMARY KEY (state, queue, task)
) WITHOUT ROWID;

CREATE TABLE {records} (
    name TEXT NOT NULL PRIMARY KEY,
    expires REAL,
    value BLOB NOT NULL
);

CREATE INDEX {records_expiring} ON {records} (expires) WHERE expires IS NOT NULL;
