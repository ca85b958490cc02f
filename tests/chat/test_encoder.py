"""Tokenizing in cached pieces gives the tokens of a whole encoding, for a fraction of the work."""

import os
import random
import tracemalloc
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, trainers
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

from ds4.chat.conversation import Chat, Message
from ds4.chat.encoding.cuts import Cuts
from ds4.chat.encoding.encoder import Encoder
from ds4.chat.prompt.escaping import Escaper
from ds4.chat.tokenizer import Tokenizer
from tests.chat.replies import TOOLS, call, extend, results
from tests.chat.vendors import Model, custom
from tests.support.templates import PROMPT_OPENS

ADDED = [
    AddedToken("<|end|>", normalized=False),
    AddedToken("<|left|>", lstrip=True, normalized=False),
    AddedToken("<|right|>", rstrip=True, normalized=False),
    AddedToken("<|both|>", lstrip=True, rstrip=True, normalized=False),
    AddedToken("<|word|>", single_word=True, normalized=False),
    AddedToken("<|normal|>", normalized=True),
    AddedToken("<|in|>", normalized=False),
    AddedToken("<|in|>!", normalized=False),
    AddedToken("[lap]", normalized=False),
    AddedToken("x[l", normalized=False),
    AddedToken("@go", rstrip=True, normalized=False),
]
CONTROLS = [token.content for token in ADDED]
WORDS = ["the", "cat", "of", "a", "x", "Кот", "猫", "的", "é", "e\u0301", "ﬁ", "'s", "12", "🙂"]
GAPS = [
    " ",
    " ",
    " ",
    "  ",
    "\n",
    "\n\n",
    " \n",
    "\t",
    "。",
    "，",
    ".",
    "!",
    "▁",
    "\ufdd0",
    "\ufdd1",
]
CL100K = (
    r"(?i:'s|'t|'re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def byte_level(**options):
    return pre_tokenizers.ByteLevel(**{"add_prefix_space": False, **options})


def split_by(pattern):
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([split, byte_level(use_regex=False)])


def metaspace(scheme, split=False):
    return pre_tokenizers.Metaspace(prepend_scheme=scheme, split=split)


LLAMA_2 = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
SQUEEZED = normalizers.Sequence([normalizers.NFKC(), normalizers.Replace(Regex(" {2,}"), " ")])
KINDS = {
    "gpt-2": ("bytes", None, byte_level()),
    "prefix space": ("bytes", None, byte_level(add_prefix_space=True)),
    "qwen": ("bytes", normalizers.NFC(), split_by(CL100K)),
    "stripping": ("bytes", normalizers.Strip(), split_by(CL100K)),
    "tokens across words": ("bytes", None, byte_level(use_regex=False)),
    "llama 2": ("pieces", LLAMA_2, None),
    "mistral": ("pieces", None, metaspace("first")),
    "gemma": ("pieces", normalizers.Replace(" ", "▁"), None),
    "t5": ("unigram", SQUEEZED, metaspace("always", split=True)),
}


@cache
def tokenizer_of(kind):
    family, normalizer, pre_tokenizer = KINDS[kind]
    rng = random.Random(0)
    corpus = ["".join(rng.choices(WORDS * 2 + GAPS[:12], k=30)) for _ in range(200)]
    options = {"vocab_size": 700, "show_progress": False}
    if family == "bytes":
        backend = Backend(models.BPE())
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(initial_alphabet=alphabet, **options)
    elif family == "pieces":
        backend = Backend(models.BPE(unk_token="<unk>", fuse_unk=True))
        trainer = trainers.BpeTrainer(special_tokens=["<unk>"], initial_alphabet=["b"], **options)
    else:
        backend = Backend(models.Unigram())
        trainer = trainers.UnigramTrainer(special_tokens=["<unk>"], unk_token="<unk>", **options)
    backend.normalizer = normalizer
    # SentencePiece learns its pieces within words, though it does not split the text it encodes.
    backend.pre_tokenizer = metaspace("always", split=True) if family == "pieces" else pre_tokenizer
    backend.train_from_iterator(corpus, trainer)
    backend.pre_tokenizer = pre_tokenizer
    backend.add_tokens(ADDED)
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend))


@cache
def encoder_of(tokenizer, controls):
    """It cuts wherever it may, and its cache lives through all examples."""
    cuts = Cuts(tokenizer, controls, least_characters=0, usual_characters=1)
    return Encoder(tokenizer, cuts), Escaper(tokenizer, controls)


