"""Text formatting for messages."""


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Return `count` with `noun` in the right number: "1 image", "1,000 images". `plural` defaults to `noun` + "s"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
