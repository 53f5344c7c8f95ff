"""`python -m rlhf.train [key=value ...]`"""

import sys
import traceback

from rlhf.config import compose, manual
from rlhf.errors import InputError, RunError, Stopped, lack_of_space
from rlhf.runtime import connect


def main(arguments: list[str]) -> int:
    """Gives the exit status: 0, 2 for bad input, 1 for a failure, 128 + N after signal N."""
    if {"--help", "-h"}.intersection(arguments):
        print(manual.help_text())
        return 0
    try:
        config = compose.compose(arguments, print)
        connect.prepare(config.cluster.address)
        from rlhf.launch import launch  # Ray reads its settings when it is imported.

        launch(config)
    except (InputError, RunError) as error:
        from rlhf.reporting.text import printable

        print(printable(f"error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except (Stopped, KeyboardInterrupt) as stop:
        return 128 + getattr(stop, "signal", 2)
    except Exception as error:
        if isinstance(error, OSError) and error.filename and lack_of_space(error):
            print(f"error: Cannot write {error.filename}: {error.strerror}", file=sys.stderr)
        else:
            traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
