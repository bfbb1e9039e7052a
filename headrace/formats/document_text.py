"""The text of one document: a file of Markdown, plain text or reStructuredText as it is, or a page's main text."""

import importlib.util
import io
import re

from headrace import storage
from headrace.errors import SettingsError, how_to_install
from headrace.formats import COMPRESSED
from headrace.formats.compression import Inflater
from headrace.formats.interface import UnreadableShardError
from headrace.limits import MAX_RECORD_BYTES, record_too_large
from headrace.storage import File

_DOCUMENT = re.compile(rf"(?is).*\.(md|markdown|mdx|txt|text|rst|(?P<page>x?html?))(?P<compressed>{COMPRESSED})?")
_CHARSET = re.compile(rb"""(?i)<(?:meta[^>]*charset|\?xml[^>]*encoding)\s*=\s*["']?([\w-]+)""")
_NOTES = ":is(article, section, .section, .chapter) :is(aside, .sidebar), :is(main, [role=main]) > aside"
_HEAD_BYTES = 2048
_DEPTH_OF_CONTENT = 4  # Resiliparse takes a list that lies nearer to the body for a menu


class UnreadableDocumentError(ValueError):
    """Its arguments are the kind of damage and what is wrong, which never quotes the file."""


def is_document(name: str) -> bool:
    return bool(_DOCUMENT.fullmatch(name))


def is_page(name: str) -> bool:
    return bool((match := _DOCUMENT.fullmatch(name)) and match["page"])


def require_html_reader(page: str) -> None:
    if not importlib.util.find_spec("resiliparse"):
        raise SettingsError(f"{page} is a web page. {how_to_install('html')}")


def stored_bytes(file: File) -> bytes:
    if file.size > MAX_RECORD_BYTES:
        raise UnreadableDocumentError("record_too_large", record_too_large(file.size))
    if file.stamp == storage.BROKEN_LINK:
        raise UnreadableDocumentError("unreadable", "it is a link to a file that is not there")
    try:
        return storage.range_reader(file)(0, file.size) if file.size else b""
    except PermissionError:
        raise UnreadableDocumentError("unreadable", "there is no permission to read it") from None


def _inflated(file: File) -> bytes:
    inflater = Inflater(file)
    try:
        content = inflater.read(0, MAX_RECORD_BYTES + 1)
    except UnreadableShardError as error:
        raise UnreadableDocumentError(error.damage.kind, error.damage.message) from None
    if inflater.damage:
        raise UnreadableDocumentError(inflater.damage.kind, inflater.damage.message)
    if len(content) > MAX_RECORD_BYTES:
        raise UnreadableDocumentError("record_too_large", f"inflated, it is over {MAX_RECORD_BYTES:,} bytes")
    return content


def _decoded(content: bytes, encoding: str) -> str:
    """With every line end as LF."""
    try:
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig" if encoding == "utf-8" else encoding).read()
    except UnicodeError:
        raise UnreadableDocumentError("not_text", f"it is not {encoding} text. Save it as UTF-8") from None
    if "\0" in text:
        raise UnreadableDocumentError("not_text", "it holds zero bytes, so it is no text or UTF-16. Save it as UTF-8")
    return text


def _main_text(content: bytes) -> str:
    from resiliparse.extract.html2text import extract_plain_text
    from resiliparse.parse.encoding import map_encoding_to_html5
    from resiliparse.parse.html import HTMLTree

    declared = _CHARSET.search(content[:_HEAD_BYTES])
    tree = HTMLTree.parse(_decoded(content, str(map_encoding_to_html5(declared[1].decode())) if declared else "utf-8"))
    if not tree.body:  # a page of frames
        return ""
    for titled in tree.body.query_selector_all(":is(h1, h2, h3, h4, h5, h6, section)[id]"):
        titled.delattr("id")  # it repeats the title, so a chapter on search would pass for a search box
    for panel in tree.body.query_selector_all("[role=tabpanel][hidden]"):
        panel.delattr("hidden")
    for note in tree.body.query_selector_all(_NOTES):  # Resiliparse takes them for the site's own sidebar
        plain = tree.create_element("div")
        for child in note.child_nodes:
            plain.append_child(child)
        note.parent.replace_child(plain, note)
    html = re.sub(r"(?s)(<t[dh]\b[^<>]*>)\s*<p>", r"\1", tree.body.html)  # a paragraph would break its table's row
    html = re.sub(r"</p>\s*(</t[dh]>)", r"\1", html)
    return str(extract_plain_text("<div>" * _DEPTH_OF_CONTENT + html, main_content=True, alt_texts=False))


def text_of(file: File, content: bytes) -> bytes:
    """`content` is the file as it is stored."""
    match = _DOCUMENT.fullmatch(file.name)
    assert match is not None
    if storage.is_pointer_text(content):
        raise UnreadableDocumentError("not_downloaded", storage.NOT_DOWNLOADED)
    content = _inflated(file) if match["compressed"] and content else content
    return (_main_text(content) if match["page"] else _decoded(content, "utf-8")).encode()
