"""The pieces of a reply, in the order they are read from the model's tokens."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    """More of a call's JSON arguments. They are complete before the next call starts."""

    index: int
    text: str


Delta = Reasoning | Text | CallStart | CallArguments
