"""Finds the documents that may be copies, by grouping on their hashes and on MinHash's bands."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from headrace.curation.passed import Remainder
from headrace.curation.scratch import USUAL_ROWS_A_SECOND, Database, Ints, document_id
from headrace.meter import Meter, metered


class Candidate(NamedTuple):
    id: int
    offset: int
    size: int
    length: int
    same_as: int | None  # the first document with exactly its content
    keys: list[int]  # else those of its bands that another document has too


def _columns(remainders: Sequence[Remainder]) -> Iterator[dict[str, Ints]]:
    meter = Meter("loading hashes", sum(each.documents for each in remainders), "documents")
    for number, each in enumerate(remainders):
        for rows in each.passed.rows_without(each.removed):
            columns = {name: rows[name] for name in rows.dtype.names or ()}
            yield {"id": document_id(number, columns.pop("record"))} | columns
            meter.add(len(rows))


def _candidates(database: Database) -> Iterator[Candidate]:
    ((count,),) = database.rows("SELECT count(*) FROM found")
    with metered("sorting", count, "matches", USUAL_ROWS_A_SECOND):
        rows = database.rows(
            'SELECT id, "offset", size, length, earliest, key FROM found JOIN documents USING (id) ORDER BY id'
        )
    rows = Meter("duplicates", count, "matches").each(rows)
    for start, group in itertools.groupby(rows, operator.itemgetter(0, 1, 2, 3, 4)):
        yield Candidate._make((*start, [row[-1] for row in group if row[-1] is not None]))


def find_candidates(database: Database, remainders: Sequence[Remainder], first_new: int) -> Iterator[Candidate]:
    """In order. Of the shards before `first_new`, only the documents that share a band with a later one."""
    if not database.load("documents", _columns(remainders)):
        return
    documents = sum(each.documents for each in remainders)
    bands = remainders[0].passed.bands
    meter = Meter("grouping", (1 + bands) * documents, "hashes", USUAL_ROWS_A_SECOND)
    group = meter.counting(database.run, lambda _: documents)
    group("""
        CREATE TABLE copies AS
        SELECT id, earliest FROM documents JOIN (
            SELECT hash, second_hash, min(id) AS earliest FROM documents GROUP BY ALL HAVING count(*) > 1
        ) USING (hash, second_hash) WHERE id > earliest
    """)
    database.run("CREATE VIEW distinct_documents AS FROM documents ANTI JOIN copies USING (id)")
    database.run("CREATE TABLE found AS SELECT id, earliest, NULL::BIGINT AS key FROM copies")
    for band in range(bands):
        group(f"""
            INSERT INTO found SELECT id, NULL, band_{band} FROM distinct_documents WHERE band_{band} IN (
                SELECT band_{band} FROM distinct_documents WHERE band_{band} <> 0
                GROUP BY ALL HAVING count(*) > 1 AND max(id) >= {document_id(first_new, 0)}
            )
        """)
    yield from _candidates(database)
