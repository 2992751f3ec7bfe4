"""The performance page shows the stored results."""

import json
import re

import pytest

from benchmarks import page, report


def made_up_run(commit="abc", microseconds=200.0):
    result = {"case": "batch=1", "bytes": 310e6, "flops": 7.95e9, "fp8": False, "problems": []}
    result["microseconds"] = {"jax_mla": microseconds, "Peer": 300.0}
    suites = " ".join(re.findall(r"{{ table (.*?) }}", page.TEMPLATE.read_text())).split()
    machine = {"commit": commit, "device": next(iter(report.LIMITS)), "versions": {"jax": "1"}}
    return machine | {"suites": {suite: {"batch=1": result} for suite in suites}}


def test_page_matches_the_stored_results():
    run = json.loads(page.RESULTS.read_text())
    assert not report.problems(run)
    assert not page.Page(run).stale_files(page.DOCS), "run python -m benchmarks.page"


def test_figures():
    text = page.Page(made_up_run()).text()
    assert "| Dense decode | Peer | 1.50x | 1.50 to 1.50 | 50% | 50% |" in text
    assert "| batch=1 | 200.0 | 50% | 1550 | 40 | 300.0 | 1.50 |" in text
    assert "{{" not in text


@pytest.mark.parametrize(("fp8", "share"), [(False, 0.5), (True, 0.25)])
def test_share_is_of_the_tighter_limit(fp8, share):
    result = {"bytes": 1e6, "flops": 100e6, "fp8": fp8, "microseconds": {"jax_mla": 2.0}}
    assert report.Limits(10, 100, 200).share(result) == share


def test_other_results_make_the_page_and_charts_stale(tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "charts").mkdir()
    page.Page(made_up_run()).write(tmp_path)
    assert not page.Page(made_up_run()).stale_files(tmp_path)
    assert len(page.Page(made_up_run(microseconds=201.0)).stale_files(tmp_path)) == 1 + len(
        page.charted_suites()
    )


def test_runs_merge_only_within_one_commit():
    assert page.merge([made_up_run(), made_up_run(microseconds=9.0)]) == made_up_run(microseconds=9.0)
    with pytest.raises(SystemExit, match="one commit"):
        page.merge([made_up_run(), made_up_run("def")])
