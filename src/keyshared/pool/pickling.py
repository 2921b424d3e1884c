"""Pickles what must go to disk or to another process."""

import pickle


def round_trip(value: object) -> bytes | None:
    """The value's pickle, or None if it cannot be made or would not load again."""
    try:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        pickle.loads(data)
    except Exception:
        return None
    return data


def picklable_error(error: BaseException) -> BaseException:
    """The error itself, or else the nearest built-in kind with the same text."""
    if round_trip(error) is not None:
        return error
    text = f"{type(error).__qualname__}: {error}"
    for kind in type(error).__mro__:
        if kind.__module__ in ("builtins", "keyshared.pool.errors"):
            try:
                stand_in: BaseException = kind(text)
            except TypeError:  # Some, like UnicodeError's kinds, want more than a text.
                continue
            return stand_in
    raise AssertionError("every error is a BaseException")
