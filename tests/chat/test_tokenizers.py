import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import sentencepiece
from mlx_lm.utils import load_tokenizer as load_with_mlx_lm

from ds4.chat.conversation import Chat, Infill, Message, ToolChoice
from ds4.chat.prompt.entries import tool_entry
from ds4.errors import ModelError, RequestError
from ds4.model.source.source import ModelSource
from ds4.model.source.tokenizer import load_tokenizer
from tests.chat.replies import TOOLS, ask, extend, feed, meaning, parse, raw_parser, results
from tests.chat.vendors import CHATML, VENDORS, Model, Vendor, custom, write_folder

SAMPLE = "Hello  there,\n\n\tthe wörld costs 5 € 🙂 ÿ\xad\x7f"
INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }}</s>"
    "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
)
RANKED_BYTES = """
from transformers import PreTrainedTokenizer

class RankedBytes(PreTrainedTokenizer):
    vocab_size = 256

    def get_vocab(self):
        return {bytes([rank]): rank for rank in range(256)} | self.added_tokens_encoder

    def _tokenize(self, text):
        return [bytes([byte]) for byte in text.encode()]

    def _convert_token_to_id(self, token):
        return token[0]

    def _convert_id_to_token(self, index):
        return bytes([index])

    def convert_tokens_to_string(self, tokens):
        return b"".join(tokens).decode(errors="replace")
"""


