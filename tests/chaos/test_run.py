"""Short chaos runs, and one that has to fail. `make chaos` is the long form."""

import pytest

from tests.chaos.run import run

pytestmark = [pytest.mark.crash, pytest.mark.timeout(600)]


def assert_clean(report, folder):
    assert report.clean, f"{report}\nThe journal and logs are in {folder}"


@pytest.mark.long
@pytest.mark.stores("postgres")
def test_a_few_faults_leave_a_short_run_clean(kind, tmp_path):
    faults = ["child killed", "store full", "exhausted", "reply lost", "then commit"]
    report = run(kind, 200, 1, tmp_path, only=faults)

    assert_clean(report, tmp_path)
    assert report.checked["other jobs finish while a transaction is open"]
    [server_log] = tmp_path.glob("server-*.log")
    assert "ready to accept connections" in server_log.read_text()


@pytest.mark.soak
@pytest.mark.stores("shared")
def test_every_fault_leaves_a_run_clean(kind, tmp_path):
    report = run(kind, 2000, 1, tmp_path)

    assert_clean(report, tmp_path)
    assert report.jobs >= 2000


@pytest.mark.long
@pytest.mark.stores("sqlite")
def test_without_fencing_the_checker_reports_stale_writes(kind, tmp_path):
    report = run(kind, 50, 1, tmp_path, fencing=False, only=["paused past its lease"])

    assert not report.clean
    assert "a stale step is refused" in report.violations, report
    assert "VIOLATED" in str(report)
