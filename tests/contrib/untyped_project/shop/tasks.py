"""Tasks as an untyped project writes them. Only the decorators know of tarry."""

import functools
from collections import Counter, defaultdict, namedtuple
from datetime import timedelta
from decimal import Decimal

from django.db import transaction
from django.db.models import Count, Sum
from django.utils.html import format_html
from django.utils.translation import gettext_lazy

from shop.models import Customer, Order
from tarry.contrib.django import app

Summary = namedtuple("Summary", "orders revenue")


def audited(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function.__name__, function(*args, **kwargs)

    return wrapper


@app.task
def send_receipt(order, subject):
    return True, f"{subject}: {order.customer.name}"


@app.task
@transaction.atomic
def set_status(order_ids, status):
    return Order.objects.filter(pk__in=order_ids).update(status=status), status.label


@app.task
def add_tax(amount, rate=Decimal("0.07")):
    return (amount * (1 + rate)).quantize(Decimal("0.01"))


@app.task
def due_dates(start, terms=(14, 30)):
    return {days: start + timedelta(days) for days in terms}


@app.task
def totals_by_customer(rows):
    totals = defaultdict(Decimal)
    for customer_id, total in rows:
        totals[customer_id] += total
    return totals


@app.task
def count_days(rows):
    return Counter(row["placed"].date() for row in rows)


@app.task
def greeting(name, **extra):
    return format_html("<b>{}</b>", name), gettext_lazy("Thank you"), extra


@app.task
@audited
def purge(before):
    return Order.objects.filter(placed__lt=before).delete()


@app.task
def newest_order(customers):
    return Order.objects.filter(customer__in=customers).latest("placed")


@app.cached(ttl=60)
def summary(customer, since=None):
    found = customer.order_set.aggregate(orders=Count("pk"), revenue=Sum("total"))
    return Summary(**found)


@app.cached(ttl=60)
def best_customers(limit=5):
    return list(Customer.objects.annotate(spent=Sum("order__total")).order_by("-spent")[:limit])


@app.cached(ttl=60)
def order_rows(period):
    return list(Order.objects.filter(placed__date__range=period).values("placed", "total"))
