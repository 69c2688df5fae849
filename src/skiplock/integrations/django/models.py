"""The model that the board's permissions belong to. Skiplock's own tables have no models."""

from django.db import models


class _NoRows(models.Manager["BoardAccess"]):
    """Answers without a query, since `dumpdata` and other tools read every model."""

    def get_queryset(self) -> models.QuerySet["BoardAccess"]:
        return super().get_queryset().none()


class BoardAccess(models.Model):
    """It has no table. Django creates permissions only for a model."""

    id = models.AutoField(primary_key=True)

    objects = _NoRows()

    class Meta:
        managed = False
        base_manager_name = "objects"
        verbose_name = verbose_name_plural = "board"
        default_permissions = ()
        permissions = (
            ("view_board", "Can view the board"),
            ("change_board", "Can change jobs, queues and workers on the board"),
        )
