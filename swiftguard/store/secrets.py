"""Keeping tokens, keys and passwords out of everything that is stored or shown."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from swiftguard.core import Command

MASK = "[secret]"

# eos_token, max_new_tokens and IMAGE_MAX_TOKEN_NUM are not secrets, so "token" alone does not decide.
_VOCABULARY = (
    "eos|bos|pad|unk|sep|cls|mask|stop|end|start|special|image|video|audio|placeholder|instance|class|"
    "per|by|next|first|last|think|eot|eod|of|max|min|new|num"
)
_NAME = re.compile(
    r"(?:^|_)(?:api_?key|access_?key(?:_id)?|secret(?:_\w+)?|passw(?:or)?d|passphrase|credentials?|private_key)$"
    r"|(?:^|_)(?:webhook(?:_url)?|authorization)$"
    rf"|^(?!(?:\w+_)?(?:{_VOCABULARY})_token$)(?:\w+_)?token$"
    r"|^(?:wandb|swanlab|comet|neptune|openai|dashscope|hf|hub|auth|app)_key$",
    re.IGNORECASE,
)
_SHAPES = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|ms-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|gh[pousr]_\w{30,}|AKIA[A-Z0-9]{16})"
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s@\"']{1,400}@")
_SUSPECT = r"[\w-]{0,40}(?:token|key|key_id|secret|passw(?:or)?d|passphrase|credentials?|webhook|webhook_url)"
_PAIR = re.compile(
    rf"""(?<![\w-])(?P<lead>(?:--(?P<flag>{_SUSPECT})[ =]|(?P<key>{_SUSPECT})["']?\s?[:=]\s?)["']?)"""
    r"""(?P<value>[^\s"',;&}\])]{4,})""",
    re.IGNORECASE,
)
_EMPTY = ("none", "null", "true", "false", MASK[:-1])
_SHORTEST = 6  # a shorter value would be found all over a log


def is_secret_name(name: str) -> bool:
    return bool(_NAME.search(name.lstrip("-").replace("-", "_")))


class Secrets:
    """Knows the secrets of one command and its environment by their values, and others by their shape."""

    def __init__(self, command: Command, environ: Mapping[str, str]) -> None:
        values = {value for name, value in (*environ.items(), *command.env.items()) if is_secret_name(name)}
        values |= {value for _, _, value in _secret_words(command.argv)}
        self._values = sorted((v for v in values if len(v) >= _SHORTEST and v[0] != "/"), key=len, reverse=True)

    def hide(self, text: str, mask: str = MASK) -> str:
        def hide_value(match: re.Match[str]) -> str:
            is_secret = is_secret_name(match["flag"] or match["key"]) and match["value"].lower() not in _EMPTY
            return match["lead"] + mask if is_secret else match[0]

        for value in self._values:
            text = text.replace(value, mask)
        return _PAIR.sub(hide_value, _URL_LOGIN.sub("", _SHAPES.sub(mask, text)))

    def strip(self, command: Command) -> tuple[Command, list[str]]:
        """A command that still runs, and the names of what was left out of it."""
        secret = list(_secret_words(command.argv))
        dropped = {position for positions, _, _ in secret for position in positions}
        argv = tuple(self.hide(word) for position, word in enumerate(command.argv) if position not in dropped)
        env = {name: self.hide(value) for name, value in command.env.items() if not is_secret_name(name)}
        env = {name: value for name, value in env.items() if value != MASK}
        files = {path: self.hide(text, "") for path, text in command.files.items()}
        omitted = [*(name for _, name, _ in secret), *(name for name in command.env if name not in env)]
        return replace(command, argv=argv, env=env, files=files), omitted


def _secret_words(argv: tuple[str, ...]) -> list[tuple[tuple[int, ...], str, str]]:
    """The positions, name and value of each `--flag value`, `--flag=value` and `NAME=value` that is secret."""
    found: list[tuple[tuple[int, ...], str, str]] = []
    for position, (word, following) in enumerate(zip(argv, (*argv[1:], "--"), strict=True)):
        name, equals, value = word.partition("=")
        if not is_secret_name(name) or not (equals or name.startswith("--")):
            continue
        if equals and value.lower() not in _EMPTY:
            found.append(((position,), name, value))
        elif not equals and not following.startswith("--") and following.lower() not in _EMPTY:
            found.append(((position, position + 1), name, following))
    return found
