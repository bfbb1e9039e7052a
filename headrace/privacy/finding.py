"""Where a text holds an address, a number or a key.

Each pattern that goes over a whole text starts with a literal, and looks behind only from there. Python finds a literal
about ten times as fast as a class of characters, so a class is first translated into one of its members.
"""

import functools
import ipaddress
import re
from collections.abc import Callable, Iterator
from typing import Literal

Kind = Literal["secret", "email", "iban", "card", "ip", "phone"]  # of two that overlap, the first names the place
Place = tuple[int, int]

_WIDE_MARKS = {wide.encode(): b" " for wide in "\u00a0\u2009\u202f"}
_WIDE_MARKS |= {wide.encode(): b"-" for wide in "\u2010\u2011\u2012\u2013"}
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_NUMBER = re.compile(rb"0(?:[ ()./-]{0,5}+0){6,}+")


class Text:
    def __init__(self, content: bytes) -> None:
        self.content = content
        self.plain = content.lower()  # of the same length, with a word processor's spaces and dashes as plain ones
        for wide, mark in _WIDE_MARKS.items():
            if wide[-1] in content:  # one byte is found far faster than three
                self.plain = self.plain.replace(wide, mark * len(wide))
        if b"\\" in content:  # a log or a tool's result may be JSON, where a line ends with a letter
            self.plain = re.sub(rb"\\[nrt]", b"\n\n", self.plain)

    @functools.cached_property
    def zeroed(self) -> bytes:
        return self.plain.translate(_DIGITS_AS_ZERO)

    @functools.cached_property
    def numbers(self) -> list[Place]:
        """Stretches of seven digits or more, with the marks that people put between them."""
        return [(max(each.start() - 3, 0), each.end()) for each in _NUMBER.finditer(self.zeroed)]

    def before(self, at: int, pattern: re.Pattern[bytes], reach: int = 40) -> re.Match[bytes] | None:
        return pattern.search(self.plain, max(at - reach, 0), at)


# Email addresses.

_LETTER = rb"(?:[a-z0-9]|[\xc3-\xc5][\x80-\xbf])"
_DOT = rb"(?:\.|\ ?[\[({<]\ ?(?:dot|\.)\ ?[\])}>]\ ?|\ dot\ )"
_DOMAIN = rb"(?:%b(?:%b|-){0,62}+%b){1,8}(?P<top>[a-z]{2,24})(?!_?[a-z0-9])" % (_LETTER, _LETTER, _DOT)
_AT_SIGNS = [
    re.compile(at + _DOMAIN)
    for at in (rb"@", rb"%40", rb"&#0?64;", rb"at(?<=[\[({<]at)[\])}>] ?", rb"@(?<=[\[({ ]@)[\])}] ?")
]
_SPACED_AT = re.compile(rb"at(?:(?<=[\[({<] at) [\])}>] ?|(?<= at) (?=[a-z0-9.-]{1,63} dot ))" + _DOMAIN)
_MAILBOX = re.compile(rb"(?:%b|_)(?:%b|[_%%+'\\-]|%b)*+(?: ?[\[({<] ?| )?\Z" % (_LETTER, _LETTER, _DOT))
_NO_MAILBOX = re.compile(rb"git|(?<=%)[sd]|(facebook|instagram|twitter)-")  # a remote, a format string, a handle
_FILE_SUFFIXES = {b"png", b"jpg", b"jpeg", b"gif", b"svg", b"webp", b"js", b"css", b"txt", b"service"}
# Each ends at the @ of a mail's ID. People also write `References:` before their referees, so it is not enough alone.
_MESSAGE_IDS = (
    rb"""(message[-_]id|content-id|in[-_]reply[-_]to)(["']?:(\r?\n[ \t])?|["'\]]*[ \t]*[,=])[ \t"']*<[^\s<>:]+""",
    rb"<([a-z]*+\d\w*\$[\w$]+|\d{5,}+(\.\d{5,}+){2,})",  # as Outlook and Python make them up
    rb"(?<![a-z])references:(\s*<\d[^\s<>]*>)+\s*<\d[^\s<>]*",
)
_MESSAGE_ID = re.compile(rb"(%b)\Z" % b"|".join(_MESSAGE_IDS))


