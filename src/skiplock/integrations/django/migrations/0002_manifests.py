from django.db import migrations

from skiplock.integrations.django.schema import Upgrade


class Migration(migrations.Migration):
    dependencies = (("skiplock", "0001_initial"),)
    atomic = False
    operations = (Upgrade(2),)
