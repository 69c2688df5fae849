"""Reading the jobs from Skiplock's tables and pgmq's, with SQL that is not the store's own."""

import json

from skiplock.db.dialects import DIALECTS
from skiplock.db.url import parse_url
from tests.soak.story import Row
from tests.support.servers import execute


def dialect_of(url):
    return DIALECTS[parse_url(url).kind]("skiplock", "")


def jobs(url, pgmq_queues):
    """Yield (key, row) for each job, whether or not it has ended."""
    d = dialect_of(url)
    endings = {d.job: "NULL, NULL", d.history: f"{d.epoch('finished_at')}, result"}
    for table, ending in endings.items():
        select = f"SELECT payload, origin, id, state, failures, errors, {ending} FROM {table}"
        for payload, origin, *head, errors, at, result in execute(url, select):
            tick = json.loads(origin or "{}").get("tick")
            key = -round(tick) if tick else json.loads(payload)["key"]
            yield key, Row(*head, _reasons(errors), at, json.loads(result or "null"))
    for queue in pgmq_queues:
        yield from _messages(url, queue)


def _messages(url, queue):
    select = f"""
        SELECT msg_id, message, headers, NULL FROM pgmq.q_{queue}
        UNION ALL
        SELECT msg_id, message, headers, date_part('epoch', archived_at) FROM pgmq.a_{queue}"""
    for id, body, headers, at in execute(url, select):
        header = (headers or {}).get
        state = (header("skiplock-state") or "completed") if at else "scheduled"
        failures, reasons = int(header("skiplock-failures") or 0), header("skiplock-errors")
        yield body["key"], Row(id, state, failures, _reasons(reasons), at, None, on_pgmq=True)


def _reasons(errors):
    return [f"{error['type']}: {error['message']}" for error in json.loads(errors or "[]")]


def has_work_left(url, pgmq_queues):
    d = dialect_of(url)
    tables = [d.job, d.step_news, d.job_cleanup, *(f"pgmq.q_{queue}" for queue in pgmq_queues)]
    selects = " UNION ALL ".join(f"SELECT 1 FROM {table}" for table in tables)
    return bool(execute(url, f"{selects} LIMIT 1"))
