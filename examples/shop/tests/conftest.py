from collections.abc import Iterator
from pathlib import Path

import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import create_engine

from shop.database import SessionLocal


@pytest.fixture
def migrations(pytestconfig: pytest.Config) -> Config:
    return Config(pytestconfig.rootpath / "alembic.ini")


@pytest.fixture
def skiplock_url(tmp_path: Path, migrations: Config) -> Iterator[str]:
    """A new database for the shop and the kit. Jobs join its sessions, so they must share one."""
    url = f"sqlite:///{tmp_path}/shop.db"
    engine = create_engine(url)
    SessionLocal.configure(bind=engine)
    command.upgrade(migrations, "head")
    yield url
    engine.dispose()
