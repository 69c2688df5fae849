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
-- How many of a job's first claims only derived its keys.
ALTER TABLE {job} ADD COLUMN IF NOT EXISTS derived integer;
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

-- Durable functions, and the updates that any job emits. Times are seconds from the epoch.
CREATE TABLE IF NOT EXISTS {job_record} (
    job           bigint NOT NULL,
    claim         bigint NOT NULL,
    began         float8 NOT NULL,
    written_at    float8 NOT NULL,
    check_at      float8,
    skiplock_name varchar(96) COLLATE "C" NOT NULL,
    place         text,
    title         text,
    secret        text,
    arguments     text,
    value         text,
    PRIMARY KEY (job, skiplock_name)
) WITH (vacuum_truncate = false);
CREATE INDEX IF NOT EXISTS {prefix}record_due ON {job_record} (check_at) WHERE check_at IS NOT NULL;
CREATE TABLE IF NOT EXISTS {job_wait} (
    job           bigint NOT NULL,
    claim         bigint NOT NULL,
    address       bigint,
    due_at        float8,
    written_at    float8 NOT NULL,
    check_at      float8 NOT NULL,
    skiplock_slot integer NOT NULL,
    kind          text NOT NULL,
    title         text NOT NULL,
    secret        text,
    detail        text,
    PRIMARY KEY (job, skiplock_slot)
) WITH (autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false);
CREATE INDEX IF NOT EXISTS {prefix}wait_address ON {job_wait} (address) WHERE address IS NOT NULL;
CREATE INDEX IF NOT EXISTS {prefix}wait_due ON {job_wait} (check_at);
CREATE TABLE IF NOT EXISTS {job_signal} (
    id              bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    address         bigint NOT NULL,
    sent_at         float8 NOT NULL,
    expires_at      float8 NOT NULL,
    check_at        float8 NOT NULL,
    skiplock_digest varchar(32) COLLATE "C",
    value           text
) WITH (autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false);
CREATE INDEX IF NOT EXISTS {prefix}signal_address ON {job_signal} (address, id);
CREATE INDEX IF NOT EXISTS {prefix}signal_due ON {job_signal} (check_at);
CREATE TABLE IF NOT EXISTS {job_cleanup} (
    id           bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    job          bigint NOT NULL,
    check_at     float8 NOT NULL,
    discards     smallint NOT NULL,
    skiplock_tag varchar(8) COLLATE "C" NOT NULL
) WITH (vacuum_truncate = false);
CREATE INDEX IF NOT EXISTS {prefix}cleanup_due ON {job_cleanup} (check_at);
CREATE INDEX IF NOT EXISTS {prefix}cleanup_job ON {job_cleanup} (job);
-- The offsets of a job's progress report, and of the last value that it emitted.
ALTER TABLE {progress} ADD COLUMN IF NOT EXISTS report_offset text;
ALTER TABLE {progress} ADD COLUMN IF NOT EXISTS value_offset text;
-- Whether a durable function waits for the workflow, and whether a step follows a clean-up step.
ALTER TABLE {workflow} ADD COLUMN IF NOT EXISTS joined smallint NOT NULL DEFAULT 0;
ALTER TABLE {step} ADD COLUMN IF NOT EXISTS cleans_up smallint NOT NULL DEFAULT 0;

-- What an operator has asked a worker to do, and the log of operators' actions and workers' deaths.
ALTER TABLE {worker} ADD COLUMN IF NOT EXISTS command text;
CREATE TABLE IF NOT EXISTS {activity} (
    id              bigint PRIMARY KEY,
    written_at      float8 NOT NULL,
    actor           text NOT NULL,
    skiplock_action text NOT NULL,
    outcome         text,
    rescued         text
) WITH (vacuum_truncate = false);
CREATE INDEX IF NOT EXISTS {prefix}activity_time ON {activity} (written_at);

