import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import sentry_sdk
from fastapi import Body, Depends, FastAPI, Header, HTTPException, Query
from fastapi.responses import FileResponse, StreamingResponse
from pydantic import BaseModel, Field
from skiplock import Handle, JobFailed, JobNotFound, ResultTimeout
from skiplock.integrations.fastapi import install
from sqlalchemy import select

from shop.database import Charge, Delivery, Order, SessionLocal
from shop.tasks import charge, deliver, jobs, quote_shipping, send_email, signed

# This is all that Sentry needs, for requests and for jobs. Without SENTRY_DSN it sends nothing.
sentry_sdk.init(traces_sample_rate=0.1)

app = FastAPI(title="Shop")

# In production, `skiplock worker shop.main:app` runs the jobs.
install(app, jobs, work=os.environ.get("SHOP_ENV") != "production")


class NewOrder(BaseModel):
    customer: str = Field(max_length=100, pattern=r"^\S+@\S+$", examples=["a@example.com"])
    cents: int = Field(gt=0, le=1_000_000)


class OrderStatus(BaseModel):
    id: int
    paid: bool


@app.post("/orders", status_code=201)
def place_order(new: NewOrder) -> OrderStatus:
    # The order and both of its jobs are stored together, or none of them is.
    with SessionLocal.begin() as db:
        order = Order(customer=new.customer, cents=new.cents)
        db.add(order)
        db.flush()
        send_email.using(connection=db).enqueue(order.customer, f"We have order {order.id}.")
        charge.using(connection=db).enqueue(order.id, order.customer)
        return OrderStatus(id=order.id, paid=False)


@app.get("/orders/{order_id}")
def show_order(order_id: int) -> OrderStatus:
    with SessionLocal() as db:
        if db.get(Order, order_id) is None:
            raise HTTPException(404, "There is no such order.")
        charged = db.scalar(select(Charge.id).where(Charge.order_id == order_id))
        return OrderStatus(id=order_id, paid=charged is not None)


@app.get("/shipping")
async def shipping(grams: Annotated[int, Query(gt=0)]) -> dict[str, int]:
    handle = await quote_shipping.aenqueue(grams)
    try:
        return {"cents": await handle.aresult(timeout=10)}
    except (JobFailed, ResultTimeout):
        raise HTTPException(503, "There is no quote just now.") from None


@app.post("/orders/{order_id}/delivery", status_code=202)
def start_delivery(order_id: int) -> None:
    with SessionLocal.begin() as db:
        if (order := db.get(Order, order_id, with_for_update=True)) is None:
            raise HTTPException(404, "There is no such order.")
        if db.get(Delivery, order_id) is None:
            handle = deliver.using(connection=db).enqueue(order.id, order.customer)
            db.add(Delivery(order_id=order.id, job_id=handle.id))


def delivery_job(order_id: int) -> Handle[str]:
    # A stream cannot change its status once it has begun, so check first that the job is kept.
    with SessionLocal() as db, suppress(JobNotFound):
        if delivery := db.get(Delivery, order_id):
            (handle := deliver.handle(delivery.job_id)).get()
            return handle
    raise HTTPException(404, "There is no such delivery.")


@app.get("/orders/{order_id}/delivery", dependencies=[Depends(delivery_job)])
def show_delivery() -> FileResponse:
    return FileResponse(Path(__file__).with_name("delivery.html"))


@app.get("/orders/{order_id}/delivery/events")
def delivery_events(
    handle: Annotated[Handle[str], Depends(delivery_job)],
    last_event_id: Annotated[str | None, Header(pattern=r"^[0-9]{0,30}$")] = None,
) -> StreamingResponse:
    events = (update.as_event() async for update in handle.watch(after=last_event_id))
    return StreamingResponse(events, media_type="text/event-stream")


@app.post("/orders/{order_id}/signature", status_code=202, dependencies=[Depends(delivery_job)])
async def sign(order_id: int, name: Annotated[str, Body(embed=True, max_length=100)]) -> None:
    await signed.asend(order_id, name)
