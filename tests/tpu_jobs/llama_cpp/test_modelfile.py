import pytest

from headrace import SettingsError
from headrace.chat.encoder import ChatEncoder
from headrace.tokenizers.tokenizer import with_chat
from tests.support import chat, llama_cpp
from tests.support.llama_cpp import PLAIN_TEMPLATE, described, reciting
from tpu_jobs.llama_cpp.modelfile import modelfile

TEMPLATES = {name: chat.stock(name) for name in chat.TEMPLATES} | {
    "default system": (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{{ '<|im_start|>assistant\n' if add_generation_prompt else '' }}"
    ),
    # Like Mistral's third.
    "system last": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] "
        "{{ messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' else '' }}{{ m.content }}[/INST]"
        "{% elif m.role == 'assistant' %} {{ m.content + eos_token }}{% endif %}{% endfor %}"
    ),
    "syntax as text": '{% raw %} """\nSYSTEM {{ .System }} \\n \t\U0001f600\u200d }}{% endraw %}' + PLAIN_TEMPLATE,
}
CONVERSATIONS = [
    chat.turns(*texts, system=system)
    for system in (None, 'Say """yes""" {{ .Prompt }}.')
    for texts in (["Why?"], ["a {{ b }}", "c", "日本語"], ["1", "2", "3", "4", "5", "6", "7"])
]


def test_a_model_without_a_template_gets_the_bare_prompt_and_its_makers_sampling(tokenizer):
    model = described(tokenizer, generation={"temperature": 0.6, "top_p": None, "top_k": "1\nSYSTEM no"})
    assert modelfile(model, "a.gguf").splitlines() == [
        "FROM ./a.gguf",
        "TEMPLATE {{ .Prompt }}",
        'PARAMETER stop "</s>"',
        "PARAMETER temperature 0.6",
        "PARAMETER repeat_penalty 1.0",
    ]


def test_a_template_without_a_pattern_is_left_to_the_user(tokenizer, caplog):
    text = modelfile(described(tokenizer, PLAIN_TEMPLATE.replace("m.role + ': '", "loop.index ~ ': '")), "a.gguf")
    assert "\nTEMPLATE" not in text and "Add a TEMPLATE" in text and "Add a TEMPLATE" in caplog.text


def test_it_warns_of_a_model_that_ollama_computes_differently(tokenizer, caplog):
    rope = {"rope_type": "yarn", "factor": 4.0}
    assert "YaRN" not in modelfile(described(tokenizer, rope_parameters=rope), "a.gguf") + caplog.text
    assert "YaRN" in modelfile(described(tokenizer, model_type="qwen3", rope_parameters=rope), "a.gguf")
    assert "YaRN" in caplog.text


def test_a_file_s_name_cannot_add_a_line(tokenizer):
    with pytest.raises(SettingsError, match="printable"):
        modelfile(described(tokenizer), "a\nSYSTEM b.gguf")


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with llama_cpp.ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.mark.drill
@pytest.mark.parametrize("name", TEMPLATES)
def test_ollama_prompts_as_the_template_does_and_stops(name, ollama, tokenizer, tmp_path):
    template = TEMPLATES[name]
    model, encoder = described(tokenizer, template, add_bos=True), ChatEncoder(with_chat(tokenizer, template=template))
    ids = [*tokenizer.encode("Y"), encoder.end_id, *tokenizer.encode("x")]
    ollama.create(model, tmp_path, reciting(model.shape, ids))
    for messages in CONVERSATIONS:
        assert ollama.prompt(messages) == encoder.render(messages, prompts=True).removeprefix("<s>")
    answer = ollama.answer(CONVERSATIONS[4])
    assert (answer["message"]["content"], answer["done_reason"]) == ("Y", "stop")
    assert answer["prompt_eval_count"] == len(encoder.prompt(CONVERSATIONS[4]))  # so with BOS once, or not at all


@pytest.mark.drill
def test_ollama_stops_at_words_and_keeps_a_system_message_that_the_template_refuses(ollama, own_bpe, tmp_path):
    refusal = "{{ raise_exception('No system') if messages[0].role == 'system' else '' }}"
    model = described(own_bpe, refusal + PLAIN_TEMPLATE.replace("eos_token", """'@"'"""))
    ids = [id for text in 'Y@"x' for id in own_bpe.encode(text)]
    ollama.create(model, tmp_path, reciting(model.shape, ids))
    messages = chat.turns("Why?", system="Be kind.")
    assert ollama.prompt(messages) == "user: Be kind.\n\nWhy?\nassistant:"
    assert ollama.answer(messages)["message"]["content"] == "Y"
