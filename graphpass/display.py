"""Lets a result show itself in a notebook."""

import importlib


class Displayed:
    """A base for results. The code that draws them is loaded only when a notebook asks."""

    def _repr_html_(self) -> str:
        html: str = importlib.import_module("graphpass.pictures.notebook").notebook_html(self)
        return html
