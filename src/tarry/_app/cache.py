from tarry._app.base import AppBase


class CacheMethods(AppBase):
    def _set_up_cache(self, url: str | None, max_bytes: int, local_bytes: int) -> None:
        pass
