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
