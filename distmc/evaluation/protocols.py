"""Evaluation protocols from the literature, each a set of config overrides."""

from collections.abc import Sequence
from typing import Any

from distmc.errors import DistmcError

PROTOCOLS: dict[str, dict[str, Any]] = {
    "5-core": {"data.core": 5, "data.valid": 0.2, "data.test": 0.2},
    "weak": {"data.split": "one-per-user"},
    # Marlin (2004) holds out 1,040 of MovieLens 1M's 6,040 users.
    "strong": {"data.split": "one-per-user", "data.new_users": 0.1722},
    "time": {"data.split": "time"},
    "ranking": {"evaluation.ranking": True},
}


def get_protocol_settings(protocols: Sequence[str]) -> dict[str, Any]:
    """Merge the settings of `protocols`; raise `DistmcError` on an unknown name or a conflict."""
    settings: dict[str, Any] = {}
    for protocol in protocols:
        if protocol not in PROTOCOLS:
            raise DistmcError(f"there is no protocol {protocol!r}; choose {', '.join(PROTOCOLS)}")
        for name, value in PROTOCOLS[protocol].items():
            if settings.setdefault(name, value) != value:
                raise DistmcError(f"the protocols {', '.join(protocols)} disagree on {name}")
    return settings
