-- DDL commits by itself here, so every statement must be safe to run again after an interruption.
-- Names are binary, because every text collation treats some different names as equal.
-- `rest` is the state, unless that is ready or running. So a claim does not change its indexes.
-- Each index that an outcome changes makes every job slower. So one index, `line`, holds active
-- jobs by queue and the others by time. And `gated` ignores the time of a job in no wait queue.
-- `place` replaces a descending index, which MariaDB lacks before 10.8.
CREATE TABLE IF NOT EXISTS {jobs} (
    id VARBINARY(255) NOT NULL PRIMARY KEY,
    seq BIGINT NOT NULL AUTO_INCREMENT,
    task VARBINARY(255) NOT NULL,
    queue VARBINARY(255) NOT NULL,
    priority INTEGER NOT NULL,
    owner VARBINARY(255),
    enqueued_at DOUBLE NOT NULL,
    state VARBINARY(9) NOT NULL,
    due DOUBLE NOT NULL,
    watched TINYINT NOT NULL DEFAULT 0,
    gate VARBINARY(700),
    attempt INTEGER NOT NULL DEFAULT 0,
    token VARBINARY(128),
    started_at DOUBLE,
    finished_at DOUBLE,
    notes LONGBLOB NOT NULL,
    result LONGBLOB,
    payload LONGBLOB NOT NULL,
    rest VARBINARY(9) AS (IF(state IN (_binary'ready', _binary'running'), NULL, state)) STORED,
    place INTEGER AS (-priority) STORED,
    rest_due DOUBLE AS (IF(state IN (_binary'ready', _binary'running'), 0, due)) STORED,
    gate_due DOUBLE AS (IF(gate IS NULL, 0, due)) STORED,
    KEY inserted (seq),
    KEY line (state, rest_due, queue, place, due, seq),
    KEY listed (rest, queue, task, id),
    KEY gated (gate, place, gate_due, seq),
    KEY owned (owner, id)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- Changes to the job counts, except ready and running. Writers only append, so none has to wait.
CREATE TABLE IF NOT EXISTS {tallies} (
    seq BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY,
    state VARBINARY(9) NOT NULL,
    queue VARBINARY(255) NOT NULL,
    task VARBINARY(255) NOT NULL,
    n BIGINT NOT NULL
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

CREATE TABLE IF NOT EXISTS {records} (
    name VARBINARY(700) NOT NULL PRIMARY KEY,
    expires DOUBLE,
    value LONGBLOB NOT NULL,
    KEY expiring (expires)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;
