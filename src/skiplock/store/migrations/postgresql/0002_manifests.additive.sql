-- Part of a job's idempotency key. A constant default rewrites no row.
ALTER TABLE {job} ADD COLUMN IF NOT EXISTS key_seed integer NOT NULL DEFAULT 0;
ALTER TABLE {history} ADD COLUMN IF NOT EXISTS key_seed integer NOT NULL DEFAULT 0;

-- The lines that were logged during the job's last claim.
ALTER TABLE {history} ADD COLUMN IF NOT EXISTS log text;

-- For a job that is fetched by hand: its claim number, and the options that it had before.
ALTER TABLE {job} ADD COLUMN IF NOT EXISTS own_options text;

-- For a worker that has missed heartbeats: for how many seconds other workers have seen it silent,
-- and until when. Also the sessions that a connection pooler has lately given to its heartbeats.
ALTER TABLE {worker} ADD COLUMN IF NOT EXISTS silent_for float8;
ALTER TABLE {worker} ADD COLUMN IF NOT EXISTS watched_until float8;
ALTER TABLE {worker} ADD COLUMN IF NOT EXISTS backends text;

-- What the code of each app declares, and which code each worker runs.
CREATE TABLE IF NOT EXISTS {manifest} (
    skiplock_digest varchar(32) COLLATE "C" PRIMARY KEY,
    stored_at       float8 NOT NULL,
    body            text NOT NULL
);

-- The limiters that a job uses, with its key and cost for each.
ALTER TABLE {job} ADD COLUMN IF NOT EXISTS limiters text;
ALTER TABLE {history} ADD COLUMN IF NOT EXISTS limiters text;
-- These times are seconds from the epoch.
ALTER TABLE {queue} ADD COLUMN IF NOT EXISTS paused_until float8 NOT NULL DEFAULT 0;
ALTER TABLE {group_state} ADD COLUMN IF NOT EXISTS limiters text;
ALTER TABLE {group_state} ADD COLUMN IF NOT EXISTS line_place text COLLATE "C";
ALTER TABLE {group_state} SET (fillfactor = 70);
CREATE INDEX IF NOT EXISTS {prefix}group_line ON {group_state} (line_place)
    WHERE line_place IS NOT NULL;
CREATE TABLE IF NOT EXISTS {limiter} (
    skiplock_name varchar(128) COLLATE "C" PRIMARY KEY,
    declared      text,
    overrides     text,
    paused_until  float8 NOT NULL DEFAULT 0,
    changes       bigint NOT NULL DEFAULT 0
);
CREATE TABLE IF NOT EXISTS {limiter_key} (
    skiplock_digest varchar(32) COLLATE "C" PRIMARY KEY,
    limiter         varchar(128) COLLATE "C" NOT NULL,
    name            text NOT NULL,
    admitted        text NOT NULL,
    reservations    text NOT NULL,
    paused_until    float8 NOT NULL,
    expires_at      float8 NOT NULL
) WITH (fillfactor = 70, autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false);
CREATE INDEX IF NOT EXISTS {prefix}limiter_key_expiring ON {limiter_key} (limiter, expires_at);

-- A role that could work before the upgrade can work after it.
DO $$ DECLARE given record; BEGIN FOR given IN
    SELECT a.privilege_type, a.grantee FROM pg_catalog.pg_class AS c, aclexplode(c.relacl) AS a
    WHERE c.oid = CAST('{worker}' AS regclass)
    UNION SELECT 'ALL', relowner FROM pg_catalog.pg_class WHERE oid = CAST('{worker}' AS regclass)
LOOP EXECUTE 'GRANT ' || given.privilege_type || ' ON {manifest}, {limiter}, {limiter_key} TO '
    || CASE given.grantee WHEN 0 THEN 'PUBLIC' ELSE CAST(CAST(given.grantee AS regrole) AS text) END
    ; END LOOP; END $$;
ALTER TABLE {worker} ADD COLUMN IF NOT EXISTS manifest varchar(32) COLLATE "C";
