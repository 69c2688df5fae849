def FakeMailer():
    return SimpleNamespace(sent=[])


def get_mailer(): ...
@jobs.task
def welcome(user_id: int, mailer=Inject(get_mailer)) -> None:
    mailer.sent.append(user_id)


@jobs.task(durable=True)
def trial(user_id: int) -> None:
    current_job().sleep(timedelta(days=14))
    receipt.step(user_id)


sign_up = welcome.using(delay=timedelta(days=1)).enqueue
jobs.schedule("report", "0 8 * * *", receipt.prepare(7))
