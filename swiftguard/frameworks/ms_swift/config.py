"""The config files of ms-swift: reading the one that a command names, and writing a command as one."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from swiftguard.documents import DOCUMENT_SUFFIXES, to_text
from swiftguard.frameworks.command.arguments import Arguments, Precedence, as_scalar
from swiftguard.frameworks.command.installation import Version
from swiftguard.frameworks.command.invocation import SHAPING_VARIABLE, Invocation
from swiftguard.frameworks.ms_swift import versions as history
from swiftguard.frameworks.writing import TrainerConfig

ENV_BLOCK = "ENV"

# A JSON file is not converted by the parser, so a value must already have its field's type.
_LIST_FIELDS = re.compile(
    r"""(val_|cached_|cached_val_|eval_)?dataset | custom_(train|val)_dataset_path | report_to | adapters | label_names
    | (ref|reward)_adapters | (lora_)?(target_modules|modules_to_save) | external_plugins | model_(name|author)
    | (additional_)?trainable_parameters | freeze_parameters | reward_(funcs|weights) | stop_words
    | (galore_target|ia3_feedforward)_modules | device_max_memory | train_dataset_mix_ds""",
    re.VERBOSE,
)
_TEXT_FIELDS = re.compile(r".*_(dir|path|name|revision|token|id|strategy)|model|system|device_map|template")
_BOOLEANS = ("true", "false")


def attach(invocation: Invocation) -> None:
    """Loads the file first, since its keys may be all that tells the version."""
    flags = invocation.arguments.flags
    first = flags.first_operand()
    item = first if first and first.values[0].lower().endswith(DOCUMENT_SUFFIXES) else flags.find("config")
    if item and item.values:
        invocation.take_config(item, "ms-swift")


def settle_precedence(invocation: Invocation, version: Version, *, through_cli: bool) -> None:
    arguments = invocation.arguments
    if arguments.config is None or arguments.config_flag is None:
        return
    if arguments.config_flag.spelling:
        arguments.precedence = Precedence.FILE_WINS
        accepted = through_cli and history.at(version, history.CONFIG_FLAG) and not arguments.config_flag.joined
    else:
        arguments.precedence = history.at(version, history.FIRST_ARGUMENT)
        expanded = arguments.precedence is Precedence.FLAGS_WIN
        accepted = through_cli if expanded else arguments.config.path.endswith(".json")
        invocation.env_block = ENV_BLOCK if expanded else None
        invocation.env_block_wins = history.at(version, history.ENV_BLOCK_WINS)
    if not arguments.config_flag.spelling and not arguments.config.path.endswith(DOCUMENT_SUFFIXES):
        name = os.path.basename(arguments.config.path)
        arguments.problems.append(f"ms-swift does not take {name} as its config. Write its ending in lower case")
    elif not accepted:
        typed = " ".join(arguments.config_flag.words())
        form = "`--config FILE`" if history.at(version, history.CONFIG_FLAG) else "a file as its first argument"
        form = "only a JSON file, as its first argument" if version < (3, 10) else form
        arguments.problems.append(
            f"ms-swift {history.label(version)} does not read `{typed}` here: `swift` takes {form}"
        )
    elif arguments.precedence is not Precedence.FILE_ONLY:
        nulls = [str(key) for key, value in arguments.config.content.items() if value is None and key != ENV_BLOCK]
        if nulls:
            place = os.path.basename(arguments.config.path)
            invocation.notes.append(
                f"{', '.join(nulls)} in {place}: ms-swift reads null as the text None. Remove the key."
            )


def export(invocation: Invocation, version: Version, words: list[str], extra: Mapping[str, str]) -> TrainerConfig:
    """`words` start ms-swift; `extra` are the variables that stand in for a launcher."""
    environment = invocation.environment
    in_force = invocation.variables()
    names = [*environment.typed, *(name for wrapper in environment.wrappers for name in wrapper.assignments)]
    env = {name: in_force[name] for name in (*names, *map(str, invocation.block())) if name in in_force} | dict(extra)
    by_flag = history.at(version, history.CONFIG_FLAG)
    as_json = not by_flag and history.at(version, history.FIRST_ARGUMENT) is Precedence.FILE_ONLY
    arguments = invocation.arguments
    content = {name: _value(arguments, name, as_json, by_flag) for name in arguments.names() if name != ENV_BLOCK}
    if version >= (4, 2, 2) and (block := {name: env[name] for name in env if SHAPING_VARIABLE.fullmatch(name)}):
        content = {ENV_BLOCK: block, **content}
        env = {name: value for name, value in env.items() if name not in block}
    suffix = ".json" if as_json else ".yaml"
    prefix = [word for wrapper in environment.wrappers if wrapper.selects_environment for word in wrapper.words]
    return TrainerConfig(to_text(content, suffix), suffix, env, (*prefix, *words, *(["--config"] if by_flag else [])))


def _value(arguments: Arguments, name: str, as_json: bool, interpolates: bool) -> Any:
    if as_json and arguments.config and name in arguments.config.content:
        return arguments.config.content[name]
    values = arguments.values(name) or []
    if interpolates and not arguments.in_file(name):
        values = [value.replace("${", "\\${") for value in values]
    if _LIST_FIELDS.fullmatch(name) or len(values) > 1:
        # Anything but text in a list crashes the launcher that expands a YAML file.
        return (
            [as_scalar(value, any_number=as_json) for value in values]
            if as_json and name.endswith("weights")
            else list(values)
        )
    if not values:
        return True
    return (
        values[0]
        if _TEXT_FIELDS.fullmatch(name) and values[0].lower() not in _BOOLEANS
        else as_scalar(values[0], any_number=as_json)
    )
