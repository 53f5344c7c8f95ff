import time


def echo(text: str, seconds: float = 0) -> str:
    """Repeat a text.

    Args:
        text: What to repeat
        seconds: How long to take
    """
    time.sleep(seconds)
    return text


def undocumented(text):
    return text
