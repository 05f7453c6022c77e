"""Python runs this at start in the processes that get `wrong_clock()`, and in their children."""

import os
from datetime import timedelta

import time_machine

time_machine.travel(timedelta(seconds=float(os.environ["TEST_CLOCK_OFFSET"]))).start()
