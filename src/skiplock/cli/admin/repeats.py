"""Refuses a second value for an option that takes one. click would silently keep the last."""

from collections import Counter

import click


def refuse_repeats(command: click.Command, args: list[str], parent: click.Context | None) -> None:
    ctx = click.Context(command, parent, command.name)
    if parent and parent.resilient_parsing:
        return  # The shell is completing a word.
    try:
        _, _, given = command.make_parser(ctx).parse_args(list(args))
    except click.UsageError:
        return  # The command reports this when it parses its arguments.
    for option, times in Counter(given).items():
        if not isinstance(option, click.Option) or option.multiple or option.is_flag:
            continue
        if times > 1:
            name = max(option.opts, key=len)
            raise click.UsageError(f"{name} takes one value, and got {times}. Give it once.", ctx)
