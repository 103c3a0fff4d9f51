"""Match column names to roles."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

_USERS = (
    "user|reviewer|customer|cust|rater|member|reader|viewer|listener|player|visitor|person|client"
)
_ITEMS = (
    "item|movie|film|product|prod|book|song|track|album|artist|game|app|anime|show|video|article"
    "|recipe|joke|business|restaurant|place|hotel|beer|wine|course"
)
_ID, _STARS = "(u?id|idx|index|no|num|number|key|code)", "(ratings?|overall|score|stars?)"
_NOT_AGGREGATE = "(?!.*(avg|average|mean|total|num|count|pred|imdb|critic|expected))"

# Name patterns per role, highest priority first. Plurals rank last because they are often counts.
NAME_PATTERNS = {
    "user": (
        f"(?P<noun>{_USERS})(?P<id>s?{_ID})?|uid|iduser|profile",
        f"(profile|author){_ID}|(review)?({_USERS}|profile)name",
        f"({_USERS})s",
    ),
    "item": (
        f"(?P<noun>item)(?P<id>s?{_ID})?|iid|iditem",
        f"(?P<noun>{_ITEMS})(?P<id>s?{_ID})?|asin|isbn(1[03])?|sku",
        f".*({_ITEMS}|content)id|parentasin",
        f"({_ITEMS})(name|title)|title",
        f"({_ITEMS})s",
    ),
    "rating": (
        f"(my|your){_STARS}",
        f"(user)?{_STARS}",
        f"(review|star|{_ITEMS}){_STARS}(value)?|{_STARS}(val|value|given)|overallrating",
        rf"{_NOT_AGGREGATE}(.*{_STARS}|{_STARS}(\d|x|y|left|right|.*({_USERS})))|rate|grade",
    ),
    "time": (
        "timestamp.{0,3}|unix.*time.*|epoch.{0,7}|ts",
        "time|date|datetime",
        "(review|rating|rated|created|event)(at|on|date|time|timestamp)|date(added|rated|submitted)",
        "(last)?(updated|modified)(at)?",
    ),
    "text": ("review(text|body|content)", "reviews?|text|comments?|body|content"),
}


def iterate_matches(role: str, names: Sequence[str]) -> Iterator[list[int]]:
    """Yield the indices of the matching `names` for each pattern of `role` that has a match."""
    for pattern in NAME_PATTERNS[role]:
        matches = (re.fullmatch(pattern, normalize_name(name)) for name in names)
        if groups := {index: match.groupdict() for index, match in enumerate(matches) if match}:
            # A name with an id suffix overrides only the same noun: `user_id` overrides `user`.
            id_nouns = {group["noun"] for group in groups.values() if group.get("id")}
            yield [i for i, g in groups.items() if g.get("id") or g.get("noun") not in id_nouns]


def match_names(role: str, names: Sequence[str]) -> list[int]:
    """Return the indices of the `names` that match the first matching pattern of `role`."""
    return next(iterate_matches(role, names), [])


def get_matrix_role(name: str) -> str | None:
    """Return "user", "item" or "index" if `name` can head a matrix's row ids, and else None."""
    name = re.split(r"[\\/]", name)[0]  # e.g. `user/movie`
    is_index = re.fullmatch(r"|id|name|index(level0)?|unnamed0|rowlabels", normalize_name(name))
    roles = (role for role in ("user", "item") if match_names(role, [name]))
    return next(roles, "index" if is_index else None)


def may_be_event_time(name: str, is_numeric: bool) -> bool:
    """Return whether the column `name` may contain event times.

    If the column `is_numeric`, `name` must contain a time keyword.
    """
    pattern = "time|date|stamp|day|when|seen|^(t|dt|ds)$|(ed|edat|edon|utc)$" if is_numeric else "."
    name = normalize_name(name)
    return bool(re.search(pattern, name) and not re.search("release|premier|birth|^dob$", name))


def is_entity_id(name: str) -> bool:
    """Return whether `name` is an entity id such as `podcast_id`, and not a row id."""
    row_id = "(row|review|rating|record|event|order|session|transaction|unique)?id"
    has_suffix = re.search(r"[\W_](?i:id)$|[a-z]I[dD]$", name)
    return bool(has_suffix and not re.fullmatch(row_id, normalize_name(name)))


@lru_cache(1 << 15)
def normalize_name(name: str) -> str:
    """Lowercase `name` and strip punctuation, bracketed units and RecBole type suffixes."""
    return re.sub(r":(token|float)\w*$|\(.*\)|\[.*\]|[\W_]", "", name[:100].lower())
