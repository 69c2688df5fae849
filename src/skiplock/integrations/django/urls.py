"""The board, on the default admin site: `include("skiplock.integrations.django.urls")`."""

from skiplock.integrations.django.board import board_urls

urlpatterns = board_urls()
