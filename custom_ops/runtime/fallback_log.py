"""The one log of fallbacks, which `explain` reads. An entry lasts as long as the thing that fell back."""

import threading
import warnings
from weakref import WeakKeyDictionary

from accelerate_awq.custom_ops.runtime.notices import FallbackWarning

_log: WeakKeyDictionary[object, dict[str, None]] = WeakKeyDictionary()
_lock = threading.RLock()


def record(owner: object, reason: str, *, warns: bool = True) -> None:
    """Note that `owner` takes a slower way. The same reason warns only once."""
    with _lock:
        known = _log.setdefault(owner, {})
        is_new = reason not in known
        known[reason] = None
    if is_new and warns:
        warnings.warn(f"{reason.rstrip('.')}. explain(model) lists all fallbacks.", FallbackWarning, stacklevel=2)


def reasons(*owners: object) -> list[str]:
    """In the order in which they came, and each once. An owner may be None."""
    with _lock:
        found = [reason for owner in owners if owner is not None for reason in _log.get(owner, ())]
    return list(dict.fromkeys(found))


def clear(owner: object) -> None:
    with _lock:
        _log.pop(owner, None)
