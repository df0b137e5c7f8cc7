"""Whether a flag, a variable or a key holds a secret. Its name decides, and where that is ambiguous, its value."""

from __future__ import annotations

import os
import re

_WORD = r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+"
_ALWAYS = (
    r"(?:passw(?:or)?d|passphrase|secrets?|credentials?|creds|webhook|authorization|bearer|cookies?"
    r"|(?:api|access|private)_?keys?|connection_string)(?:_|$)"
)
# Training has tokens, keys and passes of its own, so these need a second sign.
_SOMETIMES = r"\w*token|keys?|(?:ssh|pg|db)?pass|\w*pwd|pw|pswd?|pat|auth|jwt|sas|dsn|ak|sk|aksk"
_OF_A_SERVICE = (
    r"api|auth|access|account|app|bot|client|db|deploy|encryption|license|master|refresh|security|service|session"
    r"|signing|storage|subscription|hub|hf|huggingface|ms|modelscope|wandb|swanlab|comet|neptune|mlflow|openai|dashscope"
    r"|aws|azure|oss|github|gitlab"
)
_OF_TRAINING = (
    r"eos|bos|pad|unk|sep|cls|mask|stop|end|start|special|image|video|audio|placeholder|instance|class|think|eot|eod"
    r"|response|answer|prompt|assistant|text|label|input|output|column|metric|sort|cache|public"
    r"|per|by|of|next|first|last|max|min|new|num"
)
# HF_TOKEN_PATH and pad_token_id say something about a token, and hold none.
_ABOUT_ONE = r"_(?:file|path|dir|name|type|mode|env|num|count|len|length|size|limit|(?<!key_)ids?)$"
_ALSO_A_PREFIX = ("ak", "sk")  # OSS_SK is a secret key, and SK_MODEL is not
_NOTHING = ("", "none", "null", "true", "false")
_VOCABULARY_OR_NUMBER = r"<.*>|\[.*\]|-?\d{1,5}(?:\.\d+)?"

# Credentials that say what they are, under whatever name.
ISSUED = (
    r"(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{0,80}[A-Za-z0-9]{20}[\w-]*|ms-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    r"|gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|xox[abp]-[\w-]{20,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}"
    r"|\d{6,12}:AA[\w-]{30,}"
    r"|eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]{10,}|Bearer (?=[\w.~+/-]{0,200}\d)[\w.~+/=-]{12,}"
    r"|https://(?:hooks\.slack\.com|[\w./]{1,60}/(?:hook|webhooks))/[\w/-]{20,}"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[\w\s+/=\\]*)"
)


def is_secret(name: str, value: str) -> bool:
    words = [word.lower() for word in re.findall(_WORD, name)]
    joined = "_".join(words)
    if value.lower() in _NOTHING or name in ("PWD", "OLDPWD") or re.search(_ABOUT_ONE, joined):
        return False
    is_named = bool(re.search(_ALWAYS, joined)) or any(
        _is_credential(words, position, value, is_variable=name.isupper())
        for position, word in enumerate(words)
        if re.fullmatch(_SOMETIMES, word)
    )
    return is_named and not (os.path.isabs(value) and os.path.exists(value))


def looks_generated(value: str) -> bool:
    """Long, and of more than one kind of character: nobody would choose it as the name of a column or a folder."""
    return bool(re.fullmatch(r"[\w.+/=~:%-]{16,}", value) and re.search(r"[A-Za-z]\d+[A-Za-z]|[a-z][A-Z]{2}", value))


def _is_credential(words: list[str], position: int, value: str, *, is_variable: bool) -> bool:
    word, before = words[position], words[position - 1] if position else ""
    is_last, is_key = position == len(words) - 1, word.startswith("key")
    if re.fullmatch(_OF_TRAINING, before):
        return is_last and not is_key and looks_generated(value)
    if re.fullmatch(_OF_A_SERVICE, before) and (is_last or is_variable):
        return True
    if re.fullmatch(_VOCABULARY_OR_NUMBER, value):
        return False
    is_opaque = bool(re.fullmatch(r"(?![A-Za-z]{1,15}$)[\w.+/=~:-]{8,}", value))  # and no plain word
    if not is_last:
        is_telling = is_variable and word not in _ALSO_A_PREFIX
        return is_opaque and (is_telling or bool(re.fullmatch(_OF_A_SERVICE, before)))
    if is_variable or looks_generated(value):
        return True
    return not is_key and (not before or (is_opaque and word.endswith("token")))
