"""Errors name Python parameters in backticks. On the command line, those become flags."""

import ast
import re
import shlex

_PARAMETER = re.compile(r"`(\w+)(?:=([^`]+))?`")
#: Flags that are not the parameter's name with dashes.
_IRREGULAR_FLAGS = {"env_args": "--env-arg", "reset_options": "--reset-option", "columns": "--column"}


def replace_parameters_with_flags(message: str) -> str:
    """Return `message` with, for example, `frame_stack=4` as --frame-stack 4, and `layers` as --layers."""
    from whyrl.cli import main

    flags = {flag for command in main.commands.values() for option in command.params for flag in option.opts}

    def format_flag(match: re.Match[str]) -> str:
        flag = _IRREGULAR_FLAGS.get(match[1], "--" + match[1].replace("_", "-"))
        if flag not in flags:
            return match[0]
        return flag if match[2] is None else _format_option(flag, match[2])

    return _PARAMETER.sub(format_flag, message)


def _format_option(flag: str, value_text: str) -> str:
    try:
        value = ast.literal_eval(value_text)
    except ValueError, SyntaxError:  # a placeholder, such as PATH
        return f"{flag} {value_text}"
    if isinstance(value, bool):
        return flag if value else flag.replace("--", "--no-")
    words = [f"{key}={item}" for key, item in value.items()] if isinstance(value, dict) else [str(value)]
    return " ".join(f"{flag} {shlex.quote(word)}" for word in words)
