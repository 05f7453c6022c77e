"""The job engine, in layers. Each layer imports only those above it in this list.

model/     what is stored about a task and a job
state/     transactions, the state machine, and the hooks that features implement
features/  one module for each feature, such as limits or batches
api/       the classes that users hold: Task, Call, Job, Batch, Run
runtime/   what a worker does with a claimed job: admit it, run it, store its outcome
"""
