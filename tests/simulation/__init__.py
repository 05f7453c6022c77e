"""A deterministic simulation of several workers and producers on the real engine.

Everything runs in one thread, on a virtual clock, against the in-memory store. A seed decides the
workload, the faults and the order of events, so a failure repeats exactly.
"""
