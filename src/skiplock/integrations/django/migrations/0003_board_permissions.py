from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = (("skiplock", "0002_manifests"),)
    operations = (
        migrations.CreateModel(
            name="BoardAccess",
            fields=[("id", models.AutoField(primary_key=True, serialize=False))],
            options={
                "managed": False,
                "base_manager_name": "objects",
                "verbose_name": "board",
                "verbose_name_plural": "board",
                "default_permissions": (),
                "permissions": (
                    ("view_board", "Can view the board"),
                    ("change_board", "Can change jobs, queues and workers on the board"),
                ),
            },
        ),
    )
