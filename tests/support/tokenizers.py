import base64

import pytest

import headrace


def write_tiktoken(path):
    tokens = [bytes([byte]) for byte in range(256)] + [b"th", b"the", b" the", b"in", b"ing", b" a", b"\xc3\xa9"]
    path.write_text("".join(f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)))
    return path


def from_hub(name):
    try:
        return headrace.load_tokenizer(name)
    except headrace.TransientError:
        pytest.skip("the Hugging Face hub cannot be reached")