-- A role that could work before the upgrade can work after it.
DO $$ DECLARE given record; BEGIN FOR given IN
    SELECT a.privilege_type, a.grantee FROM pg_catalog.pg_class AS c, aclexplode(c.relacl) AS a
    WHERE c.oid = CAST('{worker}' AS regclass)
    UNION SELECT 'ALL', relowner FROM pg_catalog.pg_class WHERE oid = CAST('{worker}' AS regclass)
LOOP EXECUTE 'GRANT ' || given.privilege_type || ' ON {manifest}, {limiter}, {limiter_key}, '
    || '{job_record}, {job_wait}, {job_signal}, {job_cleanup}, {activity} TO '
    || CASE given.grantee WHEN 0 THEN 'PUBLIC' ELSE CAST(CAST(given.grantee AS regrole) AS text) END
    ; END LOOP; END $$;

-- The HTTP APIs of Supabase and Neon run visitors' requests as these roles, and default privileges
-- may give the roles every new table. A role that can log in is the application's own, and is left.
-- A privilege on the table of versions is of no use to a visitor, so it was granted on all tables at
-- once. It is revoked from each older table that has no policy and still has all such privileges.
DO $$ DECLARE web record; relation record; blanket text[]; BEGIN FOR web IN
    SELECT oid, quote_ident(rolname) AS name FROM pg_catalog.pg_roles
    WHERE rolname IN ('anon', 'anonymous', 'authenticated') AND NOT rolcanlogin
      AND oid <> (SELECT relowner FROM pg_catalog.pg_class WHERE oid = CAST('{job}' AS regclass))
LOOP EXECUTE 'REVOKE ALL ON {manifest}, {limiter}, {limiter_key}, {job_record}, {job_wait}, '
    || '{job_signal}, {job_cleanup}, {activity} FROM ' || web.name || ' CASCADE'
    ; EXECUTE 'REVOKE ALL ON SEQUENCE ' || pg_get_serial_sequence('{job_signal}', 'id') || ', '
    || pg_get_serial_sequence('{job_cleanup}', 'id') || ' FROM ' || web.name || ' CASCADE'
    ; SELECT array_agg(a.privilege_type) INTO blanket
    FROM pg_catalog.pg_class AS c, aclexplode(c.relacl) AS a
    WHERE c.oid = CAST('{migration}' AS regclass) AND a.grantee = web.oid
    ; FOR relation IN
        SELECT CAST(CAST(c.oid AS regclass) AS text) AS name, (
            SELECT string_agg(CAST(CAST(s.oid AS regclass) AS text), ', ')
            FROM pg_catalog.pg_depend AS d JOIN pg_catalog.pg_class AS s ON s.oid = d.objid
            WHERE d.refobjid = c.oid AND d.classid = s.tableoid AND s.relkind = 'S'
        ) AS sequences
        FROM pg_catalog.pg_class AS c
        WHERE c.oid = ANY(CAST(ARRAY[
            '{job}', '{history}', '{queue}', '{group_state}', '{unique_key}', '{schedule}',
            '{subscription}', '{workflow}', '{step}', '{step_news}', '{progress}', '{log}',
            '{tally}', '{census}', '{task}', '{worker}', '{migration}'
        ] AS regclass[]))
          AND blanket <@ ARRAY(SELECT privilege_type FROM aclexplode(c.relacl) WHERE grantee = web.oid)
          AND NOT (c.relrowsecurity AND c.oid IN (SELECT polrelid FROM pg_catalog.pg_policy))
    LOOP EXECUTE 'REVOKE ' || array_to_string(blanket, ', ') || ' ON ' || relation.name
        || ' FROM ' || web.name || ' CASCADE'
        ; IF relation.sequences IS NOT NULL THEN
            EXECUTE 'REVOKE ALL ON SEQUENCE ' || relation.sequences || ' FROM ' || web.name || ' CASCADE'
        ; END IF; END LOOP; END LOOP; END $$;
ALTER TABLE {worker} ADD COLUMN IF NOT EXISTS manifest varchar(32) COLLATE "C";
