"""Checks of who may use the tables on PostgreSQL, and of which rows they see."""

from skiplock.monitor.doctor import pgmq
from skiplock.monitor.doctor.exam import Exam, Verdict, Verdicts
from skiplock.monitor.words import listed
from skiplock.store import row_security as security

# The roles as which the HTTP APIs of Supabase and Neon run visitors' requests.
WEB_ROLES = ("anon", "anonymous", "authenticated")


def grants(exam: Exam) -> Verdicts:
    d = exam.dialect
    rows = exam.rows(
        f"""SELECT COALESCE(CAST(r.rolname AS text), 'PUBLIC'), COALESCE(r.rolcanlogin, FALSE),
                   bool_or(NOT c.relrowsecurity AND a.privilege_type <> 'INSERT')
            FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace,
                 aclexplode(c.relacl) AS a LEFT JOIN pg_roles AS r ON r.oid = a.grantee
            WHERE {d.among("n.nspname || '.' || c.relname", ":names")} AND a.grantee <> c.relowner
              AND a.privilege_type IN ('SELECT', 'INSERT', 'UPDATE', 'DELETE')
            GROUP BY 1, 2 ORDER BY 1""",
        names=d.pack(list(security.own_tables(d))),
    )
    if exposed := [
        role
        for role, may_log_in, sees_rows in rows
        if sees_rows and (role == "PUBLIC" or (role in WEB_ROLES and not may_log_in))
    ]:
        yield Verdict(
            "warning",
            f"{listed(exposed)} may read or change jobs, and an HTTP API such as Supabase's "
            "lets visitors act as such a role.",
            f"Run REVOKE ALL ON <table> FROM {', '.join(exposed)} for each of Skiplock's tables.",
        )
    roles = listed(["their owner", *(role for role, _, _ in rows)], most=20)
    yield Verdict("ok", f"The tables are granted to {roles}.")


def row_security(exam: Exam) -> Verdicts:
    needs = {**security.own_tables(exam.dialect), **security.pgmq_tables(pgmq.queue_names(exam))}
    wholly, partly = exam.run(security.find, needs)
    if wholly:
        found = f"Row-level security hides the rows of {listed(wholly)} from this role."
        yield Verdict("problem", found, security.REMEDY)
    if partly:
        found = f"Row-level security filters {listed(partly)}, and a hidden job is never run."
        yield Verdict("warning", found, security.REMEDY)
    yield Verdict("ok", "It hides no row from this role.")


CHECKS = (grants, row_security)
