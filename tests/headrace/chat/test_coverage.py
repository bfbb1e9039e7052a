"""Whatever a conversation holds is written, counted or refused."""

import os
import pathlib
import subprocess

import pytest
import transformers

import headrace
from headrace.chat.encoder import ChatEncoder
from headrace.chat.template import RefusedError
from headrace.tokenizers.tokenizer import with_chat
from tests.support import chat

TORCH_PYTHON = os.environ.get("HEADRACE_TORCH_PYTHON")
HEADERS = chat.stock("headers")
CUTTING = HEADERS.replace("m.content | trim + '<eot>' }}\n", "m.content.split('</think>')[-1] | trim + '<eot>' }}\n")
THINKING = chat.CONVERSATIONS[3]
APART = [*chat.turns("Why?"), {"role": "assistant", "content": "Because.", "reasoning_content": "Hm."}]
THOUGHT = "<think>\nHm.\n</think>\n\nBecause."


def without(role):
    return HEADERS.replace("in messages", f"in messages if m.role != '{role}'")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chat.write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def written(folder):
    def written(template, messages, tools=(), **options):
        encoder = ChatEncoder(with_chat(headrace.load_tokenizer(folder), template=template))
        encoded = chat.encode(encoder, messages, tools, **options)
        return encoder.decode(encoded.ids), encoder.decode(encoded.ids[encoded.is_target]), encoded

    return written


@pytest.mark.parametrize(
    ("template", "messages", "targets"),
    [
        (CUTTING, chat.turns("2 + 2?", "<think>Hm.</think>4"), "<think>Hm.</think>4<eot>"),
        (CUTTING, chat.turns("Why?", THOUGHT.removeprefix("<think>\n")), f"{THOUGHT}<eot>"),
        (CUTTING, APART, f"{THOUGHT}<eot>"),
        (HEADERS, APART, f"{THOUGHT}<eot>"),
        (HEADERS, [APART[0], {"role": "assistant", "content": "Because.", "thinking": "Hm."}], f"{THOUGHT}<eot>"),
        (chat.stock("rewriting"), THINKING, f"{THOUGHT}<|im_end|>{THINKING[3]['content']}<|im_end|>"),
    ],
)
def test_thoughts_that_a_template_would_lose_are_taught(written, template, messages, targets):
    _, taught, encoded = written(template, messages)
    assert taught == targets and encoded.is_rewritten
    assert (encoded.ids == 511).sum() == targets.count("</think>")  # as the token, not spelled out


def test_thoughts_of_an_answer_that_is_only_context_are_left_out_as_in_a_prompt_and_counted(written, folder):
    messages = [THINKING[0], THINKING[1] | {"weight": 0}, *THINKING[2:]]
    text, _, encoded = written(template := chat.stock("rewriting"), messages)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert text == theirs.apply_chat_template(messages, chat_template=template, tokenize=False)
    assert encoded.unwritten_tokens == len(theirs.encode("\nHm."))


def test_a_role_that_a_template_passes_over_is_written_under_another(written):
    messages = chat.turns("a", "b", "c", "d", system="Be brief.")
    messages[2]["weight"] = 0
    text, taught, _ = written(without("system"), messages)
    assert text == written(HEADERS, chat.turns("Be brief.\n\na", "b", "c", "d"))[0] and taught == "d<eot>"
    as_developer = [messages[0] | {"role": "developer"}, *messages[1:]]
    assert written(without("developer"), as_developer)[0] == written(HEADERS, messages)[0]


@pytest.mark.parametrize(
    ("template", "messages", "tools", "lost"),
    [
        (chat.stock("alternating"), chat.turns("a", "b"), chat.TOOLS, "the definitions of the tools"),
        (chat.stock("alternating"), chat.WITH_A_CALL[:2], (), "the tool call of a message by the assistant"),
        (HEADERS.replace(".function | tojson", ".function.name"), chat.WITH_A_CALL, (), "the tool call"),
        (HEADERS, [chat.WITH_A_CALL[0], chat.WITH_A_CALL[1] | {"content": "Wait."}], (), "the words of"),
        (HEADERS, [{"role": "system", "content": "a", "tools": chat.TOOLS}, *chat.turns("a", "b")], (), "definitions"),
        (without("tool"), chat.WITH_A_CALL, (), "the words of a message by the tool"),
        (HEADERS.replace("in messages", "in messages[-2:]"), chat.turns("a", "a", "a", "a"), (), "by the user"),
    ],
)
def test_what_cannot_be_written_in_any_way_is_refused(written, template, messages, tools, lost):
    with pytest.raises(RefusedError, match=f"leaves out.* {lost}.*chat_template_path"):
        written(template, messages, tools)


def test_tools_that_the_system_message_spells_out_need_no_template(written):
    assert written(HEADERS, chat.turns("a", "b", system=str(chat.TOOLS)), chat.TOOLS)[1] == "b<eot>"


def test_a_template_that_wants_arguments_as_text_gets_them_so(written):
    template = HEADERS.replace(".function | tojson", ".function.name + m.tool_calls[0].function.arguments")
    assert written(template, chat.WITH_A_CALL[:2])[1] == 'weather{"city": "Zürich"}<eom>'


def test_what_an_option_adds_to_the_generation_prompt_is_no_target(written):
    template = chat.stock("rewriting") + "{{ '<think>\n\n</think>\n\n' if add_generation_prompt and quick else '' }}"
    assert written(template, chat.turns("a", "b"))[1] == "<think>\n\n</think>\n\nb<|im_end|>"
    assert written(template, chat.turns("a", "b"), quick=True)[1] == "b<|im_end|>"


@pytest.mark.slow
@pytest.mark.skipif(not TORCH_PYTHON, reason="run `make test-slow`")
@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen2_5", "qwen3", "gemma3", "llama3_1", "mistral_7b_v0_3"])
def test_the_makers_own_templates_lose_nothing(written, name):
    where = "import importlib.util as u; print(u.find_spec('trl').submodule_search_locations[0])"
    trl = pathlib.Path(subprocess.check_output([TORCH_PYTHON, "-c", where], text=True).strip())
    template = (trl / f"chat_templates/{name}.jinja").read_text()
    for messages in (THINKING, APART):
        text, taught, _ = written(template, [{"role": "system", "content": "Be brief."}, *messages])
        assert THOUGHT in taught and "Be brief." in text and "Why?" not in taught
    calling = [chat.WITH_A_CALL[0], chat.WITH_A_CALL[1] | {"tool_calls": [chat.CALL | {"id": "123456789"}]}]
    if name in ("deepseek_r1_distill", "gemma3"):
        with pytest.raises(RefusedError, match="leaves out"):
            written(template, calling, chat.TOOLS)
    else:
        text, taught, _ = written(template, calling, chat.TOOLS)
        assert "Zürich" in taught and "Tells <the> weather" in text
