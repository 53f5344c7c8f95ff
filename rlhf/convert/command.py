"""Finds the verl command in a script, and its options."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath

from rlhf.convert.shell.reader import Reader
from rlhf.convert.shell.words import why_unknown
from rlhf.errors import InputError

is_entry = re.compile(r"([^=]*[./])?main_(ppo|dapo)(\.py)?").fullmatch
_STOCK_CONFIG = re.compile(r"(ppo|dapo)(_megatron|_fsdp)?_trainer")
_CONFIG_FLAG = re.compile(r"(--config-(?:name|path|dir)|-c[npd])(?:=(.*))?", re.S)
_OPTION = re.compile(r"\+{0,2}([A-Za-z_][\w.@/-]*)=(.*)", re.S)


@dataclass
class VerlCommand:
    options: dict[str, str]
    """Each verl key with its text. The last mention wins, as in Hydra."""
    dropped: dict[str, str] = field(default_factory=dict)
    """What else the script does, and why that is not in the recipe."""
    inherited: list[str] = field(default_factory=list)
    """The environment variables that the script read."""


def from_words(words: list[str]) -> VerlCommand:
    """`words` are a whole command, or only its options."""
    entry = next((i for i, word in enumerate(words) if is_entry(word)), -1)
    launch, rest = VerlCommand({}), iter(words[entry + 1 :])
    for word in rest:
        if option := _OPTION.fullmatch(word):
            launch.options.pop(option[1], None)
            launch.options[option[1]] = option[2]
        elif flag := _CONFIG_FLAG.fullmatch(word):
            value = flag[2] or next(rest, "")
            if flag[1] in ("--config-name", "-cn"):
                _refuse_own_config(value)
                if "_megatron_" in value:
                    launch.options.setdefault("model_engine", "megatron")
            launch.dropped[flag[1]] = "YAML files are not read: verl's stock defaults are assumed"
        elif why := why_unknown(word):
            raise InputError(
                f"Some of verl's arguments cannot be known: {why}. Set the variable that this "
                "depends on in the environment, or put the value in the script"
            )
        else:
            raise InputError(
                f"{word!r} is not a script, a verl command or an option written key=value"
            )
    for flag_name in ("--runtime-env", "--runtime-env-json"):
        if any(word.partition("=")[0] == flag_name for word in words[: entry + 1]):
            launch.dropped[flag_name] = "give it to ray job submit as before"
    return launch


def from_script(script: str, environment: Mapping[str, str], arguments: list[str]) -> VerlCommand:
    """Options among `arguments` win, even if the script does not pass "$@" on."""
    reader = Reader(script, environment, arguments)
    commands = [(line, words) for line, words in reader.commands if words[0] != "echo"]
    found = [(line, words) for line, words in commands if any(map(is_entry, words))]
    if not found:
        raise InputError("The script reaches no command that runs verl's main_ppo or main_dapo")
    if len(found) > 1:
        lines = ", ".join(str(line) for line, _ in found)
        raise InputError(f"The script may run verl on lines {lines}. Keep one of those commands")
    launch = from_words([*found[0][1], *filter(_OPTION.fullmatch, arguments)])
    launch.inherited = sorted(reader.variables.inherited)
    for name in reader.exported:
        launch.dropped[f"${name}"] = f"if it is still needed, export it or set cluster.env.{name}"
    for line, (name, *_) in commands:
        if name in ("source", "."):
            launch.dropped[f"line {line}"] = "the sourced file is not read, nor what it sets"
        elif name == "cd":
            launch.dropped[f"line {line}"] = "cd is not followed: check relative paths"
        elif _OPTION.fullmatch(name):
            launch.dropped[f"line {line}"] = "these options are cut off from the command above"
    return launch


def _refuse_own_config(name: str) -> None:
    if not _STOCK_CONFIG.fullmatch(PurePath(name).stem):
        raise InputError(
            f"--config-name={name.replace(chr(0), '')}: options in a YAML file are not read. Give "
            "them as key=value, in place of that flag"
        )
