import collections
import json
import random
import re
import time

import pytest

import headrace
from headrace.privacy.finding import FINDERS
from headrace.privacy.redaction import places_in, redacted
from tests.support import corpus, pages, planted
from tests.support.in_process import headrace_in_process

ADDRESS, KEY = "kim.lee@example.org", "ghp_" + "a1B2" * 9


def masked(text, kinds=tuple(FINDERS)):
    return redacted(text.encode(), kinds, collections.Counter()).decode()


@pytest.mark.parametrize("kind", planted.KINDS)
def test_planted_values_are_masked_whole_and_only_once(kind):
    rng, missed = random.Random(kind), []
    for seed in range(300):
        text, start, stop = planted.planted(pages.prose(seed, 2), kind, rng)
        if not any(first <= start and stop <= last for first, last, _ in places_in(text, [kind])):
            missed.append(text[max(start - 20, 0) : stop + 5])
        assert masked(once := masked(text.decode())) == once
    assert len(missed) <= 3, missed


@pytest.mark.parametrize(
    "text",
    [
        "Released on 2024-01-15 at 10:30:59, as version 1.2.3.4, for $1,234,567.89 or 1 000 000 000 yen.",
        "ISBN 978-0-306-40615-7, order 4111111111111112, account DE00370400440532013000, pi 3.14159265358979.",
        "@app.route and a @ b, git@github.com:org/repo.git, logo@2x.png, std::vector and x[::2].",
        "Message-ID: <20050713.GC4701@mail.example.com> at 03:05:07.123457-0500, padded as 01234.123412.",
        'In-Reply-To:\r\n\t<1.GA1@mail.example.com>\r\n{"Message-ID": "<CAF3x9@mail.example.org>"}',
        "Message-Id: <CAF3=x9+Q@mail.example.org>, msg['In-Reply-To'] = '<a.b@example.org>'",
        "See <002001c144a6$8752e060$56104586@example.edu> and <142480216486.20800.165263880408@example.org>.",
        "'%s@example.com' % name, user_pass = '%s:%s' % pair, login(passwd='', acct=''), on facebook-@acme.com",
        "The password field takes PBKDF2 hashes. Tests pass: 123 of them. | Password | required | pkg==1.2.3.4",
        "Listen on 127.0.0.1 or 0.0.0.0, with the mask 255.255.255.0.",
        "password = getpass()\ntoken = self.next_token\nkey=lambda x: x\nPASSWORD=${DB_PASSWORD}\napi_key: <your key>",
        "commit 3f786850e387550fdab836ed7e6dc881de23001b, id 123e4567-e89b-12d3-a456-426614174000, at 1700000000.",
    ],
)
def test_what_only_looks_like_a_value_stays(text):
    assert masked(text) == text


@pytest.mark.parametrize(
    ("around", "values"),
    [
        (r'"Hi,\n{}\tBye"', ["4111111111111111", "DE89370400440532013000", "203.0.113.57", KEY, ADDRESS]),
        ('"password": "{}"', ["Password123!", "$ecr3t!x9", "aB3x_(k9!Qz"]),
        *((each, ["Xk29fjq7"]) for each in ("--password {} -v", "curl -u admin:{} x", "<password>{}</password>")),
        *((each, ["Xk29fjq7"]) for each in ("pass: {}", "| Password | {} |")),
        ("POSTGRES_PASSWORD={}", ["correcthorsebatterystaple"]),
        ("Password: {}", ["SuperSecret"]),
        *((each, ["9944b09199c62bcf9418ad846dd0e4bb"]) for each in ("Authorization: Token {}", "STRIPE_KEY={}")),
        *(
            (each, ["9944b09199c62bcf9418ad846dd0e4bb"])
            for each in ("SECRET_KEY_BASE={}", "?key={}", "ENV API_TOKEN {}")
        ),
        ("1001,{},94110", ["415-555-2671", "(415) 555-2671"]),
        *((each, ["4155552671"]) for each in ("**Phone:** {}", "| Phone | {} |", "Phone:\n{}")),
        ("_{}_", ["+1 415 555 2671"]),
        ("_see {}_", [ADDRESS, r"jane\_doe\@acme.com"]),
        *((f"In-Reply-To: <1.GA1@example.com>{each}<{{}}> wrote", [ADDRESS]) for each in ("\n", "\n\n", "\nFrom: ")),
        *((each, [ADDRESS]) for each in ("References: <mailto:{}>", "References: Kim Lee <{}>", "References: {}")),
        *((each, [ADDRESS]) for each in ("Email preferences: <{}>", "References: <{}>", "## References\n\n    <{}>")),
        *((each, [ADDRESS]) for each in ("- Message-ID\n- <{}>", "Message-ID:\n\n<{}> wrote")),
        *((each, [ADDRESS, "12345678@qq.com"]) for each in ("References: <{}>", "In reply to: <{}>", "to=<{}>")),
        *((each, [ADDRESS]) for each in ("References: <{}> and", "Message-ID: <mailto:{}>", "Price: <5$ {}>")),
        ("<{}>", ["555.123.4567@txt.example.net", "lisa-@example.fr", "s@example.org", "kim [@] example.org"]),
        ("Kim <ca${}>", ["h@example.org"]),
        ('if ip == "{}"', ["203.0.113.57"]),
    ],
)
def test_values_in_logs_tables_and_configuration(around, values):
    for value in values:
        assert re.sub(r"\[[A-Z]+\]", "{}", masked(around.format(value))) == around


@pytest.mark.parametrize("quote", ['"""', '""', "``"])
def test_a_password_in_several_quotes_is_no_empty_one(quote):
    assert "Xk29fjq7" not in masked(f"password: {quote}Xk29fjq7{quote}")


