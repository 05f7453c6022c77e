"""The `App`: a thin front on each feature, with its methods grouped by topic."""

from tarry._app.app import App

__all__ = ["App"]
