"""Two processes on uvloop and asyncpg, with batches of 1,000 and a raw bytes payload."""

import asyncpg
import uvloop
from pgqueuer import PgQueuer, Queries

from benchmarks.stopwatch import URL, mark

WORKERS = [["python", "-m", "benchmarks.peers.pgqueuer"]] * 2
_client = []


async def connect():
    _client.append(Queries.from_asyncpg_connection(await asyncpg.connect(URL)))
    await _client[0].install()


def enqueue(number):
    return _client[0].enqueue("job", str(number).encode())


def enqueue_many(numbers):
    payloads = [str(number).encode() for number in numbers]
    return _client[0].enqueue(["job"] * len(payloads), payloads, [0] * len(payloads))


async def serve():
    consumer = PgQueuer.from_asyncpg_connection(await asyncpg.connect(URL))

    @consumer.entrypoint("job")
    async def job(message):
        mark(int(message.payload))

    await consumer.run(batch_size=1000)


if __name__ == "__main__":
    uvloop.run(serve())
