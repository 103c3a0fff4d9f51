"""TF-IDF keyword extraction from reviews."""

from duckdb import DuckDBPyRelation

from distmc.config.baselines import MAX_KEYWORDS
from distmc.errors import DistmcError
from distmc.io.reader import Reader

MIN_REVIEW_COUNT = 5  # minimum document frequency; rarer words are mostly typos


def extract_keywords(reader: Reader) -> DuckDBPyRelation:
    """Return the top keywords of each row of the table `reviews`, as `user, item, word, place`.

    `user`, `item` and `word` are indices. `place` is the word's 1-based TF-IDF rank in its review.
    """
    if not (review_count := reader.count_rows("reviews")):
        raise DistmcError(
            "this model requires reviews, but the training ratings have none; "
            "name their column with --text"
        )
    reader.db.execute(rf"""CREATE TABLE keywords AS WITH
        tokens AS (
            SELECT "user", item, unnest(regexp_extract_all(
                lower(nfc_normalize(text)), '[\pL\pM]{{3,}}')) AS word FROM reviews),
        counts AS (SELECT "user", item, word, count(*) AS count FROM tokens GROUP BY ALL),
        words AS (
            SELECT word, ln({review_count} / count(*)) AS idf,
                   (row_number() OVER (ORDER BY word) - 1)::INTEGER AS idx
            FROM counts GROUP BY word HAVING count(*) >= {MIN_REVIEW_COUNT})
        SELECT "user", item, words.idx AS word,
               row_number() OVER (
                   PARTITION BY "user", item ORDER BY count * idf DESC, words.idx
               )::INTEGER AS place
        FROM counts JOIN words USING (word)
        QUALIFY place <= {MAX_KEYWORDS}""")
    if not reader.count_rows("keywords"):
        raise DistmcError(
            f"the reviews have no keywords: no word of 3+ letters is in {MIN_REVIEW_COUNT} reviews"
        )
    return reader.db.sql('FROM keywords ORDER BY "user", item, place')
