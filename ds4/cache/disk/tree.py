"""The files of one key as a tree of token prefixes, kept in memory so that no lookup reads."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ds4.cache.disk.files import File, key_of
from ds4.cache.disk.format import Label
from ds4.tokens import Tokens, common_prefix

_MARK = 1 << 31
"""In a piece's `place`, a mark has this where a run of rows has its first key.

Keys are signed 32-bit numbers, negative for images, so none can equal it.
"""


@dataclass(eq=False)
class Piece:
    path: Path
    label: Label
    nbytes: int
    used: float
    parent: "Piece | None" = None
    children: dict[tuple[int, int], "Piece"] = field(default_factory=dict)

    @property
    def place(self) -> tuple[int, int]:
        """Its start and first key, which tell it from its siblings.

        A child may start anywhere within its parent's rows, so a branch copies nothing.
        """
        return self.label.start, self.label.tokens[0] if self.label.tokens else _MARK

    @property
    def is_dead_end(self) -> bool:
        return not self.children and not self.label.resumable

    def lineage(self) -> list["Piece"]:
        pieces = [self]
        while parent := pieces[-1].parent:
            pieces.append(parent)
        return pieces[::-1]


@dataclass
class Route:
    """What the tree holds of some tokens."""

    rows: list[Piece] = field(default_factory=list)
    covered: int = 0
    marks: dict[int, Piece] = field(default_factory=dict)
    """For each mark's position, the last of its pieces that has been written."""
    forks: set[int] = field(default_factory=set)
    """Where other sequences leave these tokens."""

    def whole_marks(self) -> set[int]:
        return {at for at, piece in self.marks.items() if piece.label.resumable}

    def rows_before(self, position: int) -> Piece | None:
        """The piece that holds the token before this position."""
        return next((piece for piece in reversed(self.rows) if piece.label.start < position), None)


class Tree:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.key = key_of(folder)
        self.nbytes = 0
        self.pieces: dict[Path, Piece] = {}
        self._roots: dict[tuple[int, int], Piece] = {}

    def adopt(self, files: Iterable[File]) -> None:
        """Take the files that lead from the first token to a point of resuming."""
        waiting = defaultdict(list)
        for file in files:
            if label := file.label:
                waiting[label.parent].append(Piece(file.path, label, file.nbytes, file.used))
        pieces = waiting.pop(self.key, [])
        while pieces:
            piece = pieces.pop()
            if piece.place not in self._siblings(piece):
                self.add(piece)
                for child in waiting.pop(piece.label.name, []):
                    child.parent = piece
                    pieces.append(child)
        self.sweep()

    def add(self, piece: Piece) -> None:
        self._siblings(piece)[piece.place] = piece
        self.pieces[piece.path] = piece
        self.nbytes += piece.nbytes

    def remove(self, piece: Piece) -> list[Path]:
        """Remove it and its descendants. Returns their paths, children before parents."""
        if piece.path not in self.pieces:
            return []
        del self._siblings(piece)[piece.place]
        removed = [piece]
        for each in removed:
            removed.extend(each.children.values())
            del self.pieces[each.path]
            self.nbytes -= each.nbytes
        return [each.path for each in reversed(removed)]

    def sweep(self, spared: Iterable[Piece] = ()) -> list[Path]:
        """Remove the pieces that lead to no point of resuming."""
        spared, removed = set(spared), []
        # A piece is added after its parent, so this meets children first.
        for piece in reversed(list(self.pieces.values())):
            if piece.is_dead_end and piece not in spared:
                removed += self.remove(piece)
        return removed

    def leaves(self) -> Iterator[Piece]:
        return (piece for piece in self.pieces.values() if not piece.children)

    def route(self, tokens: Tokens) -> Route:
        route, children = Route(), self._roots
        while route.covered < len(tokens):
            piece = children.get((route.covered, tokens[route.covered]))
            if piece is None:
                break
            label, children = piece.label, piece.children
            route.rows.append(piece)
            route.covered += common_prefix(label.tokens, tokens[label.start : label.end])
            _note_children(route, piece, tokens)
        return route

    def _siblings(self, piece: Piece) -> dict[tuple[int, int], Piece]:
        return piece.parent.children if piece.parent else self._roots


def _note_children(route: Route, piece: Piece, tokens: Tokens) -> None:
    if route.covered < piece.label.end:
        route.forks.add(route.covered)
    for (start, first), child in piece.children.items():
        if start > route.covered:
            continue
        if first == _MARK:
            while child.children:
                child = child.children[start, _MARK]
            route.marks[start] = child
        elif start == len(tokens) or first != tokens[start]:
            route.forks.add(start)
