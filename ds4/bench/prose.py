"""English text of any length, made up on the spot so that no cache has seen it."""

import random

_PEOPLE = (
    "baker", "captain", "clerk", "doctor", "engineer", "farmer", "gardener", "judge", "merchant",
    "miner", "nurse", "painter", "pilot", "printer", "sailor", "student", "tailor", "teacher",
)  # fmt: skip
_DEEDS = (
    "borrowed", "bought", "carried", "cleaned", "counted", "described", "found", "hid",
    "inspected", "lost", "measured", "moved", "painted", "repaired", "sold", "weighed",
)  # fmt: skip
_QUALITIES = (
    "broken", "cheap", "dusty", "famous", "foreign", "green", "heavy", "narrow", "new", "plain",
    "rare", "round", "silver", "small", "strange", "wooden",
)  # fmt: skip
_THINGS = (
    "barrel", "bell", "boat", "cart", "chair", "clock", "coat", "compass", "drum", "ladder",
    "lamp", "letter", "map", "mirror", "rope", "saddle", "table", "wheel",
)  # fmt: skip
_PLACES = (
    "bridge", "castle", "farm", "forest", "harbor", "island", "library", "market", "mill",
    "museum", "river", "school", "station", "theater", "tower", "valley",
)  # fmt: skip
_TIMES = (
    "After the storm", "At dawn", "Before dinner", "During the fair", "In the spring",
    "Last winter", "Late that night", "On Monday", "The next day", "Years later",
)  # fmt: skip
_SENTENCES = (
    "{time}, the {person} {deed} a {quality} {thing} near the {place}.",
    "Nobody at the {place} knew why the {person} had {deed} the {thing}.",
    "The {thing} was {quality}, so the {person} took it to the {place}.",
    "{time}, a {person} from the {place} asked who had {deed} the {quality} {thing}.",
)


def _fill(pattern: str, chance: random.Random) -> str:
    return pattern.format(
        time=chance.choice(_TIMES),
        person=chance.choice(_PEOPLE),
        deed=chance.choice(_DEEDS),
        quality=chance.choice(_QUALITIES),
        thing=chance.choice(_THINGS),
        place=chance.choice(_PLACES),
    )


def passage(characters: int, seed: int | None = None) -> str:
    """Whole words up to about that length. A number comes first, so two differ from the start."""
    chance = random.Random(seed)
    text = f"{chance.randrange(10**5, 10**6)}."
    shortest = len(text)
    while len(text) <= characters:
        text += " " + _fill(chance.choice(_SENTENCES), chance)
    return text[: max(shortest, text.rfind(" ", 0, max(characters, 0) + 1))]


def story_request(seed: int | None = None) -> str:
    """Asks for a long answer, on a subject that changes so that answers do not repeat."""
    pattern = "Write a very long story about a {person} and a {quality} {thing} at the {place}."
    return _fill(pattern, random.Random(seed))
