from tarry._app.base import AppBase


class GuardMethods(AppBase):
    def _set_up_guards(self) -> None:
        pass
