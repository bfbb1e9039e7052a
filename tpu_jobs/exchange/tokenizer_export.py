"""Rewrites any of our tokenizers as a `tokenizer.json` that gives the same ids."""

import json

from tokenizers import processors

from headrace.errors import HeadraceError
from headrace.tokenizers.conversion import as_huggingface
from headrace.tokenizers.tokenizer import Tokenizer, chat_of

_PROBES = (
    "The quick brown fox, 1,234 times.",
    " two  spaces,\ta tab\nand a line\n\n",
    "na\u00efve \u65e5\u672c\u8a9e \U0001f600",
)


def tokenizer_files(tokenizer: Tokenizer, add_bos: bool, for_chat: bool = False) -> dict[str, str]:
    converted = as_huggingface(tokenizer)
    for probe in _PROBES:
        if converted.encode(probe, add_special_tokens=False).ids != tokenizer.encode(probe):
            raise HeadraceError(
                f"This {tokenizer.type} tokenizer cannot be exported: its ids for {probe!r} would differ."
            )
    converted = as_huggingface(tokenizer, for_chat=True) if for_chat else converted
    bos, eos = (None if id is None else converted.id_to_token(id) for id in (tokenizer.bos_id, tokenizer.eos_id))
    # A prompt starts as the training documents did, and gets no EOS.
    start = [(bos, tokenizer.bos_id)] if add_bos and bos else []
    template = [bos, "$A"] if start else ["$A"]
    converted.post_processor = processors.TemplateProcessing(template, special_tokens=start)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # LlamaTokenizer would rebuild any model as its own BPE
        "bos_token": bos,
        "eos_token": eos,
        # It would spell out a template's own markers too.
        "split_special_tokens": tokenizer.special_tokens_in_text == "spell" and not for_chat,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    if for_chat:
        config = chat_of(tokenizer).named_tokens | config
    return {"tokenizer.json": converted.to_str(), "tokenizer_config.json": json.dumps(config, indent=2)}
