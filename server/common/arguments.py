"""A call's arguments, for the APIs that carry them as an object."""

from pydantic_core import from_json

from ds4.server.http.wire import Json


def parse_arguments(text: str) -> Json:
    """As much of the object as there is: a token limit may have cut it."""
    try:
        value = from_json(text, allow_inf_nan=False, allow_partial="trailing-strings")
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def custom_input(text: str) -> str:
    """The string in a custom tool's arguments, or all of them if the model wrote others."""
    value = parse_arguments(text).get("input")
    return value if isinstance(value, str) else text


def is_whole(text: str) -> bool:
    try:
        from_json(text)
    except ValueError:
        return False
    return True
