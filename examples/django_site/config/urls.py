from django.contrib import admin
from django.urls import include, path

from club import views

urlpatterns = [
    path("admin/jobs/", include("skiplock.integrations.django.urls")),
    path("admin/", admin.site.urls),
    path("join", views.join),
    path("status/<result_id>", views.status, name="status"),
]
