"""Protection against formula injection in CSV files."""


def escape_formula(value: object) -> object:
    """Return a string that starts with =, +, - or @ with an apostrophe before it, and any other `value` unchanged."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
