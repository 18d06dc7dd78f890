"""An OpenAI-compatible server for a model. It needs the extra `trine[serve]`."""

from trine._serve.app import create_app

__all__ = ["create_app"]

create_app.__module__ = __name__
