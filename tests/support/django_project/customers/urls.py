from django.http import HttpResponse
from django.urls import path
from django.utils import timezone, translation

from customers import tasks
from skiplock.integrations.django import jobs


def plain_view(request):
    with translation.override("de"), timezone.override("Europe/Berlin"):
        for task in tasks.ALL:
            task.enqueue(task.name)
    return HttpResponse()


async def async_view(request):
    with translation.override("ja"), timezone.override("Asia/Tokyo"):
        for task in tasks.ALL:
            await task.aenqueue(task.name)
        await jobs.asend("default", {"label": "sent"}, task="plain")
        await jobs.aenqueue_many([tasks.plain.prepare("many")])
        await jobs.aenqueue_workflow(tasks.plain.prepare("workflow"))
        async with jobs.sink() as sink:
            await sink.apush(tasks.plain.prepare("sink"))
    return HttpResponse()


urlpatterns = [path("plain", plain_view), path("async", async_view)]
