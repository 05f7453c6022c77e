"""Giving an app a broker."""

from tarry._app.base import AppBase
from tarry._files.files import Files


class BrokerMethods(AppBase):
    files: Files

    def _set_up_broker(self, url: str | None) -> None:
        if not (url and url.strip()):
            return
        from tarry._brokers.arrivals import Arrivals  # most apps have no broker
        from tarry._brokers.dispatcher import Dispatcher

        arrivals = Arrivals(self._engine, self.files.save)
        self._engine.broker = dispatcher = Dispatcher(self._engine, url.strip(), arrivals)
        self._engine.features.append(dispatcher)
