"""An app that enqueues while the database is migrated."""

from django.db.models.signals import post_migrate
from django.dispatch import receiver


@receiver(post_migrate)
def seed(sender, using, **_):
    from shop.tasks import note

    if sender.label == "seeded" and using == "default":
        note.enqueue("from a receiver")
