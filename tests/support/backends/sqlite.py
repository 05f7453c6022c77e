import tempfile


class Backend(tempfile.TemporaryDirectory):
    def __enter__(self):
        self.url = f"sqlite:///{super().__enter__()}/tarry.db"
        return self
