"""A short chaos run on each store, and one that has to fail."""

import pytest

from tests.chaos.run import run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.mark.stores("shared")
def test_a_short_run_is_clean(kind, tmp_path):
    report = run(kind, 2000, 1, tmp_path)

    assert report.clean, f"{report}\nThe journal and logs are in {tmp_path}"
    assert report.jobs >= 2000


@pytest.mark.stores("sqlite")
def test_without_fencing_the_checker_reports_stale_writes(kind, tmp_path):
    report = run(kind, 200, 1, tmp_path, fencing=False)

    assert not report.clean
    assert "a stale step is refused" in report.violations, report
    assert "VIOLATED" in str(report)
