"""Finding a time zone by name."""

from datetime import UTC, timezone, tzinfo

from skiplock.errors import InvalidOption
from skiplock.model import validation

EXPECTED = "an IANA time zone such as 'Europe/Paris'"
# Files in the time zone database whose meaning varies from one machine to the next.
UNPORTABLE = ("localtime", "posixrules", "posix/", "right/")


def find(option: str, value: object) -> tzinfo:
    """The zone for a name, a ZoneInfo or UTC. `str()` of the result is its name."""
    if value in (UTC, "UTC", "Etc/UTC"):
        return UTC

    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

    if isinstance(value, ZoneInfo) and value.key:
        return find(option, value.key)
    if isinstance(value, timezone):
        raise validation.refuse(option, f"{EXPECTED}, not a fixed offset", value)
    if not isinstance(value, str):
        raise validation.refuse(option, f"{EXPECTED}, as a name or a ZoneInfo", value)
    if value.lower().startswith(UNPORTABLE):
        raise validation.refuse(option, f"{EXPECTED}, which means the same on every machine", value)
    try:
        return ZoneInfo(str.__str__(value))
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidOption(
            f"{validation.refuse(option, EXPECTED, value)}{suggestion(value)}"
        ) from None


def suggestion(name: str) -> str:
    from zoneinfo import available_timezones

    if "+" in name or name.upper().startswith(("-", "UTC-", "GMT-")):
        # The nearest name would be one like Etc/GMT+2, whose sign is the opposite of the usual.
        return " Name a place, not an offset."
    known = sorted(zone for zone in available_timezones() if not zone.startswith(UNPORTABLE))
    spellings = {zone.rpartition("/")[2].lower(): zone for zone in reversed(known)}
    spellings |= {zone.lower(): zone for zone in known}
    close = validation.closest(name.strip().lower().replace(" ", "_"), spellings, 0.8)
    return f" Did you mean {spellings[close]!r}?" if close else ""
