from tarry._app.base import AppBase


class CronMethods(AppBase):
    def _set_up_cron(self) -> None:
        pass
