"""Models behind an OpenAI-compatible API, and the session that stores their paid responses."""

from icl_engine.execution.remote.model import WITNESSES, RemoteModel

__all__ = ["WITNESSES", "RemoteModel"]
