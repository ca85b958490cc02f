"""Counts work outside the model: lines run in each function, characters rendered and tokenized.

A loop inside C, such as a copy or a search of a list, counts as one line.
"""

import sys
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import ds4
from ds4.chat.prompt.template import Template
from ds4.chat.tokenizer import Tokenizer

TEMPLATE = "lines of the chat template"
RENDERED, TOKENIZED = "characters rendered", "characters tokenized"

_PACKAGE = f"{Path(ds4.__file__).parent}/"
_MODEL = ("model/", "kernels/", "metal/")
_ENCODERS = (Tokenizer.encode, Tokenizer.encode_more, Tokenizer.encode_document)
_ENCODER_CODES = {method.__code__ for method in _ENCODERS}
# Ten times the input may cost ten times the work, give or take fixed parts. A square costs 100.
_MOST_GROWTH, _NEGLIGIBLE = 15, 1000


class Meter:
    """Sees this thread, and the threads that start while it is installed."""

    def __init__(self):
        self._work = None

    @contextmanager
    def installed(self):
        before = threading.gettrace()
        threading.settrace(self._enter)
        try:
            yield self
        finally:
            threading.settrace(before)

    @contextmanager
    def counting(self):
        before, self._work = sys.gettrace(), Counter()
        sys.settrace(self._enter)
        try:
            yield self._work
        finally:
            sys.settrace(before)
            self._work = None

    def _enter(self, frame, event, argument):
        work, code = self._work, frame.f_code
        if work is None:
            return None
        file = code.co_filename.removeprefix(_PACKAGE)
        if file == "<template>" or code.co_qualname.startswith("_Sandbox."):
            name = TEMPLATE
        elif file == code.co_filename or file.startswith(_MODEL):
            return None
        else:
            name = f"{file}: {code.co_qualname}"
        if code in _ENCODER_CODES:
            work[TOKENIZED] += len(frame.f_locals["text"])

        def count(frame, event, argument):
            work[name] += 1
            if event == "return" and code is Template.render.__code__:
                work[RENDERED] += len(argument or "")
            return count

        return count


def superlinear(usual, tenfold):
    """What grew too fast. Each function is judged alone, so that no fixed cost hides it."""
    return {
        name: (usual[name], count)
        for name, count in tenfold.items()
        if count > _MOST_GROWTH * usual[name] + _NEGLIGIBLE
    }
