"""PEFT's `generate(adapter_names=...)`, which gives each row of a batch its own adapter."""

from dataclasses import replace

from accelerate_awq.engine import Sequence, Session, Unsupported


def check_adapter_names(session: Session, num_rows: int) -> None:
    """Names that do not fit the rows are left to PEFT, and to its error."""
    names = _row_names(session)
    if names is not None and len(names) != num_rows:
        raise Unsupported(f"there are {len(names)} adapter_names for {num_rows} rows")


def name_adapters(session: Session, seqs: list[Sequence]) -> None:
    names = _row_names(session)
    if names is not None:
        for seq, name in zip(seqs, names, strict=True):
            seq.request = replace(seq.request, adapter=name)


def _row_names(session: Session) -> list[str] | None:
    return None if session.adapters is None else session.adapters.row_names
