from alembic import context
from skiplock.integrations.alembic import include_name

from shop.database import DATABASE_URL, Base, SessionLocal
from shop.tasks import jobs

if context.is_offline_mode():
    context.configure(url=DATABASE_URL, literal_binds=True)
    with context.begin_transaction():
        context.run_migrations()
else:
    with SessionLocal.begin() as db:
        context.configure(
            connection=db.connection(),
            target_metadata=Base.metadata,
            # Skiplock's tables have no models. From Alembic 1.18, its plug-in hides them anyway.
            include_name=include_name(jobs),
        )
        context.run_migrations()
