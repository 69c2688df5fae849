-- Live jobs. A row with only queue, task and payload is a valid job.
-- Times are seconds from the epoch.
CREATE TABLE {job} (
    id          INTEGER PRIMARY KEY AUTOINCREMENT,
    created_at  REAL NOT NULL DEFAULT ({now}),
    run_at      REAL NOT NULL DEFAULT ({now}),
    started_at  REAL,
    worker      INTEGER NOT NULL DEFAULT 0,
    claim       INTEGER NOT NULL DEFAULT 0,
    failures    INTEGER NOT NULL DEFAULT 0,
    rescues     INTEGER NOT NULL DEFAULT 0,
    open_starts INTEGER NOT NULL DEFAULT 0,
    priority    INTEGER NOT NULL DEFAULT 0,
    cancelling  INTEGER NOT NULL DEFAULT 0,
    state       TEXT NOT NULL DEFAULT 'scheduled',
    queue       TEXT NOT NULL,
    task        TEXT,
    waits_for   TEXT,
    payload     TEXT NOT NULL,
    options     TEXT,
    headers     TEXT,
    errors      TEXT
) STRICT;
CREATE INDEX {namespace}job_ready ON {job} (queue, priority DESC, id) WHERE state = 'ready';
CREATE INDEX {namespace}job_scheduled ON {job} (run_at) WHERE state = 'scheduled';
CREATE INDEX {namespace}job_running ON {job} (worker) WHERE state = 'running';
CREATE INDEX {namespace}job_blocked ON {job} (waits_for) WHERE waits_for IS NOT NULL;

CREATE TABLE {history} (
    id          INTEGER PRIMARY KEY,
    created_at  REAL NOT NULL,
    run_at      REAL NOT NULL,
    started_at  REAL,
    finished_at REAL NOT NULL,
    expires_at  REAL,
    claim       INTEGER NOT NULL,
    failures    INTEGER NOT NULL,
    priority    INTEGER NOT NULL,
    state       TEXT NOT NULL,
    queue       TEXT NOT NULL,
    task        TEXT,
    payload     TEXT NOT NULL,
    options     TEXT,
    headers     TEXT,
    errors      TEXT,
    result      TEXT
) STRICT;
CREATE INDEX {namespace}history_expiring ON {history} (expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE {queue} (
    name      TEXT NOT NULL PRIMARY KEY,
    declared  TEXT,
    overrides TEXT,
    paused    INTEGER NOT NULL DEFAULT 0
) STRICT;

CREATE TABLE {worker} (
    id         INTEGER PRIMARY KEY,
    name       TEXT NOT NULL,
    lease      REAL NOT NULL,
    started_at REAL NOT NULL,
    seen_at    REAL NOT NULL
) STRICT;

CREATE TABLE {migration} (skiplock_version INTEGER PRIMARY KEY) STRICT;
