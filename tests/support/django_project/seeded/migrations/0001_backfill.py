from django.db import migrations
from shop.tasks import jobs, note


def backfill(apps, schema_editor):
    if schema_editor.connection.alias == "default":
        note.enqueue("from a migration")
        jobs.enqueue_workflow(note.prepare("second").after(note.prepare("first")))


class Migration(migrations.Migration):
    dependencies = (("skiplock", "0002_manifests"),)
    operations = (migrations.RunPython(backfill),)
