"""`skiplock migrate`."""

import click

from skiplock import Skiplock
from skiplock.cli.connecting import AppCommand, with_database
from skiplock.cli.terminal import Mistake


@click.command(cls=AppCommand)
@click.argument("app", required=False)
@click.option("--sql", is_flag=True, help="Print the script instead, without connecting.")
@click.option(
    "--after",
    type=click.IntRange(min=0),
    metavar="N",
    help="With --sql: start from a database that is at version N.",
)
@click.option(
    "--to",
    type=click.IntRange(min=1),
    metavar="N",
    help="Stop at version N of the schema, and not at the newest.",
)
@with_database
def migrate(jobs: Skiplock, sql: bool, after: int | None, to: int | None) -> None:
    """Create or upgrade Skiplock's tables.

    The database is that of APP (module:name or path/to/file.py:name), or the one at --url.
    """
    if after is not None and not sql:
        raise Mistake("--after goes with --sql. Without it, the database knows its own version.")
    if sql:
        script = "\n\n".join(f"{statement};" for statement in jobs.migration_sql(after or 0, to=to))
        click.echo(
            script
            or f"-- There is no migration after version {after}{f' up to {to}' if to else ''}."
        )
    elif applied := jobs.migrate(to=to):
        click.echo(f"Applied {applied} migration{'s' * (applied > 1)} to {jobs.url}.")
    else:
        click.echo(
            f"Nothing to apply: {jobs.url} {f'has version {to}' if to else 'is up to date'}."
        )