def test_references_are_spared_only_as_a_chain_of_numbered_ids():
    assert masked(f"References: <{ADDRESS}> <{ADDRESS}>") == "References: <[EMAIL]> <[EMAIL]>"
    chain = "References: <1.GA1@example.org> <2.GA7@example.org>\n <3.GB2@example.org>"
    assert masked(f"{chain} <{ADDRESS}>") == chain.replace("1.GA1@example.org", "[EMAIL]") + " <[EMAIL]>"


def test_only_the_named_kinds_go_and_the_rest_of_the_text_stays():
    text = f"Écrivez à {ADDRESS}, or use {KEY} on 10.1.2.3."
    assert masked(text, ["email", "ip"]) == f"Écrivez à [EMAIL], or use {KEY} on [IP]."


@pytest.mark.parametrize(
    "piece",
    ["1 ", "a@", "a.", "1.", "password=", "eyJ", "f:", "-----BEGIN PRIVATE KEY-----", "(0", "references:<1@a.bc>"],
)
def test_no_text_takes_quadratic_time(piece):
    def seconds(size):
        started = time.process_time()
        masked(piece * (size // len(piece)))
        return time.process_time() - started

    assert seconds(80_000) < 25 * max(seconds(10_000), 0.02)  # a square would be 64 times


def decoded_batches(*flags, **settings):
    found = headrace_in_process("batches", "tiny", "--text", *flags, steps=-1, max_target_length=256, **settings).ok()
    return "".join(piece["text"] for row in found["texts"] for piece in row["pieces"])


@pytest.mark.parametrize("more", [{}, {"pretokenize": True}, {"deduplicate": "near"}])
def test_batches_hold_placeholders_though_the_cache_was_filled_without_them(tmp_path, tokenizer_path, more):
    shard = corpus.write_shard(
        tmp_path / "a.parquet", [f"{pages.prose(at, 2)} {ADDRESS}" for at in range(30)], "parquet"
    )
    settings = {"grain_train_files": shard, "tokenizer_path": tokenizer_path, "base_output_directory": tmp_path} | more
    assert ADDRESS in decoded_batches(**settings)
    text = decoded_batches(redact="email,secret", **settings)
    assert "example.org" not in text and text.count("[EMAIL]") == 30


def test_every_part_of_a_conversation_is_masked_and_it_stays_one(tmp_path):
    call = {"type": "function", "function": {"name": "log_in", "arguments": {"user": ADDRESS, "password": "hunter2x"}}}
    messages = [
        {"role": "user", "content": f'Line one\n{ADDRESS} says "hi"'},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": json.dumps({"token": KEY})},
        {"role": "assistant", "content": "Done."},
    ]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages}) + "\n")
    options = headrace.DataOptions(grain_train_files=tmp_path / "a.jsonl", redact=["email", "secret"])
    report = headrace.validate(headrace.discover(options), cache_dir=tmp_path / "cache")
    assert (
        report.statistics["train"].redacted == {"email": 2, "secret": 2}
        and report.manifest.train.kind == "conversations"
    )
    (text,) = corpus.texts_of(report.manifest.train, None)
    assert "Line one\\n[EMAIL] says" in text and not any(each in text for each in (ADDRESS, KEY, "hunter2x"))


def test_validation_counts_values_and_never_quotes_one(tmp_path):
    shard = corpus.write_shard(tmp_path / "a.jsonl", [f"{at} {ADDRESS} {KEY}" for at in range(7)], "jsonl")
    settings = {"grain_train_files": shard, "grain_eval_files": shard, "base_output_directory": tmp_path}
    without = headrace_in_process("validate", **settings)
    assert without.ok()["statistics"]["train"]["private_values"] == {"email": 7, "secret": 7}
    assert "redact=email,secret" in without.stderr
    partly = headrace_in_process("validate", redact="email", validation="quick", **settings)
    for split in partly.ok()["statistics"].values():
        assert (split["redacted"], split["private_values"]) == ({"email": 7}, {"secret": 7})
    assert not any(value in each.stdout + each.stderr for value in (ADDRESS, KEY) for each in (without, partly))


def test_what_cannot_be_redacted_is_refused(tmp_path, dataset, tokenizer_path):
    (tmp_path / "ids.jsonl").write_text('{"text": [1, 2, 3]}\n')
    settings = {"base_output_directory": tmp_path, "redact": "email"}
    headrace_in_process(
        "validate", grain_train_files=tmp_path / "ids.jsonl", tokenize_train_data=False, **settings
    ).refused(2, "token ids")
    headrace_in_process("validate", dataset_path=dataset, **settings | {"redact": "emails"}).refused(
        2, "redact", "email"
    )


def test_a_rule_edits_before_later_rules_and_duplicates_are_asked(tmp_path):
    texts = [f"Ticket T-{at} {pages.prose(at % 3, 4)}" for at in range(6)] + ["Ticket T-9 short"]
    rules = [
        headrace.Rule("tickets", edits=lambda text: "[TICKET] " + text.split(" ", 2)[2]),
        headrace.Rule("short", lambda text: text == "[TICKET] short"),
    ]
    report = pages.curated(tmp_path, {"a": texts}, arguments={"rules": rules}, deduplicate="exact")
    assert pages.kept(report) == [f"[TICKET] {pages.prose(at, 4)}" for at in range(3)]
    assert pages.reasons(report)[6] == "short" and len(pages.reasons(report)) == 4 and report.edited_documents >= 6
    with pytest.raises(headrace.HeadraceError, match="gave NoneType and no text on record 0"):
        pages.curated(tmp_path, {}, arguments={"rules": [headrace.Rule("none", edits=lambda text: None)]})
