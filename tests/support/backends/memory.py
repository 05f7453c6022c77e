import contextlib


class Backend(contextlib.AbstractContextManager):
    url = "memory://"

    def __exit__(self, *_):
        pass
