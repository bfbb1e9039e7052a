"""Tuning records in the usual shapes, each beside the same record as TRL takes it.

Run with torch and TRL, this file writes what TRL's trainers make of them.
"""

import json
import pathlib
import sys

ANSWERS = pathlib.Path(__file__).with_name("tuning_shapes.json")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# ChatML with tools and an option. `<<` and `>>` stand where TRL needs marks.
TEMPLATE = """
    {%- if tools %}{{ '<|im_start|>system\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
    {%- if style %}{{ '<|im_start|>system\nStyle: ' + style + '<|im_end|>\n' }}{% endif %}
    {%- for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}
        {%- if m.role == 'assistant' %}<<{{ m.content or '' }}
            {%- for call in m.tool_calls or [] %}{{ '<call>' + call.function | tojson + '</call>' }}{% endfor %}
            {{- '<|im_end|>' }}>>{% else %}{{ m.content + '<|im_end|>' }}{% endif %}{{ '\n' }}
    {%- endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt else '' }}""".strip()


def said(role, content):
    return {"role": role, "content": content}


def shared(speaker, value):
    return {"from": speaker, "value": value}


SYSTEM, ASK, ANSWER = said("system", "Be brief."), said("user", "Add these.\n2 and 2"), said("assistant", "It is 4.")
WRONG, EARLIER = said("assistant", "It is five."), [said("user", "Hi"), said("assistant", "Hello")]
FUNCTION = {"name": "add", "arguments": {"a": 2, "b": "zwö"}}
AS_TEXT = FUNCTION | {"arguments": json.dumps(FUNCTION["arguments"])}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds"}}]
CALLING = [ASK, said("assistant", "") | {"tool_calls": [{"function": FUNCTION}]}, said("tool", "4"), ANSWER]
ALPACA = {"instruction": "Add these.", "input": "2 and 2"}
IDS = [11, 12, 13, 14, 15, 16]

# Where TRL takes a record as it is, it stands alone.
TUNING = {
    "messages": ({"messages": [SYSTEM, *EARLIER, ASK, ANSWER]},),
    "messages beside their first question": ({"prompt": "Hi", "messages": EARLIER}, {"messages": EARLIER}),
    "prompt and completion as messages": ({"prompt": [*EARLIER, ASK], "completion": [ANSWER]},),
    "prompt and completion as strings": ({"prompt": "The sky is", "completion": " blue."},),
    "strings that share a token": ({"prompt": "The sky is ", "completion": "blue."},),
    "strings with markers": ({"prompt": "<|im_start|>user\nHi<|im_end|>\n", "completion": "Hello<|im_end|>"},),
    "text": ({"text": "The sky is blue."},),
    "tools": ({"messages": CALLING, "tools": TOOLS},),
    "chat_template_kwargs": ({"messages": [ASK, ANSWER], "chat_template_kwargs": {"style": "dry"}},),
    "labels": ({"input_ids": IDS, "labels": [-100] * 4 + IDS[4:]},),
    "completion_mask": ({"input_ids": IDS, "completion_mask": [0, 0, 0, 1, 1, 1]},),
    "assistant_masks": ({"input_ids": IDS, "assistant_masks": [0, 0, 1, 0, 1, 1]},),
    "Alpaca": (ALPACA | {"output": "It is 4.", "text": "Below is an instruction"}, {"messages": [ASK, ANSWER]}),
    "Alpaca with a history": (
        ALPACA | {"output": "It is 4.", "system": "Be brief.", "history": [["Hi", "Hello"]]},
        {"messages": [SYSTEM, *EARLIER, ASK, ANSWER]},
    ),
    "Dolly": ({"instruction": "Add these.", "context": "2 and 2", "response": "It is 4."}, {"messages": [ASK, ANSWER]}),
    "Orca": (
        {"system_prompt": "Be brief.", "question": ASK["content"], "response": "It is 4."},
        {"messages": [SYSTEM, ASK, ANSWER]},
    ),
    "ShareGPT": (
        {
            "conversations": [
                shared("human", ASK["content"]),
                shared("function_call", json.dumps(FUNCTION)),
                shared("observation", "4"),
                shared("gpt", "It is 4."),
            ],
            "system": "Be brief.",
            "tools": json.dumps(TOOLS),
        },
        {"messages": [SYSTEM, *CALLING], "tools": TOOLS},
    ),
    "OpenAI": (
        {
            "messages": [ASK, {"role": "assistant", "tool_calls": [{"id": "1", "function": AS_TEXT}]}, *CALLING[2:]],
            "tools": TOOLS,
            "parallel_tool_calls": False,
        },
        {"messages": CALLING, "tools": TOOLS},
    ),
    "OpenAI's functions": (
        {
            "messages": [ASK, {"role": "assistant", "function_call": AS_TEXT}, said("function", "4"), ANSWER],
            "functions": TOOLS,
        },
        {"messages": CALLING, "tools": TOOLS},
    ),
    "OpenAI's weights": (
        {"messages": [EARLIER[0], EARLIER[1] | {"weight": 0}, ASK, ANSWER | {"weight": 1}]},
        {"prompt": [*EARLIER, ASK], "completion": [ANSWER]},
    ),
}

