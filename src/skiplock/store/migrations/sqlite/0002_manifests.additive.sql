-- Part of a job's idempotency key. A constant default rewrites no row.
ALTER TABLE {job} ADD COLUMN key_seed INTEGER NOT NULL DEFAULT 0;
ALTER TABLE {history} ADD COLUMN key_seed INTEGER NOT NULL DEFAULT 0;

-- The lines that were logged during the job's last claim.
ALTER TABLE {history} ADD COLUMN log TEXT;

-- For a job that is fetched by hand: its claim number, and the options that it had before.
ALTER TABLE {job} ADD COLUMN own_options TEXT;

-- For a worker that has missed heartbeats: for how many seconds other workers have seen it silent,
-- and until when. Also the sessions that a connection pooler has lately given to its heartbeats.
ALTER TABLE {worker} ADD COLUMN silent_for REAL;
ALTER TABLE {worker} ADD COLUMN watched_until REAL;
ALTER TABLE {worker} ADD COLUMN backends TEXT;

-- What the code of each app declares, and which code each worker runs.
CREATE TABLE IF NOT EXISTS {manifest} (
    skiplock_digest TEXT NOT NULL PRIMARY KEY,
    stored_at       REAL NOT NULL,
    body            TEXT NOT NULL
) STRICT;
ALTER TABLE {worker} ADD COLUMN manifest TEXT;

-- The limiters that a job uses, with its key and cost for each.
ALTER TABLE {job} ADD COLUMN limiters TEXT;
ALTER TABLE {history} ADD COLUMN limiters TEXT;
-- How many of a job's first claims only derived its keys.
ALTER TABLE {job} ADD COLUMN derived INTEGER;
-- These times are seconds from the epoch.
ALTER TABLE {queue} ADD COLUMN paused_until REAL NOT NULL DEFAULT 0;
ALTER TABLE {group_state} ADD COLUMN limiters TEXT;
ALTER TABLE {group_state} ADD COLUMN line_place TEXT;
CREATE INDEX {namespace}group_line ON {group_state} (line_place) WHERE line_place IS NOT NULL;
CREATE TABLE IF NOT EXISTS {limiter} (
    skiplock_name TEXT NOT NULL PRIMARY KEY,
    declared      TEXT,
    overrides     TEXT,
    paused_until  REAL NOT NULL DEFAULT 0,
    changes       INTEGER NOT NULL DEFAULT 0
) STRICT;
CREATE TABLE IF NOT EXISTS {limiter_key} (
    skiplock_digest TEXT NOT NULL PRIMARY KEY,
    limiter         TEXT NOT NULL,
    name            TEXT NOT NULL,
    admitted        TEXT NOT NULL,
    reservations    TEXT NOT NULL,
    paused_until    REAL NOT NULL,
    expires_at      REAL NOT NULL
) STRICT, WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS {namespace}limiter_key_expiring ON {limiter_key} (limiter, expires_at);

-- Durable functions, and the updates that any job emits. Times are seconds from the epoch.
CREATE TABLE IF NOT EXISTS {job_record} (
    job           INTEGER NOT NULL,
    skiplock_name TEXT NOT NULL,
    claim         INTEGER NOT NULL,
    began         REAL NOT NULL,
    written_at    REAL NOT NULL,
    check_at      REAL,
    place         TEXT,
    title         TEXT,
    secret        TEXT,
    arguments     TEXT,
    value         TEXT
) STRICT;
CREATE UNIQUE INDEX IF NOT EXISTS {namespace}record_job ON {job_record} (job, skiplock_name);
CREATE INDEX IF NOT EXISTS {namespace}record_due ON {job_record} (check_at)
    WHERE check_at IS NOT NULL;
CREATE TABLE IF NOT EXISTS {job_wait} (
    job           INTEGER NOT NULL,
    skiplock_slot INTEGER NOT NULL,
    claim         INTEGER NOT NULL,
    address       INTEGER,
    due_at        REAL,
    written_at    REAL NOT NULL,
    check_at      REAL NOT NULL,
    kind          TEXT NOT NULL,
    title         TEXT NOT NULL,
    secret        TEXT,
    detail        TEXT
) STRICT;
CREATE UNIQUE INDEX IF NOT EXISTS {namespace}wait_job ON {job_wait} (job, skiplock_slot);
CREATE INDEX IF NOT EXISTS {namespace}wait_address ON {job_wait} (address)
    WHERE address IS NOT NULL;
CREATE INDEX IF NOT EXISTS {namespace}wait_due ON {job_wait} (check_at);
CREATE TABLE IF NOT EXISTS {job_signal} (
    id              INTEGER PRIMARY KEY,
    address         INTEGER NOT NULL,
    sent_at         REAL NOT NULL,
    expires_at      REAL NOT NULL,
    check_at        REAL NOT NULL,
    skiplock_digest TEXT,
    value           TEXT
) STRICT;
CREATE INDEX IF NOT EXISTS {namespace}signal_address ON {job_signal} (address, id);
CREATE INDEX IF NOT EXISTS {namespace}signal_due ON {job_signal} (check_at);
CREATE TABLE IF NOT EXISTS {job_cleanup} (
    id           INTEGER PRIMARY KEY,
    job          INTEGER NOT NULL,
    check_at     REAL NOT NULL,
    discards     INTEGER NOT NULL,
    skiplock_tag TEXT NOT NULL
) STRICT;
CREATE INDEX IF NOT EXISTS {namespace}cleanup_due ON {job_cleanup} (check_at);
CREATE INDEX IF NOT EXISTS {namespace}cleanup_job ON {job_cleanup} (job);
-- The offsets of a job's progress report, and of the last value that it emitted.
ALTER TABLE {progress} ADD COLUMN report_offset TEXT;
ALTER TABLE {progress} ADD COLUMN value_offset TEXT;
-- Whether a durable function waits for the workflow, and whether a step follows a clean-up step.
ALTER TABLE {workflow} ADD COLUMN joined INTEGER NOT NULL DEFAULT 0;
ALTER TABLE {step} ADD COLUMN cleans_up INTEGER NOT NULL DEFAULT 0;

-- What an operator has asked a worker to do, and the log of operators' actions and workers' deaths.
ALTER TABLE {worker} ADD COLUMN command TEXT;
CREATE TABLE IF NOT EXISTS {activity} (
    id              INTEGER PRIMARY KEY,
    written_at      REAL NOT NULL,
    actor           TEXT NOT NULL,
    skiplock_action TEXT NOT NULL,
    outcome         TEXT,
    rescued         TEXT
) STRICT;
CREATE INDEX IF NOT EXISTS {namespace}activity_time ON {activity} (written_at);
