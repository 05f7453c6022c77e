"""The numbers that the workload is set up with, and that the checks hold it to."""

LEASE = 3.0
TIMEOUT = 2.0
CONCURRENCY = 2
RATE, PERIOD = 3, 0.5
TENANTS = ("north", "south")
UNIQUE_KEYS = ("a", "b", "c")
CACHE_LAG = 1.0
MAX_CRASHES = 3
DRIFT = 0.01  # between the store's clock and the journal's
ROUND = 1.5  # for a producer to make each kind of request once
MAX_WAIT = 10 * LEASE  # for a fault to have its effect, before it is called off
