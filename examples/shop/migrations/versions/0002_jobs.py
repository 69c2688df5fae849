"""Create Skiplock's tables. A later version of their schema gets a revision of its own."""

from skiplock.integrations.alembic import drop_tables, upgrade_tables

from shop.tasks import jobs

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    upgrade_tables(jobs, after=0, to=2)


def downgrade() -> None:
    drop_tables(jobs)