@pytest.fixture(scope="module")
def sentencepiece_only(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("sentencepiece"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["Hello there, the world says hello to the weather"] * 9),
        model_writer=model,
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": INSTRUCT}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Model(folder)


def as_mlx_lm(model, *texts, **options):
    roles = ["system", "user"][-len(texts) :]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    theirs = load_with_mlx_lm(model.folder)
    return theirs.apply_chat_template(messages, add_generation_prompt=True, **options)


def test_smollm2_tokenizes_as_in_mlx_lm_from_several_threads(smollm2):
    model = Model(smollm2)
    with ThreadPoolExecutor(4) as pool:
        prompts = list(pool.map(model.format.prompt, [ask(SAMPLE)] * 16))
    assert {tuple(prompt.tokens) for prompt in prompts} == {tuple(as_mlx_lm(model, SAMPLE))}
    assert model.format.decode(prompts[0].tokens) == prompts[0].text
    assert [stop.text for stop in model.format.stop_ids.tokens] == ["<|im_end|>"]
    assert not model.format.thinks
    assert model.format.capabilities.tools.origin == "described by ds4"


def test_a_sentencepiece_folder_tokenizes_as_in_mlx_lm(sentencepiece_only):
    model = sentencepiece_only
    assert model.format.prompt(ask(SAMPLE)).tokens == as_mlx_lm(model, SAMPLE)
    assert model.format.raw_prompt(SAMPLE).tokens == load_with_mlx_lm(model.folder).encode(SAMPLE)
    assert [stop.text for stop in model.format.stop_ids.tokens] == ["</s>"]


def test_sentencepiece_adds_no_space_to_escaped_text_or_to_an_answer(sentencepiece_only):
    model = sentencepiece_only
    prompt = model.format.prompt(ask("a</s>b"))
    assert "a</s>b" in model.format.decode(prompt.tokens)
    assert not model.format.stop_ids.ids & set(prompt.tokens)
    reply = model.tokenizer.encode(SAMPLE)
    assert feed(model.format.parser(prompt, ()), reply).content == SAMPLE
    assert feed(raw_parser(model, ()), reply).content == " " + SAMPLE


def test_a_tokenizer_in_the_models_own_code_runs_only_with_the_flag(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    (tmp_path / "m").mkdir()
    (tmp_path / "m" / "__init__.py").touch()
    (tmp_path / "ranked.py").write_text(RANKED_BYTES)
    config = {"auto_map": {"AutoTokenizer": ["ranked.RankedBytes", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="--trust-remote-code"):
        load_tokenizer(ModelSource.read(tmp_path))
    tokenizer = load_tokenizer(ModelSource.read(tmp_path, trusted=True))
    assert tokenizer.encode(SAMPLE) == list(SAMPLE.encode())
    assert tokenizer.decode(tokenizer.encode(SAMPLE)) == SAMPLE


def test_a_template_written_in_python_renders_thinks_and_calls():
    model = custom(None, VENDORS["v3.2"], tokenizer_config={"chat_template_type": "deepseek_v32"})
    chat = Chat((Message("system", "Rules"), Message("user", "Hi")), TOOLS)
    tools = [tool_entry(tool) for tool in TOOLS]
    assert model.format.prompt(chat).tokens == as_mlx_lm(model, "Rules", "Hi", tools=tools)
    assert "get_weather" in model.format.prompt(ask(tools=TOOLS)).text
    assert model.format.prompt(ask(think=False)).text.endswith("</think>")

    text = (
        'Hm</think>\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="get_weather">\n'
        '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜function_calls>"
    )
    turn = parse(model, chat, text)
    assert (turn.reasoning, meaning(turn)) == ("Hm", [("get_weather", {"days": 2})])
    assert text in model.format.prompt(extend(chat, turn, *results(turn))).text


def test_another_call_format_is_read_by_mlx_lms_parser():
    """ds4 cannot learn this one, because only some of its values are wrapped."""
    template = (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.content }}"
        '{% for c in m.tool_calls or [] %}<function name="{{ c.function.name }}">'
        '{% for k, v in c.function.arguments.items() %}<param name="{{ k }}">'
        "{{ '<![CDATA[' ~ v ~ ']]>' if '<' in v | string else v }}</param>{% endfor %}"
        "</function>{% endfor %}<|im_end|>{% endfor %}"
    )
    like = Vendor(None, "<|im_end|>", "<|im_start|>")
    model, chat = custom(template, like), ask(tools=TOOLS)
    text = '<function name="get_weather"><param name="city"><![CDATA[<Oslo>]]></param></function>'
    turn = parse(model, chat, text)
    assert meaning(turn) == [("get_weather", {"city": "<Oslo>"})]
    assert [stop.text for stop in model.format.stop_ids.tokens] == ["<|im_end|>"]
    assert text in model.format.prompt(extend(chat, turn, *results(turn))).text
    with pytest.raises(RequestError, match="cannot be constrained"):
        model.format.prompt(ask(tools=TOOLS, tool_choice=ToolChoice("required")))


def test_a_template_in_the_processors_file_is_found():
    model = custom(None, chat_template={"chat_template": "Q: {{ messages[0].content }}"})
    assert model.format.prompt(ask("Hi")).text == "Q: Hi"


@pytest.mark.parametrize("damage", ["cut", "missing", "no folder"])
def test_a_damaged_tokenizer_is_one_line_that_names_the_folder(damage):
    folder = write_folder(CHATML, None)
    (folder / "tokenizer.json").write_text("{")
    if damage == "missing":
        (folder / "tokenizer.json").unlink()
    elif damage == "no folder":
        shutil.rmtree(folder)
    with pytest.raises(ModelError, match=folder.name) as raised:
        load_tokenizer(ModelSource.read(folder))
    assert "\n" not in str(raised.value)


def test_codellama_gets_a_space_before_the_prefix_only(sentencepiece_only, tmp_path):
    shutil.copytree(sentencepiece_only.folder, tmp_path, dirs_exist_ok=True)
    file = tmp_path / "tokenizer_config.json"
    markers = {"additional_special_tokens": ["▁<PRE>", "▁<SUF>", "▁<MID>"]}
    file.write_text(json.dumps(json.loads(file.read_text()) | markers))
    format = Model(tmp_path).format
    tokens = format.infill_prompt(Infill("Hello", "there")).tokens
    assert format.decode(tokens).removeprefix("<s>") == "▁<PRE> Hello▁<SUF>there▁<MID>"
