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

-- Tells these tables from those of the same name on another server.
ALTER TABLE {migration} ADD COLUMN installation VARCHAR(36) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;
UPDATE {migration} SET installation = UUID() WHERE skiplock_version = 1 AND installation IS NULL;
