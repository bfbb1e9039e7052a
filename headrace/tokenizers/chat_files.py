"""Finds what a model's makers wrote about conversations: its template, and the tokens that it names."""

import json
from collections.abc import Callable
from typing import Any

from headrace import model_files
from headrace.errors import SettingsError
from headrace.schema import Frozen

ReadBeside = Callable[[str], bytes | None]  # a file's content, by its name


class ChatSettings(Frozen):
    template: str = ""
    tool_template: str = ""
    """For conversations with tools, if that is another."""
    named_tokens: dict[str, str] = {}
    """Such as `bos_token`, as a template uses them."""
    stop_ids: tuple[int, ...] = ()
    """All that end generation, which may be more than EOS."""


def json_beside(read: ReadBeside, name: str) -> dict[str, Any]:
    return dict(json.loads(read(name) or "{}"))


def token_text(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _templates(value: Any) -> dict[str, str]:
    named = {each["name"]: each["template"] for each in value} if isinstance(value, list) else {"default": value}
    return {"template": named.get("default") or "", "tool_template": named.get("tool_use") or ""}


def _templates_beside(read: ReadBeside) -> dict[str, str]:
    if content := read("chat_template.jinja"):
        for_tools = read("additional_chat_templates/tool_use.jinja") or b""
        return {"template": content.decode("utf-8-sig"), "tool_template": for_tools.decode("utf-8-sig")}
    in_config = json_beside(read, "tokenizer_config.json").get("chat_template")
    return _templates(in_config or json_beside(read, "chat_template.json").get("chat_template"))


def chat_settings_beside(read: ReadBeside) -> ChatSettings:
    config = json_beside(read, "special_tokens_map.json") | json_beside(read, "tokenizer_config.json")
    tokens = {key: token_text(value) for key, value in config.items() if key.endswith("_token")}
    ends = (json_beside(read, name).get("eos_token_id") for name in ("generation_config.json", "config.json"))
    end: Any = next((each for each in ends if each is not None), [])
    return ChatSettings(
        **_templates_beside(read),
        named_tokens={key: text for key, text in tokens.items() if isinstance(text, str)},
        stop_ids=tuple(end) if isinstance(end, list) else (end,),
    )


def templates_in_files(location: str) -> dict[str, str]:
    """In a Jinja file, a JSON file with the key `chat_template`, or a Hugging Face model."""
    try:
        if (content := model_files.read_file(location)) is None:
            return _templates_beside(lambda name: model_files.read(location, name))
        is_json = location.endswith(".json")
        return _templates(json.loads(content).get("chat_template") if is_json else content.decode("utf-8-sig"))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SettingsError(f"chat_template_path {location} cannot be read: {error}.") from error
