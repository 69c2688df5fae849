-- Live jobs. A row with only queue, task and payload is a valid job.
CREATE TABLE {job} (
    id          bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    created_at  timestamptz NOT NULL DEFAULT statement_timestamp(),
    run_at      timestamptz NOT NULL DEFAULT statement_timestamp(),
    started_at  timestamptz,
    worker      bigint NOT NULL DEFAULT 0,
    claim       integer NOT NULL DEFAULT 0,
    failures    integer NOT NULL DEFAULT 0,
    rescues     integer NOT NULL DEFAULT 0,
    open_starts smallint NOT NULL DEFAULT 0,
    priority    smallint NOT NULL DEFAULT 0,
    cancelling  boolean NOT NULL DEFAULT false,
    state       text COLLATE "C" NOT NULL DEFAULT 'scheduled',
    queue       varchar(128) COLLATE "C" NOT NULL,
    task        varchar(128) COLLATE "C",
    waits_for   text COLLATE "C",
    payload     text NOT NULL,
    options     text,
    headers     text,
    errors      text
) WITH (
    -- Every row dies within moments, so vacuum by count, at full speed, and without the
    -- exclusive lock that trimming the file takes.
    autovacuum_vacuum_scale_factor = 0.02,
    autovacuum_vacuum_threshold = 5000,
    autovacuum_vacuum_cost_delay = 0,
    vacuum_truncate = false
);
CREATE INDEX {prefix}job_ready ON {job} (queue, (-priority), id) WHERE state = 'ready';
CREATE INDEX {prefix}job_scheduled ON {job} (run_at) WHERE state = 'scheduled';
CREATE INDEX {prefix}job_running ON {job} (worker) WHERE state = 'running';
CREATE INDEX {prefix}job_blocked ON {job} (waits_for) WHERE waits_for IS NOT NULL;

CREATE TABLE {history} (
    id          bigint PRIMARY KEY,
    created_at  timestamptz NOT NULL,
    run_at      timestamptz NOT NULL,
    started_at  timestamptz,
    finished_at timestamptz NOT NULL,
    expires_at  timestamptz,
    claim       integer NOT NULL,
    failures    integer NOT NULL,
    priority    smallint NOT NULL,
    state       text COLLATE "C" NOT NULL,
    queue       varchar(128) COLLATE "C" NOT NULL,
    task        varchar(128) COLLATE "C",
    payload     text NOT NULL,
    options     text,
    headers     text,
    errors      text,
    result      text
);
CREATE INDEX {prefix}history_expiring ON {history} (expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE {queue} (
    name      varchar(128) COLLATE "C" PRIMARY KEY,
    declared  text,
    overrides text,
    paused    boolean NOT NULL DEFAULT false
);

CREATE TABLE {worker} (
    id         bigint PRIMARY KEY,
    name       text NOT NULL,
    lease      float8 NOT NULL,
    started_at timestamptz NOT NULL,
    seen_at    timestamptz NOT NULL
);

CREATE TABLE {migration} (skiplock_version integer PRIMARY KEY);
