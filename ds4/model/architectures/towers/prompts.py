"""What a model's small files say of how it takes images."""

from ds4.chat.images.families import FAMILIES, Family
from ds4.chat.tokenizer import Tokenizer
from ds4.errors import ModelError
from ds4.model.architectures.towers.loading import processor_settings, vision_family
from ds4.model.source.source import ModelSource


def find_image_family(source: ModelSource, tokenizer: Tokenizer) -> Family | str:
    """How the model's prompts hold images, or else a clause that says why they cannot."""
    if (name := vision_family(source)) is None:
        return "it has no vision tower that ds4 can use"
    kind = FAMILIES[name]
    for token in (kind.placeholder, *kind.markers):
        if token not in tokenizer.added:
            return f"its tokenizer lacks {token}"
    try:
        family = kind(source.config, processor_settings(source))
        family.layout((640, 480), "auto")
    except (ModelError, ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
        return f"its image processor's settings cannot be used ({error})"
    return family
