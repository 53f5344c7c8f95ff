"""Lists the keys, for `--help` and for `docs/keys.md` (`python -m rlhf.config.manual`)."""

import json
from collections.abc import Iterator

from rlhf.config import compose, keys
from rlhf.config.schema import Config


def _rows() -> Iterator[tuple[str, str, str]]:
    yield "recipe", "null", f"A .yaml file, or: {', '.join(compose.bundled_recipes())}"
    for group in compose.GROUPS:
        yield group, getattr(Config(), group).name, f"One of: {', '.join(compose.presets(group))}"
    for name, value, field in keys.walk(Config()):
        if not name.endswith(".name"):
            choices = ", ".join(map(str, field.metadata["choices"]))
            text = field.metadata["help"] + (f" ({choices})" if choices else "")
            yield name, value if isinstance(value, str) else json.dumps(value), text


def help_text() -> str:
    lines = [f"  {f'{name}={default}':<38} {text}" for name, default, text in _rows()]
    usage = "usage: python -m rlhf.train [-m] [--config-dir DIR] [--config-name NAME] [--cfg job]"
    return "\n".join([f"{usage} [key=value ...]", "", *lines])


def markdown() -> str:
    head = [
        "# Keys",
        "",
        "`python -m rlhf.config.manual > docs/keys.md` writes this page from the schema. An",
        "`algorithm=` preset and the quick-start task change some of these defaults.",
        "",
        "| Key | Default | Meaning |",
        "|---|---|---|",
    ]
    return "\n".join(head + [f"| `{n}` | `{default}` | {text} |" for n, default, text in _rows()])


if __name__ == "__main__":
    print(markdown())
