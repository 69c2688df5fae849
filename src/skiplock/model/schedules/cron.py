"""Cron expressions. cronsim reads the fields and finds wall times; it never sees a time zone."""

import re
from datetime import tzinfo

from skiplock.errors import InvalidOption
from skiplock.model import validation
from skiplock.model.schedules import wall

SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
FIELDS = {
    "second": "0-59",
    "minute": "0-59",
    "hour": "0-23",
    "day-of-month": "1-31, L or LW",
    "month": "1-12 or JAN-DEC",
    "day-of-week": "0-7 or SUN-SAT, with forms such as MON#2 and FRIL",
}
LONGEST_STEP = {"second": 60, "minute": 60, "hour": 24}
FULL_NAME = re.compile(
    r"\b(SUNDAY|MONDAY|TUESDAY|WEDNESDAY|THURSDAY|FRIDAY|SATURDAY|JANUARY|FEBRUARY|MARCH|APRIL"
    r"|JUNE|JULY|AUGUST|SEPTEMBER|OCTOBER|NOVEMBER|DECEMBER)\b"
)
WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
LAST_BY_NAME = re.compile(rf"\b({'|'.join(WEEKDAYS)})L\b")
# The numbers in MON#2 and MON-FRI/2 mean the same however the weekdays are numbered.
NOT_A_WEEKDAY_NUMBER = re.compile(r"#\d+|[A-Z]+-[A-Z]+/\d+")


class Cron:
    def __init__(self, text: str, zone: tzinfo) -> None:
        from cronsim import CronSim, CronSimError

        written = split(text)
        refuse_ambiguous_weekday(written, text)
        fields = {name: normalize(name, field) for name, field in written.items()}
        for name, field in fields.items():
            check(name, field, text)
        self.when = " ".join(fields.values())
        self.zone = zone
        try:
            self.every_hour = len(CronSim(self.when, wall.EPOCH).hours) == 24
            ticks = self.first_from(0) is not None
        except CronSimError:  # Each field is valid, so the day and the month must conflict.
            ticks = False
        if not ticks:
            raise InvalidOption(
                f"when never ticks: no date fits the day and month fields of {text!r}."
            )

    def next_after(self, instant: float) -> int | None:
        return wall.next_after(self, self.zone, instant)

    def first_from(self, start: int) -> int | None:
        from cronsim import CronSim

        # cronsim gives up after 50 years. The rarest date, 29 February on one weekday, takes 40.
        local = next(CronSim(self.when, wall.to_datetime(start - 1)), None)
        if local is None or local.year > wall.LAST_YEAR:
            return None
        return wall.from_datetime(local)


def split(text: str) -> dict[str, str]:
    word = text.strip().lower()
    if word == "@reboot":
        raise InvalidOption(
            "when cannot be '@reboot', which names no time. Enqueue the job at start-up instead."
        )
    if word.startswith("@") and word not in SHORTHANDS:
        raise validation.refuse("when", f"five cron fields or one of {', '.join(SHORTHANDS)}", text)
    values = SHORTHANDS.get(word, text).upper().split()
    if values[0].startswith(("TZ=", "CRON_TZ=")):
        raise InvalidOption(f"when must not name a time zone, got {text!r}. Pass it as tz.")
    # With a year last and no seconds, as on AWS, a day's "?" lands in the hour or the month.
    if len(values) == 7 or (len(values) == 6 and (values[2] == "?") != (values[4] == "?")):
        raise InvalidOption(
            f"when must not end in a year field, as in Quartz or on AWS, got {text!r}. "
            "Give five fields, or six with seconds first."
        )
    if len(values) not in (5, 6):
        close = f" Did you mean '@{word}'?" if f"@{word}" in SHORTHANDS else ""
        raise InvalidOption(
            "when must have five cron fields (minute hour day-of-month month day-of-week), "
            f"or six with seconds first, got {len(values)} in {text!r}.{close}"
        )
    return dict(zip(list(FIELDS)[-len(values) :], values, strict=True))


def refuse_ambiguous_weekday(fields: dict[str, str], text: str) -> None:
    # A stored expression is never refused here, because `normalize` has turned its "?" into "*".
    field = fields["day-of-week"]
    if "?" in fields.values() and re.search(r"\d", NOT_A_WEEKDAY_NUMBER.sub("", field)):
        raise InvalidOption(
            f"when has an ambiguous day-of-week field, {field!r}, in {text!r}. Of the schedulers "
            "that use '?', Quartz and AWS count Sunday as 1, and Spring counts it as 0. "
            "Write the days by name, such as 'MON-FRI', 'MON,WED', 'FRI#3' or 'FRIL'."
        )


def normalize(name: str, field: str) -> str:
    field = FULL_NAME.sub(lambda match: match[0][:3], "*" if field == "?" else field)
    if name == "day-of-week":
        # Sunday is both 0 and 7, and at the end of a range such as FRI-SUN it has to be 7.
        field = re.sub(r"\b([1-6]|MON|TUE|WED|THU|FRI|SAT)-(SUN|0)\b", r"\1-7", field)
        # cronsim reads 5L but not FRIL.
        field = LAST_BY_NAME.sub(lambda match: f"{WEEKDAYS.index(match[1])}L", field)
    return field


def check(name: str, field: str, text: str) -> None:
    from cronsim import CronSim, CronSimError

    try:
        CronSim(" ".join(field if other == name else "*" for other in FIELDS), wall.EPOCH)
    except (CronSimError, AssertionError, ValueError):
        raise InvalidOption(
            f"when has a bad {name} field, {field!r}, in {text!r}. It takes {FIELDS[name]}, "
            "as well as *, lists, rising ranges and steps."
        ) from None
    longest = LONGEST_STEP.get(name)
    if longest and any(int(step) > longest for step in re.findall(r"/(\d+)", field)):
        raise InvalidOption(
            f"when has a bad {name} field, {field!r}, in {text!r}. Cron starts counting again "
            f"every {longest} {name}s, so pass seconds or a timedelta for a longer step."
        )
