"""The worker. Each part imports only those below it in this list.

embedded.py   a worker inside the user's process
supervisor/   claims jobs, gives them to children, and stores their outcomes; runs no job code
child/        runs jobs on threads and on an event loop
protocol.py   the messages between the two
platform/     starting and killing processes, on each operating system
"""
