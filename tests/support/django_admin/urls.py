from django.contrib import admin
from django.urls import include, path

from skiplock.integrations.django.board import board_urls

support = admin.AdminSite("support")

urlpatterns = [
    path("admin/jobs/", include("skiplock.integrations.django.urls")),
    path("admin/", admin.site.urls),
    path("support/", support.urls),
    path("support-jobs/", include(board_urls(support, read_only=True, secret=["text"]))),
]