def texts(controls):
    atoms = st.sampled_from([*WORDS, *GAPS, *GAPS, *controls, "x[lap]"])
    return st.lists(atoms, max_size=14).map("".join)


def check_exact(tokenizer, controls, framing, said, other):
    encoder, escaper = encoder_of(tokenizer, tuple(controls))
    raw = framing + said + other
    assert list(encoder.encode(raw, "", None, literals=False).tokens) == tokenizer.encode(raw)

    head = framing.replace("\ufdd0", "") + escaper.escape(said)
    text, sequel = head + controls[0] + escaper.escape(other), head + other.replace("\ufdd0", "")
    encoding, whole = encoder.encode(text, "", None), escaper.encode(text)
    assert list(encoding.tokens) == whole
    common = os.path.commonprefix([whole, escaper.encode(sequel)])  # noqa: RUF071
    assert encoder.shared(encoding, sequel) == len(common)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=150, deadline=None, derandomize=True)
@given(framing=texts(CONTROLS), said=texts(CONTROLS), other=texts(CONTROLS))
def test_pieces_give_the_tokens_of_a_whole_encoding(kind, framing, said, other):
    check_exact(tokenizer_of(kind), CONTROLS, framing, said, other)


def test_a_trained_tokenizer_gives_them_too(smollm2):
    tokenizer, rng = Model(smollm2).tokenizer, random.Random(0)
    controls = ["<|im_end|>", "<|im_start|>"]
    for _ in range(200):
        parts = ("".join(rng.choices(WORDS + GAPS + controls, k=20)) for _ in range(3))
        check_exact(tokenizer, controls, *parts)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_tokenizer_is_cut_where_that_is_safe(kind):
    encoder, _ = encoder_of(tokenizer_of(kind), tuple(CONTROLS))

    def pieces(text):
        return len(encoder.encode(text, "", None).starts)

    assert pieces("a<|end|>a<|both|>a") == 3
    assert pieces("the cat of") == (1 if kind == "tokens across words" else 3)


def prose(seed, words):
    return " ".join(random.Random(seed).choices(["the", "user", "asks", "weather", "is"], k=words))


@pytest.fixture
def counted(monkeypatch):
    """A chat format, and the length of each text that its tokenizer is given."""
    model, lengths = custom(PROMPT_OPENS.text), []
    encode = model.tokenizer.encode
    monkeypatch.setattr(model.tokenizer, "encode", lambda t: lengths.append(len(t)) or encode(t))
    return model.format, lengths


def test_a_turn_tokenizes_little_more_than_its_new_text(counted):
    format, lengths = counted
    chat = Chat((Message("system", prose("rules", 2000)), Message("user", "Go")), TOOLS)
    for step in range(30):
        turn = Message("assistant", "", prose(step, 50), (call(id=f"call{step}", city=f"{step}"),))
        chat = extend(chat, turn, *results(turn, prose(-step, 600) + " <|im_end|> quoted"))
    size = len(format.prompt(chat).text)
    assert 0.9 * size < sum(lengths) < 1.05 * size
    assert max(lengths) < 2200

    # The answer ends the loop, so the template drops every thought in it.
    lengths.clear()
    answer = Message("assistant", prose("answer", 100))
    prefix = format.next_prefix(chat, answer)
    assert sum(lengths) < size / 15

    lengths.clear()
    question = Message("user", prose("question", 100))
    prompt = format.prompt(extend(chat, answer, question))
    assert prompt.tokens[: len(prefix.tokens)] == prefix.tokens
    assert sum(lengths) < len(question.content) + 300


def test_a_growing_raw_prompt_tokenizes_only_its_end(counted):
    format, lengths = counted
    text = prose(0, 20_000)
    format.raw_prompt(text)
    lengths.clear()
    prompt = format.raw_prompt(text + " and more")
    assert 0 < sum(lengths) < 2200
    assert format.decode(prompt.tokens) == text + " and more"


def test_the_cache_stays_within_its_bytes():
    tokenizer, most_bytes = tokenizer_of("qwen"), 100_000
    encoder = Encoder(tokenizer, Cuts(tokenizer, CONTROLS), most_bytes)
    tracemalloc.start()
    try:
        for number in range(2000):
            encoder.encode(f"the cat {number}", "", None)
        kept_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert most_bytes / 2 < kept_bytes < 1.2 * most_bytes
