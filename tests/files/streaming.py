"""A program that passes a large file through a job, and prints what that cost in memory."""

import hashlib
import os
import resource
import sys

import tarry
from tarry.testing import drain

megabytes, folder = int(sys.argv[1]), sys.argv[2] or None
app = tarry.App(files=folder, encryption_keys=[os.urandom(32)], timeout=120)


@app.task
def digest(upload: tarry.File) -> str:
    with upload.open() as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def peak_after(count):
    expected = hashlib.sha256()

    def parts():
        for _ in range(count):
            expected.update(part := os.urandom(1_000_000))
            yield part

    job = digest.enqueue(app.files.save(parts()))
    drain(app)
    assert job.result(0) == expected.hexdigest()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    before = peak_after(0)  # so that importing the drivers isn't counted
    print((peak_after(megabytes) - before) / (1 << (20 if sys.platform == "darwin" else 10)))
