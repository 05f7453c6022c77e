"""The base class for the features that `tarry._jobs.features` registers."""

from tarry._jobs.state.engine import Engine
from tarry._jobs.state.hooks import Feature


class JobFeature(Feature):
    """A feature that knows its engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
