"""Giving an app a broker."""

from tarry._app.base import AppBase
from tarry._files.files import Files


class BrokerMethods(AppBase):
    files: Files

    def _set_up_broker(self, url: str | None) -> None:
        if not (url and url.strip()):
            return
        # Imported here, because most apps have no broker.
        from tarry._brokers.feature import BrokerFeature
        from tarry._brokers.importer import MessageImporter

        importer = MessageImporter(self._engine, self.files.save)
        self._engine.broker = feature = BrokerFeature(self._engine, url.strip(), importer)
        self._engine.features.append(feature)
