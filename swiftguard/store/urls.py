"""The parts of a URL that grant access: its login, and the parameters that sign it."""

from __future__ import annotations

import re

from swiftguard.store.secret_names import is_secret

_URL = r"""(?<![\w+.-])[A-Za-z][\w+.-]{0,30}://[^\s"<>]{1,8000}"""
# urllib ends the host at the first `/`, but people paste passwords that hold one, or an `@`.
_LOGINS = (
    r"[\w+.-]+://(?![\w-]+\.[\w.-]+:\d+/|localhost:\d+/)([^/:\[]*:.*?)@(?=[\w-]+(?:\.[\w-]+)+(?::\d+)?(?:[/?#',]|$))",
    r"[\w+.-]+://([^/:\[]*:(?!\d+/).*)@",
    r"(?:\w+\+)?https?://([^/?#]+)@",  # a token in the place of the user. Other schemes name a user or a bucket so
)
_PROXY = r"[\w.-]+:(?!//)(\S+)@([\w.-]+:\d+)"  # often written with no scheme
_SIGNATURE = r"(?i)(?:.*[_-])?(?:sig|sign|signature|hmac)"


def without_access(text: str) -> tuple[str, list[tuple[str, str]]]:
    """The text with each URL in it freed of those parts, and the name and value of each part."""
    removed: list[tuple[str, str]] = []

    def cleaned(match: re.Match[str]) -> str:
        url = match[0].rstrip("',;)]}")  # these close the text around it
        return _without_signature(_without_login(url, removed), removed) + match[0][len(url) :]

    if proxy := re.fullmatch(_PROXY, text):
        return proxy[2], [("login", proxy[1])]
    return re.sub(_URL, cleaned, text) if "://" in text else text, removed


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
