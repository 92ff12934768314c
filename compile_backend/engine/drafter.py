"""Guessing how a text goes on from where its ending has come before: in its prompt, its answer or its prediction."""

from collections.abc import Iterator, Sequence

_END = -1  # between the prediction and the prompt
_MAX_MATCH, _MAX_CANDIDATES = 32, 12
_PREDICTION_MATCH = 4  # a prediction's start is trusted like a match of this length
# By a match's length: its class, and how often such a guess is right before the request has shown its own rate.
_CLASSES = (0, 0, 1, 2, 3, 3, *[4] * 4, *[5] * 10, *[6] * 13)
_PRIORS = (0.17, 0.33, 0.47, 0.6, 0.75, 0.86, 0.93)
_PRIOR_WEIGHT, _DECAY = 8, 0.97


class Drafter:
    """The index is LZ77's: each pair of tokens leads to its latest place, and each place to the one before."""

    def __init__(self, prompt_len: int, prediction: Sequence[int] = ()) -> None:
        self._prompt_len, self._num_read, self._has_prediction = prompt_len, 0, bool(prediction)
        self._text, self._earlier = [_END, _END], [0, 0]
        self._after_pair: dict[tuple[int, int], int] = {}
        self._after_token: dict[int, int] = {}
        self._hits, self._tries = [0.0] * len(_PRIORS), [0.0] * len(_PRIORS)
        self._source = self._length = 0  # where the guess stands, and how many tokens before it match the ending
        for token in (*prediction, _END):
            self._append(token)

    def guesses(self, token_ids: Sequence[int]) -> Iterator[tuple[int, float]]:
        """The tokens that may follow `token_ids`, each with the chance that it and all before it are right."""
        self._read(token_ids)
        text, source, length, chance = self._text, self._source, self._length, 1.0
        period = len(text) - source
        while length and (token := text[source]) != _END:
            kind = _CLASSES[length]
            chance *= (self._hits[kind] + _PRIOR_WEIGHT * _PRIORS[kind]) / (self._tries[kind] + _PRIOR_WEIGHT)
            yield token, chance
            source, length = source + 1 - period * (source + 1 == len(text)), min(length + 1, _MAX_MATCH)

    def _read(self, token_ids: Sequence[int]) -> None:
        if not self._num_read:
            for token in token_ids[: self._prompt_len]:
                self._append(token)
            self._num_read = self._prompt_len
            self._source, self._length = (2, _PREDICTION_MATCH) if self._has_prediction else self._longest_match()
        for token in token_ids[self._num_read :]:
            if is_hit := (length := self._length) > 0:
                kind, is_hit = _CLASSES[length], self._text[self._source] == token
                self._hits[kind], self._tries[kind] = self._hits[kind] * _DECAY + is_hit, self._tries[kind] * _DECAY + 1
            self._append(token)
            self._source, self._length = (
                (self._source + 1, min(length + 1, _MAX_MATCH)) if is_hit else self._longest_match()
            )
        self._num_read = len(token_ids)

    def _append(self, token: int) -> None:
        text = self._text
        self._earlier.append(self._after_pair.get(pair := (text[-2], text[-1]), 0))
        self._after_pair[pair] = self._after_token[text[-1]] = len(text)
        text.append(token)

    def _longest_match(self) -> tuple[int, int]:
        """Among the latest places of the last two tokens; the latest wins a tie."""
        text, place = self._text, self._after_token.get(self._text[-1], 0)
        best, candidate = (place, min(place, 1)), self._after_pair.get((text[-2], text[-1]), 0)
        for _ in range(_MAX_CANDIDATES):
            if not candidate or best[1] == _MAX_MATCH:
                break
            length = 2
            while length < min(_MAX_MATCH, candidate) and text[candidate - length - 1] == text[-length - 1]:
                length += 1
            best, candidate = (candidate, length) if length > best[1] else best, self._earlier[candidate]
        return best
