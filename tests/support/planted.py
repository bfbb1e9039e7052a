"""Generated private values, in the spellings that people use, and the places where they write them.
Checksums are computed here, by their standards, and not by the libraries that redaction asks."""

import base64
import itertools
import json
import string

ALPHANUMERIC = string.ascii_letters + string.digits
AROUND = ["{}", "({})", "{},", "{}.", '"{}"', "<{}>", "`{}`", "**{}**", "\n{}\n", "| {} |", "see:{}", "“{}”"]


def some(rng, count, alphabet=string.digits):
    return "".join(rng.choices(alphabet, k=count))


def _grouped(value, sizes, mark):
    cuts = [sum(sizes[:at]) for at in range(len(sizes) + 1)]
    return mark.join(filter(None, (value[start:stop] for start, stop in itertools.pairwise(cuts))))


def email(rng):
    first, last = (some(rng, rng.randint(3, 8), string.ascii_lowercase) for _ in range(2))
    box = rng.choice(["{}.{}", "{}_{}84", "{}+{}", "{}-{}", "{}.o'{}", "{}{}", "{}.mü{}"]).format(first, last)
    host = rng.choice(["{}.com", "mail.{}.co.uk", "{}-labs.io", "{}.de", "cs.{}.edu", "{}.technology"]).format(last)
    plain, spelt = f"{box}@{host}", host.replace(".", " dot ")
    hidden = [f"{box} [at] {host}", f"{box}(at){host.replace('.', '(dot)')}", f"{box} at {spelt}", f"{box}%40{host}"]
    return rng.choice([plain] * 6 + [plain.title(), plain.upper(), *hidden])


def phone(rng):
    area = rng.choice(["212", "415", "312", "617", "206", "416"])
    middle, end = rng.choice("234678") + rng.choice("02345") + some(rng, 1), some(rng, 4)
    forms = [
        *("({a}) {m}-{e}", "{a}-{m}-{e}", "{a}.{m}.{e}", "{a} {m} {e}", "({a}){m}-{e}", "1-{a}-{m}-{e}", "+1{a}{m}{e}"),
        *("+1 ({a}) {m}-{e}", "+1 {a} {m} {e}", "+1-{a}-{m}-{e}", "{a}\u2011{m}\u2011{e}", "({a})\u00a0{m}\u2013{e}"),
        *("+44 20 7{m} {e}", "+44 (0)20 7{m} {e}", "020 7{m} {e}", "077{p} {m}{m}", "0044 20 7{m} {e}"),
        *("+49 30 {m}{e}", "+49 (0) 171 {m}{e}", "030/{m}{e}1", "+33 6 {p} {p} {p} {p}", "06 12 {p} {p} {p}"),
        *("06.12.{p}.{p}.{p}", "+91 98{m} 5{e}", "+61 4{p} {m} {m}", "+81 3-5{m}-{e}", "+55 11 96{m}-{e}"),
    ]
    if rng.random() < 0.05:
        return rng.choice(["Phone: ", "tel:", "Mobile "]), area + middle + end
    return rng.choice(forms).format(a=area, m=middle, e=end, p=rng.choice("1234") + some(rng, 1))


def with_luhn(digits):
    doubled = (sum(divmod(int(digit) * (2 - at % 2), 10)) for at, digit in enumerate(reversed(digits)))
    return digits + str(-sum(doubled) % 10)


def card(rng):
    start, sizes = rng.choice(
        [*((each, [4] * 4) for each in ("4", "51", "55", "2221", "6011", "3530")), ("37", [4, 6, 5]), ("36", [4, 6, 4])]
    )
    number = with_luhn(start + some(rng, sum(sizes) - len(start) - 1))
    return _grouped(number, sizes, rng.choice(["", "", " ", " ", "-", ".", "\u00a0"]))


def iban(rng):
    country, letters, digits = rng.choice([("DE", 0, 18), ("GB", 4, 14), ("FR", 0, 23), ("NL", 4, 10), ("ES", 0, 20)])
    account = some(rng, letters, string.ascii_uppercase) + some(rng, digits)
    check = 98 - int("".join(str(int(each, 36)) for each in f"{account}{country}00")) % 97
    number = _grouped(f"{country}{check:02}{account}", [4] * 8, rng.choice(["", " ", " ", "-", "\u00a0"]))
    return number.lower() if rng.random() < 0.1 else number


def ip(rng):
    four = ".".join(map(str, [rng.choice([10, 34, 81, 172, 192, 203]), *(rng.randint(1, 254) for _ in range(3))]))
    groups = ["2a02", *(f"{rng.randrange(1, 1 << 16):x}" for _ in range(7))]
    six = [":".join(groups), f"{':'.join(groups[:3])}::{groups[7]}", f"fe80::{':'.join(groups[4:])}".upper()]
    return rng.choice([four, four, four, ("http://", four, ":8080/"), ("", four, "/24"), *six, ("[", six[1], "]:443")])


def secret(rng):
    def encoded(value):
        return base64.urlsafe_b64encode(json.dumps(value).encode()).decode().rstrip("=")

    def key(count):
        return some(rng, count, ALPHANUMERIC)

    password = some(rng, 5, string.ascii_letters) + some(rng, 2) + rng.choice(["", "!", "#x"]) + key(4)
    pem = "\n".join(
        ["-----BEGIN RSA PRIVATE KEY-----", key(64), key(64), f"{key(22)}==", "-----END RSA PRIVATE KEY-----"]
    )
    return rng.choice(
        [
            "AKIA" + some(rng, 16, string.ascii_uppercase + "234567"),
            *(start + key(count) for start, count in [("ghp_", 36), ("AIza", 35), ("hf_", 34), ("sk-proj-", 48)]),
            *(start + key(count) for start, count in [("sk_live_", 24), ("glpat-", 20), ("sk-ant-api03-", 80)]),
            f"xoxb-{some(rng, 12)}-{some(rng, 13)}-{key(24)}",
            f"{encoded({'alg': 'HS256'})}.{encoded({'sub': key(9)})}.{key(43)}",
            *(pem, pem.replace("\n", "\\n")),
            *(("password: ", password), ("DB_PASSWORD=", password), ('"password": "', password, '"')),
            *(("my password is ", password), ("postgres://app:", password, "@db/main")),
            *(("api_key = '", key(32), "'"), ("X-Api-Key: ", some(rng, 32, "0123456789abcdef"))),
            *(("Authorization: Bearer ", key(40)), ("aws_secret_access_key = ", f"{key(20)}/{key(19)}")),
            *(("client_secret=", key(40), "&scope=all"), ("export SERVICE_TOKEN=", key(30))),
        ]
    )


KINDS = {"email": email, "phone": phone, "card": card, "iban": iban, "ip": ip, "secret": secret}


def planted(text, kind, rng):
    """The text with one value between two of its words, and where that lies in its UTF-8."""
    made = KINDS[kind](rng)
    lead, value, tail = (*made, "")[:3] if isinstance(made, tuple) else ("", made, "")
    before, after = rng.choice(AROUND).split("{}")
    words = text.split(" ")
    cut = rng.randint(0, len(words))
    start = " ".join([*words[:cut], before + lead]).encode()
    rest = " ".join([tail + after, *words[cut:]]).encode()
    return start + value.encode() + rest, len(start), len(start + value.encode())