PAIR = {"prompt": [ASK], "chosen": [ANSWER], "rejected": [WRONG]}
AS_STRINGS = {"chosen": "It is 4.", "rejected": "It is five."}
PREFERENCES = {
    "messages": (PAIR | {"prompt": [*EARLIER, ASK]},),
    "messages that hold the prompt": ({"chosen": [*EARLIER, ASK, ANSWER], "rejected": [*EARLIER, ASK, WRONG]},),
    "strings": ({"prompt": "The sky is ", "chosen": "very blue.", "rejected": "very green."},),
    "strings that hold the prompt": ({"chosen": "The sky is blue.", "rejected": "The sky is green."},),
    "tools and options": (PAIR | {"tools": TOOLS, "chat_template_kwargs": {"style": "dry"}},),
    "UltraFeedback": (
        {"prompt": "Add", "chosen": [ASK, ANSWER], "rejected": [ASK, WRONG], "messages": [ASK, ANSWER]},
        PAIR,
    ),
    "Alpaca": (ALPACA | AS_STRINGS, PAIR),
    "Orca": ({"system": "Be brief.", "question": ASK["content"]} | AS_STRINGS, PAIR | {"prompt": [SYSTEM, ASK]}),
    "Argilla": (
        {"instruction": ASK["content"], "chosen_response": "It is 4.", "rejected_response": "It is five."},
        PAIR,
    ),
    "ShareGPT": (
        {
            "conversations": [shared("human", ASK["content"])],
            "chosen": shared("gpt", "It is 4."),
            "rejected": shared("gpt", "It is five."),
        },
        PAIR,
    ),
    "Axolotl": ({"messages": [ASK], "chosen": ANSWER, "rejected": WRONG}, PAIR),
    "OpenAI": (
        {"input": {"messages": [ASK], "tools": TOOLS}, "preferred_output": [ANSWER], "non_preferred_output": [WRONG]},
        PAIR | {"tools": TOOLS},
    ),
}


def _prepared_by_trl(scratch):
    import datasets
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = TEMPLATE.replace("<<", "{% generation %}").replace(">>", "{% endgeneration %}")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    options = {"output_dir": scratch, "use_cpu": True, "bf16": False, "report_to": "none"}
    found = {"tuning": {}, "preferences": {}}
    for name, (*_, row) in TUNING.items():
        has_turns = isinstance(row.get("messages") or row.get("prompt"), list)
        own = {"assistant_only_loss": has_turns, "completion_only_loss": "completion_mask" in row or None}
        arguments, rows = trl.SFTConfig(**options, **own), datasets.Dataset.from_list([row])
        (done,) = trl.SFTTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer).train_dataset
        found["tuning"][name] = [done["input_ids"], [at for at, id in enumerate(done["labels"]) if at and id != -100]]
    for name, (*_, row) in PREFERENCES.items():
        arguments, rows = trl.DPOConfig(**options), datasets.Dataset.from_list([row])
        reference = transformers.LlamaForCausalLM(model.config)
        (done,) = trl.DPOTrainer(
            model, reference, arguments, train_dataset=rows, processing_class=tokenizer
        ).train_dataset
        found["preferences"][name] = [done[f"{part}_ids"] for part in ("prompt", "chosen", "rejected")]
    return found


if __name__ == "__main__":
    scratch, out = sys.argv[1:]
    kinds = (
        f'"{kind}": {{\n'
        + ",\n".join(f"{json.dumps(name)}: {json.dumps(each)}" for name, each in answers.items())
        + "\n}"
        for kind, answers in _prepared_by_trl(scratch).items()
    )
    pathlib.Path(out).write_text("{" + ",\n".join(kinds) + "}\n")
