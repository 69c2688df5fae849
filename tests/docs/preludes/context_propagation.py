from contextlib import nullcontext as override_language


def get_language():
    return "de"
