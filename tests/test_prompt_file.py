import pytest

from ds4.errors import Ds4Error
from ds4.prompt_file import decode_prompt

RUSSIAN = "Расскажи о погоде в Новосибирске.\n"
TEXTS = [RUSSIAN, "Tell me a story.\n", "Γεια σου κόσμε\n", "你好，请介绍一下你自己。\n" * 9]


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_unicode_is_read_with_or_without_a_mark(text, encoding):
    assert decode_prompt(text.encode(encoding), "file") == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "cp1251", "koi8-r"])
def test_russian_of_any_length_is_read_or_refused(encoding):
    for text in (RUSSIAN[:end] for end in range(1, len(RUSSIAN))):
        try:
            read = decode_prompt(text.encode(encoding), "file")
        except Ds4Error:
            continue
        assert read == text


@pytest.mark.parametrize(
    "text", ["a", "\x1b[31mred\x1b[0m", "8=FIX.4.2\x019=65\x01", "why Ã© and â€™?", "+ZeVnLIqe-"]
)
def test_utf_8_that_looks_like_something_else_is_read_as_it_is(text):
    assert decode_prompt(text.encode(), "file") == text