def _emails(text: Text) -> Iterator[Place]:
    for pattern in (*_AT_SIGNS, _SPACED_AT):
        for domain in pattern.finditer(text.plain):
            mailbox = text.before(domain.start(), _MAILBOX, 80)
            is_a_mention = pattern is _AT_SIGNS[0] and mailbox and mailbox[0][-1] in b" ([{<"
            if not mailbox or is_a_mention or domain["top"] in _FILE_SUFFIXES:
                continue
            is_no_mailbox = _NO_MAILBOX.fullmatch(text.plain, *mailbox.span())
            if not is_no_mailbox and not text.before(domain.start(), _MESSAGE_ID, 400):
                yield mailbox.start(), domain.end()


# Cards and accounts.

_ALONE = rb"(?<![a-z0-9_])(?<![0-9]\.)"
_CARD_SHAPES = [
    re.compile(rb"%b(?=(%b)(?![a-z0-9_]))" % (_ALONE, shape))
    for shape in (
        rb"[2-6]\d{12,18}(?!\.\d)",
        rb"[2-6]\d{3}([ .-]{1,3})\d{4}\2\d{4}\2\d{4}",
        rb"[46]\d{3}([ .-]{1,3})\d{4}\2\d{4}\2\d{4}\2\d{3}",
        rb"3\d{3}([ .-]{1,3})\d{6}\2\d{4,5}",
    )
]
# Visa; Mastercard and Mir; American Express; Diners Club; JCB; Discover, UnionPay and Maestro.
_ISSUED = re.compile(r"4\d{12}(\d{3}){0,2}|(5\d|2[2-7])\d{14}|3[47]\d{13}|3[0689]\d{12}|35\d{14}|6\d{15}|6[02-7]\d{17}")
_IBAN = re.compile(rb"00(?<=(?<![a-z0])[a-z]{2}00)(?:[ -]{0,3}+[a-z0]){11,30}")


def _digits(number: bytes) -> str:
    return re.sub(rb"\D", b"", number).decode()


def _cards(text: Text) -> Iterator[Place]:
    from stdnum import luhn

    for start, stop in text.numbers:
        for shape in _CARD_SHAPES if stop - start >= 13 else ():
            for found in shape.finditer(text.plain, start, stop + 2):
                if _ISSUED.fullmatch(digits := _digits(found[1])) and luhn.is_valid(digits):
                    yield found.span(1)


def _ibans(text: Text) -> Iterator[Place]:
    for found in _IBAN.finditer(text.zeroed):
        from stdnum import iban

        start = found.start() - 2
        ends = (start + word.end() for word in re.finditer(rb"[a-z0-9]+", text.plain[start : found.end()]))
        for end in (each for each in ends if each - start >= 15):
            if iban.is_valid(text.plain[start:end].decode(), check_country=False):
                yield start, end
                break


# IP addresses.

_IPV4_END = re.compile(rb"\.(?<=[0-9]\.)(?P<rest>\d{1,3}\.\d{1,3}\.\d{1,3})(?![a-z0-9_])(?!\.\d)")
_IPV4_START = re.compile(rb"(?<![a-z0-9_])(?<![0-9]\.)\d{1,3}\Z")
_NUMBERING = re.compile(
    rb"(version|release|build|firmware|sections?|sect?\.|chapter|\xc2\xa7|rfc ?\d+,?)\W{0,4}\Z|\w==\Z"
)
_IPV6_END = re.compile(rb":(?<=[0-9a-f]:)(?=(?P<rest>(?:[0-9a-f]{0,4}:){1,6}[0-9a-f]{0,4})(?![a-z0-9_:]))")
_IPV6_START = re.compile(rb"(?<![a-z0-9_])(?:[23][0-9a-f]{3}|f[cde][0-9a-f]{2})\Z")


def _names_a_machine(candidate: bytes) -> bool:
    """A netmask or the loopback address is the same everywhere."""
    try:
        address = ipaddress.ip_address(candidate.decode())
    except ValueError:
        return False
    is_a_version = candidate.startswith(b"0.") or candidate.endswith(b".0.0.0")
    return not (address.is_loopback or address.is_multicast or address.is_reserved or is_a_version)


