from decimal import Decimal

from django.db import transaction
from django.forms import modelform_factory
from django.http import Http404, HttpRequest, JsonResponse
from django.tasks.exceptions import TaskResultDoesNotExist
from django.urls import reverse
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST

from club.models import Member
from club.tasks import add_credit, send_email

MemberForm = modelform_factory(Member, fields=["email"])


@csrf_exempt  # Anybody may join, and it uses no session.
@require_POST
def join(request: HttpRequest) -> JsonResponse:
    form = MemberForm(request.POST)
    if not form.is_valid():
        return JsonResponse(form.errors, status=400)
    # Jobs join the transaction, so there is no need for on_commit.
    with transaction.atomic():
        member = form.save()
        welcome = send_email.enqueue(member.email, "Welcome")
        add_credit.enqueue(member.pk, Decimal("5.00"))
    return JsonResponse({"welcome": reverse("status", args=[welcome.id])}, status=201)


def status(request: HttpRequest, result_id: str) -> JsonResponse:
    try:
        result = send_email.get_result(result_id)
    except TaskResultDoesNotExist:
        raise Http404 from None
    return JsonResponse({"status": result.status, "attempts": result.attempts})
