"""The numbers that both the workload and the checks use."""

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
MAX_WAIT = 10 * LEASE  # for a fault to take effect
STALLED = 60  # seconds without progress, after which the jobs that are left count as stuck
GROUP_SIZE = 5
REDIS_KINDS = ("redis", "partitions")