def _ips(text: Text) -> Iterator[Place]:
    for end_pattern, start_pattern in ((_IPV4_END, _IPV4_START), (_IPV6_END, _IPV6_START)):
        for end in end_pattern.finditer(text.plain):
            start = text.before(end.start(), start_pattern, 4)
            is_address = start and _names_a_machine(text.plain[start.start() : end.end("rest")])
            if start and is_address and not text.before(start.start(), _NUMBERING):
                yield start.start(), end.end("rest")


# Telephone numbers.

_GROUPS = rb"(?:[ ()./-]{0,5}+\d++)"
_INTERNATIONAL = re.compile(rb"(?<![a-z0-9.+])(?:\(?\+ ?|00(?=[1-9]\d{0,2}[ -]))[1-9]\d*+%b{0,7}" % _GROUPS)
_NORTH_AMERICAN = re.compile(
    rb"(?<![0-9])(?<![0-9][.-])(?:1[ .-]{0,3})?"
    rb"(?:\([2-9]\d\d\)[ .-]{0,3}\d{3}[ .-]{0,3}|[2-9]\d\d(?:[./-]{1,3} ?\d{3}[.-]{1,3}| {1,3}\d{3}[.-]{1,3}|"
    rb"(?P<spaced> {1,3}\d{3} {1,3})))\d{4}(?![0-9])(?![.-][0-9])"
)
_NATIONAL = re.compile(rb"%b(?<![0-9][/:-])\(?0[1-9]\d{0,3}(?:[ ()./-]{1,5}+\d{2,8}+){1,4}" % _ALONE)
_ANY_NUMBER = re.compile(rb"(?<![a-z0-9_])\(?\d++%b{0,5}" % _GROUPS)
_PHONE_WORD = re.compile(
    rb"(?<![a-z\[])((?:tele?|cell)?phone|tel|telefon|t\xc3\xa9l|ph|mobile?|mob|cell|fax|whatsapp|hotline|helpline|"
    rb"call (?:me|us|him|her|them) (?:at|on)|call|text (?:me|us) (?:at|on))"
    rb"(?:[ _](?:number|no|is|at|on))*[\s.:#=\"'*|-]{0,8}\Z"
)
_DATE = re.compile(rb"\d{1,4}([./-])\d\d?\1(\d\d|\d{4})(?![./-]?\d)|(19|20)\d\d ?-+ ?(19|20)\d\d")
# Where a number starts with a zero. Germany's plan takes nearly any such number, so it comes last.
_REGIONS = ("GB", "FR", "AU", "IN", "JP", "NL", "CH", "ZA", "DE")


def _is_a_number(number: bytes, region: str | None, must_exist: bool) -> bool:
    import phonenumbers

    try:
        parsed = phonenumbers.parse(re.sub(rb"^00", b"+", number).decode(), region)
    except phonenumbers.NumberParseException:
        return False
    is_whole = phonenumbers.is_possible_number_with_reason(parsed) == phonenumbers.ValidationResult.IS_POSSIBLE
    return phonenumbers.is_valid_number(parsed) if must_exist else is_whole


def _longest(found: re.Match[bytes], is_a_number: Callable[[bytes], bool]) -> Iterator[Place]:
    """Another number may follow it, after only a space."""
    for group in reversed([*re.finditer(rb"\d++(?![.-]\d)", found[0])]):
        end = found.start() + group.end()
        following = found.string[end : end + 1]
        if (following == b"x" or not following.isalnum()) and is_a_number(found[0][: group.end()]):  # x: an extension
            yield found.start(), end
            return


def _is_international(number: bytes) -> bool:
    is_grouped = bool(re.search(rb"\d[ ()-]+\d|\d\.\d+\.\d", number))
    if len(_digits(number)) < 9 or not (is_grouped or b"." not in number):
        return False
    return _is_a_number(number, None, must_exist=not is_grouped or number.startswith(b"00"))


def _is_national(number: bytes) -> bool:
    if not 10 <= len(_digits(number)) <= 12 or _DATE.match(number) or re.fullmatch(rb"\d+\.\d+", number):
        return False
    are_pairs = not re.search(rb"\d{3}", number)  # which is how France writes them, and a dump of bytes too
    return any(_is_a_number(number, region, must_exist=True) for region in (("FR",) if are_pairs else _REGIONS))


