"""Chat templates of the families' kinds, written for these tests, and a tokenizer for them.

`<<` and `>>` stand where transformers needs marks to tell the assistant's part. Headrace gets none.
"""

import json
import re

import tokenizers

from headrace.datasets.tuning_records import Conversation
from tests.support import corpus

SPECIAL = ["<pad>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<head>", "</head>", "<eot>", "<eom>", "<turn>"]
SPECIAL += ["<end_of_turn>", "[INST]", "[/INST]", "[CALLS]", "[RESULT]", "[/RESULT]"]

TEMPLATES = {
    # Like Qwen3: thoughts before the last question are dropped, and the last turn always has some.
    "rewriting": """
        {%- if tools %}{{ '<|im_start|>system\n' }}{% for tool in tools %}{{ tool | tojson + '\n' }}{% endfor %}
        {{- '<|im_end|>\n' }}{% endif %}
        {%- set last = namespace(question=0) %}
        {%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}
        {%- for m in messages %}
            {%- if m.role == 'assistant' %}
                {%- set thought = m.content.rpartition('</think>')[0].replace('<think>', '').strip() %}
                {%- set shown = loop.index0 > last.question and (loop.last or thought) %}
                {{- '<|im_start|>assistant\n' }}<<{{ '<think>\n' + thought + '\n</think>\n\n' if shown else '' }}
                {{- m.content.split('</think>')[-1].lstrip() }}
                {%- for call in m.tool_calls %}{{ '<call>' + call.function | tojson + '</call>' }}{% endfor %}
                {{- '<|im_end|>' }}>>{{ '\n' }}
            {%- else %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endif %}
        {%- endfor %}
        {%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}""",
    # Like Llama 3: it trims, and turns end on ids other than EOS, a call on another than an answer.
    "headers": """
        {{- bos_token }}{% for m in messages %}{{ '<head>' + m.role + '</head>\n\n' }}
            {%- if 'tool_calls' in m %}<<{{ m.tool_calls[0].function | tojson + '<eom>' }}>>
            {%- elif m.role == 'assistant' %}<<{{ m.content | trim + '<eot>' }}>>
            {%- else %}{{ m.content | trim + '<eot>' }}{% endif %}
        {%- endfor %}{{ '<head>assistant</head>\n\n' if add_generation_prompt else '' }}""",
    # Like Gemma 3: the system message joins the first question, turns must alternate, and end on a second EOS.
    "alternating": """
        {{- bos_token }}{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}
        {%- for m in messages[1 if system else 0:] %}
            {%- if (m.role == 'user') != loop.index0 is even %}{{ raise_exception('Roles must alternate') }}{% endif %}
            {%- if m.role == 'assistant' %}{{ '<turn>model\n' }}<<{{ m.content | trim + '<end_of_turn>' }}>>{{ '\n' }}
            {%- else %}{{ '<turn>user\n' + (system if loop.first else '') + m.content | trim + '<end_of_turn>\n' }}
            {%- endif %}
        {%- endfor %}{{ '<turn>model\n' if add_generation_prompt else '' }}""",
    # Like Mistral: no generation prompt, and a space before an answer but none before a call.
    "brackets": """
        {{- bos_token }}{% for m in messages %}
            {%- if m.tool_calls %}<<{{ '[CALLS]' + m.tool_calls | tojson + eos_token }}>>
            {%- elif m.role == 'assistant' %}{{ ' ' }}<<{{ m.content + eos_token }}>>
            {%- elif m.role == 'tool' %}{{ '[RESULT]' + m.content + '[/RESULT]' }}
            {%- else %}{{ '[INST]' + m.content + '[/INST]' }}{% endif %}
        {%- endfor %}""",
}


def stock(name):
    return re.sub("<<|>>", "", TEMPLATES[name].strip())


def with_marks(name):
    return TEMPLATES[name].strip().replace("<<", "{% generation %}").replace(">>", "{% endgeneration %}")


def turns(*texts, system=None):
    roles = ("user", "assistant") * len(texts)
    opening = [{"role": "system", "content": system}] if system else []
    return opening + [{"role": role, "content": text} for role, text in zip(roles, texts)]


CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells <the> weather"}}]
WITH_A_CALL = [
    *turns("Is it raining?"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "rain"},
    {"role": "assistant", "content": "Yes."},
]
CONVERSATIONS = [
    turns("What is 12 + 30?", "It is 42."),
    turns("yes", "yes", "yes", "yes", "assistant", "user", system="Say yes."),
    turns("  spaces \n", " around, naïve 日本語 😀 \n", "and?", "\nA line first."),
    turns("Why?", "<think>\nHm.\n</think>\n\nBecause.", "Really?", "<think>\nSure.\n</think>\n\nYes."),
    turns("Nothing?", "", "A question at the end"),
]


def write_tokenizer(folder, template="", **config):
    """Of 512 tokens, as the random models have."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    options = {"special_tokens": SPECIAL, "initial_alphabet": byte_level.alphabet(), "show_progress": False}
    tokenizer.train_from_iterator(corpus.documents(100), tokenizers.trainers.BpeTrainer(vocab_size=510, **options))
    tokenizer.add_tokens(["<think>", "</think>"])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(named | ({"chat_template": template} if template else {}) | config)
    )
    return folder


def encode(encoder, messages, tools=(), **options):
    return encoder.encode(Conversation.of(messages, tools=tools, chat_template_kwargs=options))


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
