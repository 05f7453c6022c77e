"""The project's own tests, for `manage.py test`."""

from django.contrib.auth.models import User
from django.db import IntegrityError, connection, transaction
from django.test import TestCase, TransactionTestCase

from clinic import tasks
from clinic.models import Patient
from tarry.contrib.django import app, enqueue_after_commit
from tarry.testing import drain, enqueued, inline, isolated


class Greetings(TestCase):
    def test_a_job_sees_the_tests_uncommitted_rows(self):
        job = tasks.greet.enqueue(Patient.objects.create(name="Ann"))
        drain(app)
        assert job.result(0) == "Hello, Ann"
        assert Patient.objects.count() == 1

    def test_inline_and_explicit_connections(self):
        ann = Patient.objects.create(name="Ann")
        with isolated(app), inline(app):
            joined = tasks.greet.using(connection=connection).enqueue(ann)
            assert tasks.greet.enqueue(ann).result(0) == joined.result(0) == "Hello, Ann"

    def test_a_forgotten_job_goes_nowhere(self):
        job = tasks.who.enqueue()
        assert job.status().state == "ready"
        assert tasks.menu() == "menu of None"
        assert app.files.save(b"x").open().read() == b"x"


sent = []


@app.task(unique=True, attempts=1)
def mail(to):
    if to == "nobody":
        raise LookupError(to)
    sent.append(to)


class Transactions:
    """The same results are expected whether or not the test itself is in a transaction."""

    def setUp(self):
        sent.clear()
        self.enterContext(inline(app, raise_errors=True))

    def test_a_job_runs_when_the_outermost_block_commits(self):
        with transaction.atomic(savepoint=False):
            with transaction.atomic():
                job = mail.enqueue("ann")
            assert mail.enqueue("ann").duplicate
            assert (sent, job.status().state) == ([], "ready")
        assert sent == ["ann"]

    def test_a_rollback_drops_its_jobs_and_frees_their_keys(self):
        with transaction.atomic():
            mail.enqueue("ann")
            with self.assertRaises(OSError), transaction.atomic():  # noqa: PT027
                with transaction.atomic():
                    mail.enqueue("bob")
                mail.using(connection=connection).enqueue("cat")
                raise OSError
        assert sent == ["ann"]
        assert not mail.enqueue("bob").duplicate
        assert (sent, drain(app)) == (["ann", "bob"], [])

    def test_an_error_is_raised_at_the_commit_and_keeps_the_data(self):
        with self.assertRaises(LookupError), transaction.atomic():  # noqa: PT027
            Patient.objects.create(name="Ann")
            mail.enqueue("nobody")
        assert Patient.objects.count() == 1


class InsideATestCase(Transactions, TestCase):
    def test_only_the_users_own_callbacks_are_captured(self):
        with self.captureOnCommitCallbacks(execute=True) as callbacks, transaction.atomic():
            enqueue_after_commit(mail.prepare("bob"))
            mail.enqueue("ann")
        assert (sent, len(callbacks)) == (["ann", "bob"], 1)


class WithRealCommits(Transactions, TransactionTestCase):
    def test_a_commit_that_fails_drops_its_jobs(self):
        with self.assertRaises(IntegrityError), transaction.atomic():  # noqa: PT027
            mail.enqueue("ann")
            User.groups.through.objects.create(user_id=404, group_id=404)
        assert (sent, drain(app)) == ([], [])

    def test_a_callback_that_fails_after_the_commit_drops_no_job(self):
        with self.assertRaises(ZeroDivisionError), transaction.atomic():  # noqa: PT027
            transaction.on_commit(lambda: 1 / 0)
            mail.enqueue("ann")
        drain(app)
        assert sent == ["ann"]


class EachTestHasItsOwnJobs(TestCase):
    @classmethod
    def setUpTestData(cls):
        mail.enqueue("class")

    def test_first(self):
        mail.enqueue("test")
        assert enqueued(mail) == [{"to": "class"}, {"to": "test"}]
        assert len(drain(app)) == 2

    test_second = test_first


class LaterClass(TestCase):
    def test_no_job_is_left(self):
        assert app.counts() == {}
        mail.enqueue("left")

    test_no_job_is_left_again = test_no_job_is_left

    def test_a_rollback_drops_its_jobs_without_inline(self):
        with transaction.atomic():
            mail.enqueue("ann")
            transaction.set_rollback(True)
        assert drain(app) == []
