from sqlalchemy import NullPool


def SessionLocal():
    """On the database of the page's own app."""
    return Session(create_engine(jobs.url, poolclass=NullPool))
