"""The form in which a sequence is given to a classifier or a reward model."""

from lit_ft.common.batch import IGNORE, Encoded


def scored_sequence(row_id: str | int, ids: list[int], pad_id: int, text: str) -> Encoded:
    """Return token ids as a sequence with one labelled token, which says that the sequence is to be scored.

    A first token is never counted as labelled, so a sequence of one is padded. A classifier doesn't read that token.
    """
    if len(ids) == 1:
        ids = [*ids, pad_id]
    return Encoded(row_id, ids, [IGNORE] * (len(ids) - 1) + ids[-1:], text=text)
