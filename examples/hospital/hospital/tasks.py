"""What workers load, `tarry worker hospital.tasks:app`: every task, and no web framework."""

from hospital import bank, booking, central, exports, payments, roster, schedules
from hospital.core import app

__all__ = ["app", "bank", "booking", "central", "exports", "payments", "roster", "schedules"]
