import runpy

import pytest

from distmc.config import find_presets
from distmc.evaluation.comparison import Comparison, Result
from tests.support import REPOSITORY, SHARED, add_reviews, needs_shared


@pytest.fixture(scope="module")
def tool():
    return runpy.run_path(str(REPOSITORY / "tools/reproduce"))


def test_baselines_are_presets_and_review_columns_are_detected(tool, ratings):
    assert {*tool["MCCL_BASELINES"], *tool["MMMF_BASELINES"]} <= find_presets().keys()
    assert tool["has_reviews"](add_reviews(ratings))
    assert not tool["has_reviews"](ratings)


def test_published_values_are_marked_as_quoted(tool):
    def make_result(config, nmae):
        sums = {"absolute": [nmae] * 9, "count": [1] * 9}
        return Result("data", config, 0, {"nmae": nmae, "mae": nmae, "seconds": 7}, sums)

    table = Comparison("nmae", [make_result("hmf", 0.5), make_result("ours", 0.25)])
    published = {"URP": [0.4444], "hmf": [0.4032]}
    assert tool["format_results"](table, ["nmae"], published)[2:] == [
        "| ours | 0.250 | 7 | leads |",
        "| hmf | 0.500 (0.403) | 7 | behind |",
        "| URP | (0.444) |  | quoted only |",
        "",
        "Figures in brackets are quoted from the paper.",
    ]


@needs_shared
def test_published_values_match_the_papers(tool):
    text = (SHARED / "papers/mccl.txt").read_text().replace("$", "")
    for table in tool["PUBLISHED"]["mccl"].values():
        for row in table.values():
            assert "\t".join(f"{value:.3f}" for value in row) in text
    text, tables = (SHARED / "papers/deep-mmmf.txt").read_text(), tool["PUBLISHED"]["deep-mmmf"]
    for model in tables["ml-1m"]:
        assert " ".join(f"{f:.4f}" for table in tables.values() for f in table[model][::-1]) in text
