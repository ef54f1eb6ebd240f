"""The errors that bad input raises. Each message names the cause."""

import textwrap


def one_line(error: BaseException) -> str:
    """Shorten another library's error so that it can stand in a sentence of ours."""
    message = getattr(error, "error_message", None) or str(error)  # Triton's own text opens with source code
    return textwrap.shorten(f"{type(error).__name__}: {message}", 240, placeholder=" ...")


class Error(Exception):
    """The base of every error that the caller can mend. Its one argument is a message that names the cause."""


class ArgumentError(Error, ValueError):
    """An argument is out of range, or at odds with another."""


class KeywordError(ArgumentError, TypeError):
    """A call has a keyword that it does not take."""


class ModelError(Error):
    """A model cannot be found, read or run."""


class PromptError(Error, ValueError):
    """A prompt is malformed or too long."""


class MaskError(Error, ValueError):
    """A mask is malformed, or made for another model."""


class PatchError(Error, ValueError):
    """A patch is malformed, or does not fit the model."""


class TaskError(Error, ValueError):
    """A task, its data or a study file cannot be used."""


class StorageError(Error):
    """A file or run folder cannot be read or written."""


class RemoteError(Error):
    """A remote model or worker did not answer."""


class MissingExtraError(Error, ImportError):
    """An optional package is not installed."""


class Notice(UserWarning):
    """A warning about a user's file or row, or about a kernel's fallback. A command shows it despite any filter."""
