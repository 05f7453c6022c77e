-- Vacuum starts at a number of dead rows, not at a share of the table. Dead rows slow claims down
-- however large the table is, because they are at the front of each queue.
-- Vacuum must not truncate the table, because that would block every worker.
-- The primary key keeps free space for the two entries that a claim and an outcome will add.
CREATE TABLE {jobs} (
    seq bigint GENERATED ALWAYS AS IDENTITY,
    enqueued_at float8 NOT NULL,
    due float8 NOT NULL,
    started_at float8,
    finished_at float8,
    priority integer NOT NULL,
    attempt integer NOT NULL DEFAULT 0,
    watched boolean NOT NULL DEFAULT false,
    id text COLLATE "C" PRIMARY KEY WITH (fillfactor = 33),
    state text COLLATE "C" NOT NULL,
    queue text COLLATE "C" NOT NULL,
    task text COLLATE "C" NOT NULL,
    owner text COLLATE "C",
    gate text COLLATE "C",
    token text COLLATE "C",
    notes bytea NOT NULL,
    result bytea,
    payload bytea NOT NULL
) WITH (
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 20000,
    autovacuum_vacuum_cost_limit = 2000, vacuum_index_cleanup = on, vacuum_truncate = off
);

-- The other indexes are partial, so that a plain enqueue writes only to the next one.
CREATE INDEX {jobs_ready} ON {jobs} (queue, priority DESC, due, seq) WHERE state = 'ready';

CREATE INDEX {jobs_running} ON {jobs} (queue) WHERE state = 'running';

-- "POSIX" sorts like "C". But the planner sees a difference, so it never uses the primary key here.
CREATE INDEX {jobs_listed} ON {jobs} (state, queue, task, id COLLATE "POSIX")
    WHERE state NOT IN ('ready', 'running');

CREATE INDEX {jobs_owned} ON {jobs} (owner, id COLLATE "POSIX") WHERE owner IS NOT NULL;

CREATE INDEX {jobs_timed} ON {jobs} (state, due) WHERE state NOT IN ('ready', 'running');

CREATE INDEX {jobs_gated} ON {jobs} (gate, priority DESC, due, seq) WHERE gate IS NOT NULL;

-- Changes to the job counts, except ready and running. Writers only append, so none has to wait.
CREATE TABLE {tallies} (
    seq bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    n bigint NOT NULL,
    state text COLLATE "C" NOT NULL,
    queue text COLLATE "C" NOT NULL,
    task text COLLATE "C" NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);

CREATE TABLE {records} (
    expires float8,
    name text COLLATE "C" PRIMARY KEY,
    value bytea NOT NULL
) WITH (
    fillfactor = 80, autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 1000,
    autovacuum_vacuum_cost_limit = 2000, vacuum_truncate = off
);

CREATE INDEX {records_expiring} ON {records} (expires) WHERE expires IS NOT NULL;
