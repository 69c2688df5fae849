from skiplock.integrations.fastapi import install

DIGEST = Email()


def tidy(job): ...
