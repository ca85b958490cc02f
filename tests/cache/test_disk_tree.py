"""The disk tier's tree of prefixes, without any files."""

from pathlib import Path

from ds4.cache.disk.format import Label
from ds4.cache.disk.tree import Piece, Tree
from ds4.tokens import as_tokens


def test_rows_that_start_with_any_image_key_are_not_taken_for_a_mark():
    tree = Tree(Path("ds4-key"))

    def add(parent, start, keys):
        name = parent.label.name if parent else tree.key
        label = Label("model", name, start, as_tokens(keys), int(not keys), not keys)
        piece = Piece(Path(label.name), label, 1, 0, parent)
        tree.add(piece)
        return piece

    text = add(None, 0, [5, 6])
    mark = add(text, 2, [])
    image = add(text, 2, [-1, -7])
    route = tree.route(as_tokens([5, 6, -1, -7]))
    assert (route.rows, route.marks) == ([text, image], {2: mark})