def _phones(text: Text) -> Iterator[Place]:
    for start, stop in text.numbers:
        within = text.plain, start, stop + 2
        for found in _INTERNATIONAL.finditer(*within):
            yield from _longest(found, _is_international)
        for found in _NORTH_AMERICAN.finditer(*within):
            if not found["spaced"] or _is_a_number(found[0], "US", must_exist=True):
                yield found.span()
        for found in _NATIONAL.finditer(*within) if stop - start < 40 else ():  # a longer one is a table
            yield from _longest(found, _is_national)
        first = _ANY_NUMBER.search(*within)
        if first and not _DATE.match(first[0]) and text.before(first.start(), _PHONE_WORD):
            yield from _longest(first, lambda number: 7 <= len(_digits(number)) <= 13)


# Keys and passwords.

_KEY_SHAPES = (
    rb"AKIA[A-Z0-9]{16}\b",  # Amazon
    rb"ASIA[A-Z0-9]{16}\b",
    rb"AIza[\w-]{35}",  # Google
    rb"ya29\.[\w.-]{19,}\w",
    rb"GOCSPX-[\w-]{24,}",
    rb"gh[pousr]_[A-Za-z0-9]{30,}",  # GitHub
    rb"github_pat_\w{22,}",
    rb"glpat-[\w-]{20,}",  # GitLab
    rb"xox[abeprs]-[A-Za-z0-9-]{10,}",  # Slack
    rb"hooks\.slack\.com/services/[\w/]{20,}",
    rb"sk-(?=[\w-]{0,200}[A-Z0-9]{2})[\w-]{20,}",  # OpenAI and Anthropic
    rb"sk_(?:live|test)_[A-Za-z0-9]{16,}",  # Stripe
    rb"rk_(?:live|test)_[A-Za-z0-9]{16,}",
    rb"whsec_[A-Za-z0-9+/]{24,}",
    rb"hf_[A-Za-z0-9]{30,}",  # Hugging Face
    rb"npm_[A-Za-z0-9]{36}",
    rb"pypi-Ag[\w-]{50,}",
    rb"SG\.[\w-]{20,}\.[\w-]{20,}",  # SendGrid
    rb"eyJ[\w-]{8,2000}+\.eyJ[\w-]{4,}+\.[\w-]*",  # a JSON Web Token
)
_KEY = re.compile(rb"(?:(?<![A-Za-z0-9])|(?<=\\[nrt]))(?:%b)" % b"|".join(_KEY_SHAPES))
# A key is one long word, and few words are as long as the shortest key.
_KEY_LETTERS_AS_X = bytes(ord("x" if re.match(rb"[\w./+-]", bytes([byte])) else " ") for byte in range(256))
_LONG_WORD = re.compile(b"x" * 15 + b"x*+")
_PRIVATE_KEY = re.compile(  # also one that is cut short, indented, or written with \n
    rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----"
    rb"(?:\s*Proc-Type: \S+\s+DEK-Info: [\w,-]+|(?:[\s\"'>#]|\\[nr])*+[A-Za-z0-9+/=]{16,}+)+"
    rb"(?:[^-]{0,80}-----END [A-Z ]{1,40}-----)?"
)
_IN_URL = re.compile(rb"://[^\s/:@\[\]]{0,64}:(?P<value>[^\s/\"']{3,128})@(?=[a-z0-9\[])")
_IN_COMMAND = re.compile(rb"-u (?<= -u )[^\s:]{1,64}:(?P<value>[^\s\"']{6,128})")
_IN_HEADER = re.compile(rb"b(?:earer|asic(?<=: basic)) (?P<value>[\w~+/.-]{15,}[\w=]=?)")
_VALUE = (
    rb"""(?:\\?["'`*]{1,2}\]?)?[ \t]{0,20}(?P<sign>=>|:=|[=:>|]|(?<= )is:?(?= )|(?<=[ \t]))[*]{0,2}[ \t]{0,20}"""
    rb"""(?:b?\\?(?P<quote>["'`])(?!\\?(?P=quote)[\s,;)])(?P<quoted>[^\n]{4,500}?)\\?(?P=quote)"""
    rb"""|(?P<bare>[^\s"'`<>]{6,500}))"""
)
_PASSWORDS = [
    re.compile(name + _VALUE)
    for name in (rb"pass(?:w(?:or[dt]|d)|phrase|(?<![a-z]pass)(?<![a-z] pass)(?= ?[:=])|(?<=_pass))", rb"pwd")
]
_NAMED_KEYS = [re.compile(name + _VALUE) for name in (rb"key(?:_base)?", rb"secret", rb"token")]
_KIND_OF_KEY = re.compile(
    rb"((api|access|secret|private|account|auth|licen[sc]e|signing|encryption|app)[ _-]?|(?<!cache|ublic)_|[?&])\Z"
)
_STANDS_FOR_ONE = re.compile(
    rb"[{<\[]|[$%]([{(]|[a-z_]+%?\Z)|%s\W%s\Z|\D*(pass\s?w|your)\D*\Z|.*(xxx|\*\*\*|\.\.\.|\[(secret|email)\])"
)


