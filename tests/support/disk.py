"""Looks at a disk tier's folder from outside."""

from ds4.cache.disk.format import read_label


def stored_files(root):
    return sorted(root.glob("ds4-*/*"))


def stored_bytes(root):
    return sum(path.stat().st_size for path in stored_files(root))


def stored_labels(root):
    return {path: read_label(path) for path in stored_files(root)}


def stored_rows(root):
    """The first and end position of each file of rows."""
    labels = stored_labels(root).values()
    return sorted((label.start, label.end) for label in labels if label.tokens)


def stored_marks(root):
    labels = stored_labels(root).values()
    return sorted(label.start for label in labels if label.resumable and not label.tokens)


def useless_files(root):
    """Those that cannot be reached from the first token, or lead to no point of resuming."""
    labels = {path.stem: label for path, label in stored_labels(root).items()}
    keys = {folder.name.removeprefix("ds4-") for folder in root.iterdir()}
    useful = set()
    for name, label in labels.items():
        lineage = [name]
        while lineage[-1] in labels:
            lineage.append(labels[lineage[-1]].parent)
        if label.resumable and lineage[-1] in keys:
            useful.update(lineage)
    return set(labels) - useful


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)
