"""Names that every page may assume. A file named after a page adds names for that page."""

import os
from collections.abc import AsyncIterator
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import httpx2 as httpx
import pytest
from fastapi import FastAPI
from flask import Flask
from sqlalchemy import create_engine
from sqlalchemy.orm import Session, sessionmaker

from skiplock import *
from skiplock.middleware import *


@dataclass
class Order:
    id: int = 7
    url: str = "/orders/7"


Card = Email = Image = Page = Receipt = Summary = Webhook = Order
Mailer = BadImage = type("Anything", (Exception,), {})
statsd, celery_app, pager = MagicMock(), MagicMock(), AsyncMock()
shrink = render = write = str

url = "sqlite:///jobs.db"
jobs = Skiplock(url)
app = FastAPI()
engine = create_engine(jobs.url)
SessionLocal = sessionmaker(engine)
session = SessionLocal()

order = card = Order()
ids, users, urls, images, rows, pages = [1, 2], [1, 2], ["/a", "/b"], [order], [order], [order]
user_id = order_id = customer_id = account_id = 7
site = export = region = new_text = "text"
total = amount = Decimal("9.50")
yesterday, new_time = datetime.now(UTC) - timedelta(1), datetime.now(UTC) + timedelta(1)


@jobs.task
def welcome(user_id: int) -> None: ...


@jobs.task
def charge(order: Order | int) -> None: ...


@jobs.task
def receipt(order_id: int) -> None: ...
