"""Enqueues each task, runs a real worker, and checks the results. A failed check raises."""

import subprocess
import sys
from datetime import date, datetime
from decimal import Decimal

import django
from django.core.management import call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils.safestring import mark_safe
from django.utils.translation import gettext_lazy


def main():
    from shop import tasks
    from shop.models import Customer, Order

    call_command("migrate", run_syncdb=True, verbosity=0)
    placed, day = datetime(2030, 1, 1, 9), date(2030, 1, 1)
    ada, bob = (Customer.objects.create(name=name) for name in ("Ada", "Bob"))
    order = Order.objects.create(customer=ada, total=Decimal("9.90"), placed=placed)
    Order.objects.create(customer=bob, total=1, placed=datetime(2001, 1, 1))
    orders = ada.order_set.all()
    expected = [
        (tasks.send_receipt.enqueue(order, gettext_lazy("Receipt")), (True, "Receipt: Ada")),
        (tasks.set_status.enqueue({order.pk}, Order.Status.PAID), (1, "Paid")),
        (tasks.add_tax.enqueue(order.total), Decimal("10.59")),
        (tasks.due_dates.enqueue(day, (1,)), {1: date(2030, 1, 2)}),
        (
            tasks.totals_by_customer.enqueue(list(orders.values_list("customer", "total"))),
            {ada.pk: Decimal("9.90")},
        ),
        (tasks.count_days.enqueue(list(orders.values())), {day: 1}),
        (
            tasks.greeting.enqueue(mark_safe("Ada"), at=placed),
            ("<b>Ada</b>", "Thank you", {"at": placed}),
        ),
        (tasks.purge.enqueue(datetime(2010, 1, 1)), ("purge", (1, {"shop.Order": 1}))),
        (tasks.newest_order.enqueue([ada, bob]), order),
    ]
    worker = [sys.executable, "-m", "django", "tarry", "worker", "--burst", "-p", "1", "-t", "1"]
    subprocess.run(worker, check=True)
    for job, result in expected:
        assert repr(job.result(0)) == repr(result), job.status()

    def read():
        best = tasks.best_customers(1)
        return (
            tasks.summary(ada),
            [(it.name, it.spent) for it in best],
            tasks.order_rows((day, day)),
        )

    rows = [{"placed": placed, "total": order.total}]
    assert read() == ((1, order.total), [("Ada", order.total)], rows)
    with CaptureQueriesContext(connection) as queries:
        assert read() == (tasks.Summary(1, order.total), [("Ada", order.total)], rows)
        assert tasks.summary(ada).revenue == order.total
    assert not [query for query in queries if "shop_" in query["sql"]]


if __name__ == "__main__":
    django.setup()
    main()
