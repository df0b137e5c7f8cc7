"""The parts of a URL that grant access: its login, the parameters that sign it, and a token in its path."""

from __future__ import annotations

import itertools
import re

from swiftguard.store.secret_names import ISSUED, is_secret, looks_generated

_URL = r"""(?<![\w+.-])[A-Za-z][\w+.-]{0,30}://[^\s"<>]{1,8000}"""
# urllib ends the host at the first `/`, but people paste passwords that hold one, or an `@`.
_LOGINS = (
    r"[\w+.-]+://(?![\w-]+\.[\w.-]+:\d+/|localhost:\d+/)([^/:\[]*:.*?)@(?=[\w-]+(?:\.[\w-]+)+(?::\d+)?(?:[/?#',]|$))",
    r"[\w+.-]+://([^/:\[]*:(?!\d+/).*)@",
    r"(?:\w+\+)?https?://([^/?#]+)@",  # a token in the place of the user. Other schemes name a user or a bucket so
)
_PROXY = r"[\w.-]+:(?!//)(\S+)@([\w.-]+:\d+)"  # often written with no scheme
_SIGNATURE = r"(?i)(?:.*[_-])?(?:sig|sign|signature|hmac)"
_TOKEN_SEGMENT = rf"bot\d+:[\w-]{{6,}}|{ISSUED}"
_BEFORE_A_TOKEN = r"(?i)(?:access|api|auth)?[_-]?(?:token|key|secret)|(?:web)?hooks?"


def without_access(text: str) -> tuple[str, list[tuple[str, str]]]:
    """The text with each URL in it freed of those parts, and the name and value of each part."""
    removed: list[tuple[str, str]] = []

    def cleaned(match: re.Match[str]) -> str:
        url = match[0].rstrip("',;)]}")  # these close the text around it
        return _without_signature(_without_login(url, removed), removed) + match[0][len(url) :]

    if proxy := re.fullmatch(_PROXY, text):
        return proxy[2], [("login", proxy[1])]
    return re.sub(_URL, cleaned, text) if "://" in text else text, removed


def tokens_in_paths(text: str) -> list[str]:
    """Those that say what they are, or follow a name that does. Any other segment may be the id of a data set."""
    tokens = []
    for url in re.findall(_URL, text) if "://" in text else ():
        segments = re.split(r"[?#',;)\\]", url)[0].split("/")[2:]
        for before, segment in itertools.pairwise(segments):
            is_named = re.fullmatch(_BEFORE_A_TOKEN, before) and looks_generated(segment) and "." not in segment
            if is_named or re.fullmatch(_TOKEN_SEGMENT, segment):
                tokens.append(segment)
    return tokens


def _without_login(url: str, removed: list[tuple[str, str]]) -> str:
    for pattern in _LOGINS:
        if login := re.match(pattern, url):
            removed.append(("login", login[1].partition(":")[2] or login[1]))
            return url[: login.start(1)] + url[login.end() :]
    return url


def _without_signature(url: str, removed: list[tuple[str, str]]) -> str:
    def kept(parameter: re.Match[str]) -> str:
        name, value = parameter.groups()
        if not (re.fullmatch(_SIGNATURE, name) or is_secret(name, value)):
            return parameter[0]
        removed.append((name, value))
        return ""

    cleaned = re.sub(r"(?<=[?&;#])([\w.-]+)=([^&;#]+)[&;]?", kept, url)
    return url if cleaned == url else re.sub(r"[?&;#](?=#|$)", "", cleaned)
