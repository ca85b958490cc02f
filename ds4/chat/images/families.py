"""How each family of models scales an image, and what it writes into the prompt for it.

Sizes and pixels equal those of transformers' processors, which round in just these ways.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.Image import Resampling

from ds4.chat.conversation import Detail
from ds4.chat.images.files import Size
from ds4.tokens import VisionFamily

Pixels = NDArray[np.uint8]
Config = Mapping[str, Any]


@dataclass(frozen=True)
class Layout:
    """What becomes of one image. Its tiles all have one size, and most families make only one."""

    sizes: tuple[Size, ...]
    """The image is resized to each of these in turn."""
    resample: Resampling
    tile: Size
    grid: tuple[int, int]
    """A tile's height and width in placeholders."""
    texts: tuple[str, ...]
    """What stands before each tile's placeholders, and after the last tile's."""

    @property
    def tile_count(self) -> int:
        return len(self.texts) - 1

    @property
    def placeholders(self) -> int:
        return self.tile_count * self.grid[0] * self.grid[1]

    def cut(self, picture: PIL.Image.Image) -> list[Pixels]:
        """The tiles row by row, and last the whole image at the size of one."""
        for size in self.sizes:
            picture = picture.resize(size, self.resample)
        (width, height), whole = self.tile, np.asarray(picture)
        if picture.size == self.tile:
            return [whole]
        tiles = [
            whole[top : top + height, left : left + width]
            for top in range(0, picture.height, height)
            for left in range(0, picture.width, width)
        ]
        return [*tiles, np.asarray(picture.resize(self.tile, self.resample))]


class Family(Protocol):
    placeholder: ClassVar[str]
    markers: ClassVar[tuple[str, ...]]
    """The other tokens that its vocabulary must have."""
    in_template: ClassVar[str]
    """What the family's chat template writes for an image part."""

    def __init__(self, config: Config, processor: Config) -> None:
        """Takes config.json and the image processor's settings."""

    def layout(self, size: Size, detail: Detail) -> Layout: ...


class SmolVLM:
    """Square tiles, and an overview. A low detail is the overview alone."""

    placeholder: ClassVar[str] = "<image>"
    markers: ClassVar[tuple[str, ...]] = ("<fake_token_around_image>",)
    in_template: ClassVar[str] = placeholder

    def __init__(self, config: Config, processor: Config) -> None:
        tower = config["vision_config"]
        self._side = int(tower["image_size"])
        self._rows = self._side // int(tower["patch_size"]) // int(config.get("scale_factor", 2))
        self._longest = min(
            int(processor.get("size", {}).get("longest_edge", 4 * self._side)), 4096
        )
        self._splits = bool(processor.get("do_image_splitting", True))
        self._resample = Resampling(processor.get("resample", Resampling.LANCZOS))

    def layout(self, size: Size, detail: Detail) -> Layout:
        side, (edge,) = self._side, self.markers
        first = _with_longest(size, self._longest)
        first = (first[0] + first[0] % 2, first[1] + first[1] % 2)
        columns = rows = 1
        if self._splits and detail != "low":
            whole_tiles = _with_longest(first, math.ceil(max(first) / side) * side)
            columns, rows = (math.ceil(length / side) for length in whole_tiles)
        texts = [f"{edge}<global-img>", edge]
        if columns * rows > 1:
            tiles = [
                "\n" * (row > 0 and column == 0) + f"{edge}<row_{row + 1}_col_{column + 1}>"
                for row in range(rows)
                for column in range(columns)
            ]
            texts = [*tiles, "\n\n" + texts[0], edge]
        sizes = (first, (columns * side, rows * side))
        return Layout(sizes, self._resample, (side, side), (self._rows, self._rows), tuple(texts))


def _with_longest(size: Size, longest: int) -> Size:
    width, height = size
    if width >= height:
        return longest, max(int(longest / (width / height)), 1)
    return max(int(longest * (width / height)), 1), longest


class Qwen:
    """The image keeps its own size, rounded to whole placeholders, within a range of areas."""

    placeholder: ClassVar[str] = "<|image_pad|>"
    markers: ClassVar[tuple[str, ...]] = ("<|vision_start|>", "<|vision_end|>")
    in_template: ClassVar[str] = placeholder.join(markers)
    # The published settings allow 16,384, and the tower's work grows with the square of that.
    _MOST_PLACEHOLDERS: ClassVar[Mapping[Detail, int]] = {"low": 256, "auto": 2560, "high": 4096}

    def __init__(self, config: Config, processor: Config) -> None:
        tower, areas = config["vision_config"], processor.get("size", {})
        self._side = int(tower.get("patch_size", 16)) * int(tower.get("spatial_merge_size", 2))
        self._least_area = int(processor.get("min_pixels") or areas.get("shortest_edge", 2**16))
        self._most_area = int(processor.get("max_pixels") or areas.get("longest_edge", 2**24))
        self._resample = Resampling(processor.get("resample", Resampling.BICUBIC))

    def layout(self, size: Size, detail: Detail) -> Layout:
        side, most, area = self._side, self._MOST_PLACEHOLDERS[detail], size[0] * size[1]
        most_area = min(self._most_area, most * side**2)
        least_area = min(self._least_area, most_area)
        counts = [round(length / side) for length in size]
        if math.prod(counts) * side**2 > most_area:
            counts = [math.floor(length / math.sqrt(area / most_area) / side) for length in size]
        elif math.prod(counts) * side**2 < least_area:
            counts = [math.ceil(length * math.sqrt(least_area / area) / side) for length in size]
        return _one_tile(counts, most, side, self._resample, self.markers)


class Gemma:
    """The image is scaled up or down to fill a budget of placeholders."""

    placeholder: ClassVar[str] = "<|image|>"
    markers: ClassVar[tuple[str, ...]] = ("<|image>", "<image|>")
    in_template: ClassVar[str] = placeholder

    def __init__(self, config: Config, processor: Config) -> None:
        tower = config["vision_config"]
        self._side = int(tower.get("patch_size", 16)) * int(tower.get("pooling_kernel_size", 3))
        # These are the least and the greatest budget that the models were trained with.
        self._budgets = {
            "low": 70,
            "auto": int(processor.get("max_soft_tokens", 280)),
            "high": 1120,
        }
        self._resample = Resampling(processor.get("resample", Resampling.BICUBIC))

    def layout(self, size: Size, detail: Detail) -> Layout:
        side, most = self._side, self._budgets[detail]
        scale = math.sqrt(most * side**2 / (size[0] * size[1]))
        counts = [math.floor(scale * length / side) for length in size]
        if 0 in counts:
            counts = [length // min(size) for length in size]
        return _one_tile(counts, most, side, self._resample, self.markers)


def _one_tile(
    counts: list[int], most: int, side: int, resample: Resampling, texts: tuple[str, ...]
) -> Layout:
    """`counts` is the width and height in placeholders. A thin strip is kept within `most`."""
    columns, rows = (min(max(count, 1), most) for count in counts)
    size = (columns * side, rows * side)
    return Layout((size,), resample, size, (rows, columns), texts)


FAMILIES: Mapping[VisionFamily, type[Family]] = {
    "smolvlm": SmolVLM,
    "qwen3_5": Qwen,
    "gemma4": Gemma,
}
