from sqlalchemy import NullPool


def SessionLocal():
    """A session on the database of the page's own app."""
    return Session(create_engine(jobs.url, poolclass=NullPool))