def _is_random(value: bytes) -> bool:
    """As no word or name in a program is."""
    changes = len(re.findall(rb"[A-Za-z](?=[0-9])|[0-9](?=[A-Za-z])|[a-z](?=[A-Z])", value))
    return len(value) >= 12 and b" " not in value and changes >= max(3, len(value) / 8)


def _is_a_password(text: Text, found: re.Match[bytes], value: bytes) -> bool:
    is_plainly_assigned = found["sign"] not in (b"", b">", b"|")
    if found["quote"] and is_plainly_assigned:
        return bool(re.match(rb"[^\s,;:)]", value))
    if re.match(rb"(self|args|config|settings|os)\.|[\w.]+[\[(]", value):  # it is code
        return False
    is_a_variable = found["sign"] == b"=" and re.fullmatch(
        rb"[A-Z]+=", text.content[found.start() : found.start("bare")]
    )
    if is_a_variable or (found["sign"] == b":" and re.fullmatch(rb"([A-Z][a-z]+){2,}", value)):
        return True
    mixed = rb"[a-zA-Z].*[0-9!@#$%^&*]|[0-9!@#].*[a-zA-Z]|^\d+$" if is_plainly_assigned else rb"[a-zA-Z]\d+[a-zA-Z!#]"
    return bool(re.search(mixed, value))


def _assigned(text: Text, pattern: re.Pattern[bytes]) -> Iterator[tuple[re.Match[bytes], Place]]:
    for found in pattern.finditer(text.plain):
        start, stop = found.span("quoted" if found["quote"] else "bare")
        if not found["quote"]:  # less the end of its sentence, or the rest of its query
            stop = start + len(re.split(rb"[&;,](?=\w+=)", found["bare"])[0].rstrip(b".,;:)]}"))
        if not _STANDS_FOR_ONE.match(text.plain, start, stop):
            yield found, (start, stop)


def _secrets(text: Text) -> Iterator[Place]:
    content = text.content
    for word in _LONG_WORD.finditer(content.translate(_KEY_LETTERS_AS_X)):
        yield from (found.span() for found in _KEY.finditer(content, *word.span()))
    yield from (found.span() for found in _PRIVATE_KEY.finditer(content))
    for found in (*_IN_URL.finditer(text.plain), *_IN_COMMAND.finditer(text.plain)):
        if not _STANDS_FOR_ONE.match(found["value"]):
            yield found.span("value")
    yield from (
        x.span("value") for x in _IN_HEADER.finditer(text.plain) if _is_random(content[slice(*x.span("value"))])
    )
    for pattern in _PASSWORDS:
        for found, place in _assigned(text, pattern):
            if _is_a_password(text, found, content[slice(*place)]):
                yield place
    for pattern in _NAMED_KEYS:
        for found, place in _assigned(text, pattern):
            is_a_key = not found[0].startswith(b"key") or text.before(found.start(), _KIND_OF_KEY)
            if is_a_key and _is_random(content[slice(*place)]):
                yield place


FINDERS: dict[Kind, Callable[[Text], Iterator[Place]]] = {
    "secret": _secrets,
    "email": _emails,
    "iban": _ibans,
    "card": _cards,
    "ip": _ips,
    "phone": _phones,
}
