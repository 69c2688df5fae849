-- Part of a job's idempotency key. A last column with a constant default rewrites no row.
ALTER TABLE {job} ADD COLUMN key_seed INT NOT NULL DEFAULT 0;
ALTER TABLE {history} ADD COLUMN key_seed INT NOT NULL DEFAULT 0;

-- The lines that were logged during the job's last claim.
ALTER TABLE {history} ADD COLUMN log MEDIUMTEXT;

-- For a job that is fetched by hand: its claim number, and the options that it had before.
ALTER TABLE {job} ADD COLUMN own_options LONGTEXT;

-- For a worker that has missed heartbeats: for how many seconds other workers have seen it silent,
-- and until when. Also the sessions that a connection pooler has lately given to its heartbeats.
ALTER TABLE {worker} ADD COLUMN silent_for DOUBLE;
ALTER TABLE {worker} ADD COLUMN watched_until DOUBLE;
ALTER TABLE {worker} ADD COLUMN backends TEXT;

-- What the code of each app declares, and which code each worker runs.
CREATE TABLE IF NOT EXISTS {manifest} (
    skiplock_digest VARCHAR(32) NOT NULL PRIMARY KEY,
    stored_at       DOUBLE NOT NULL,
    body            LONGTEXT NOT NULL
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;
ALTER TABLE {worker} ADD COLUMN manifest VARCHAR(32);

-- The limiters that a job uses, with its key and cost for each.
ALTER TABLE {job} ADD COLUMN limiters MEDIUMTEXT;
ALTER TABLE {history} ADD COLUMN limiters MEDIUMTEXT;
-- How many of a job's first claims only derived its keys.
ALTER TABLE {job} ADD COLUMN derived INT;
-- These times are seconds from the epoch.
ALTER TABLE {queue} ADD COLUMN paused_until DOUBLE NOT NULL DEFAULT 0;
ALTER TABLE {group_state} ADD COLUMN limiters MEDIUMTEXT, ADD COLUMN line_place VARCHAR(64);
-- In the same statement, the index would make the server copy the table.
ALTER TABLE {group_state} ADD INDEX group_line (line_place);
CREATE TABLE IF NOT EXISTS {limiter} (
    skiplock_name VARCHAR(128) NOT NULL PRIMARY KEY,
    declared      MEDIUMTEXT,
    overrides     MEDIUMTEXT,
    paused_until  DOUBLE NOT NULL DEFAULT 0,
    changes       BIGINT NOT NULL DEFAULT 0
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;
CREATE TABLE IF NOT EXISTS {limiter_key} (
    skiplock_digest VARCHAR(32) NOT NULL PRIMARY KEY,
    limiter         VARCHAR(128) NOT NULL,
    name            VARCHAR(255) NOT NULL,
    admitted        TEXT NOT NULL,
    reservations    MEDIUMTEXT NOT NULL,
    paused_until    DOUBLE NOT NULL,
    expires_at      DOUBLE NOT NULL,
    INDEX limiter_key_expiring (limiter, expires_at)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;

-- Durable functions, and the updates that any job emits. Times are seconds from the epoch.
CREATE TABLE IF NOT EXISTS {job_record} (
    job           BIGINT NOT NULL,
    skiplock_name VARCHAR(96) NOT NULL,
    claim         BIGINT NOT NULL,
    began         DOUBLE NOT NULL,
    written_at    DOUBLE NOT NULL,
    check_at      DOUBLE,
    place         TEXT,
    title         TEXT,
    secret        TEXT,
    arguments     MEDIUMTEXT,
    value         LONGTEXT,
    PRIMARY KEY (job, skiplock_name),
    INDEX record_due (check_at)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;
CREATE TABLE IF NOT EXISTS {job_wait} (
    job           BIGINT NOT NULL,
    skiplock_slot INT NOT NULL,
    claim         BIGINT NOT NULL,
    address       BIGINT,
    due_at        DOUBLE,
    written_at    DOUBLE NOT NULL,
    check_at      DOUBLE NOT NULL,
    kind          VARCHAR(16) NOT NULL,
    title         TEXT NOT NULL,
    secret        TEXT,
    detail        MEDIUMTEXT,
    PRIMARY KEY (job, skiplock_slot),
    INDEX wait_address (address),
    INDEX wait_due (check_at)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;
CREATE TABLE IF NOT EXISTS {job_signal} (
    id              BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY,
    address         BIGINT NOT NULL,
    sent_at         DOUBLE NOT NULL,
    expires_at      DOUBLE NOT NULL,
    check_at        DOUBLE NOT NULL,
    skiplock_digest VARCHAR(32),
    value           LONGTEXT,
    INDEX signal_address (address, id),
    INDEX signal_due (check_at)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;
CREATE TABLE IF NOT EXISTS {job_cleanup} (
    id           BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY,
    job          BIGINT NOT NULL,
    check_at     DOUBLE NOT NULL,
    discards     SMALLINT NOT NULL,
    skiplock_tag VARCHAR(8) NOT NULL,
    INDEX cleanup_due (check_at),
    INDEX cleanup_job (job)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;
-- The offsets of a job's progress report, and of the last value that it emitted.
ALTER TABLE {progress} ADD COLUMN report_offset VARCHAR(40), ADD COLUMN value_offset VARCHAR(40);
-- Whether a durable function waits for the workflow, and whether a step follows a clean-up step.
ALTER TABLE {workflow} ADD COLUMN joined SMALLINT NOT NULL DEFAULT 0;
ALTER TABLE {step} ADD COLUMN cleans_up SMALLINT NOT NULL DEFAULT 0;

-- What an operator has asked a worker to do, and the log of operators' actions and workers' deaths.
ALTER TABLE {worker} ADD COLUMN command VARCHAR(16);
CREATE TABLE IF NOT EXISTS {activity} (
    id              BIGINT NOT NULL PRIMARY KEY,
    written_at      DOUBLE NOT NULL,
    actor           TEXT NOT NULL,
    skiplock_action TEXT NOT NULL,
    outcome         TEXT,
    rescued         TEXT,
    INDEX activity_time (written_at)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;

-- Tells these tables from those of the same name on another server.
ALTER TABLE {migration} ADD COLUMN installation VARCHAR(36) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;
UPDATE {migration} SET installation = UUID() WHERE skiplock_version = 1 AND installation IS NULL;
