from tarry._app.base import AppBase


class BrokerMethods(AppBase):
    def _set_up_broker(self, url: str | None) -> None:
        pass
