"""Drafts from where a text's ending has come before: in its prompt, its answer or its prediction."""

from collections import abc
from collections.abc import Collection, Iterator

from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.engine.spec_decode.proposer import DraftToken, StepCost

_END = -1  # between the prediction and the prompt
_MAX_MATCH = 32
_MAX_CANDIDATES = 12
_PREDICTION_MATCH = 4  # a prediction's start is trusted like a match of this length
# By a match's length: its class, and how often such a draft token is right before the request has shown its own rate.
_CLASSES = (0, 0, 1, 2, 3, 3, *[4] * 4, *[5] * 10, *[6] * 13)
_PRIORS = (0.17, 0.33, 0.47, 0.6, 0.75, 0.86, 0.93)
_PRIOR_WEIGHT = 8
_DECAY = 0.97


class NgramProposer:
    name = "a request's own text"

    def __init__(self) -> None:
        self._indices: dict[Sequence, NgramIndex] = {}

    def propose(self, seqs: Collection[Sequence], cost: StepCost) -> list[Iterator[DraftToken]]:
        for seq in seqs:
            if seq not in self._indices:
                self._indices[seq] = NgramIndex(seq.prompt_len, seq.request.prediction)
        return [self._indices[seq].continuation(seq.token_ids) for seq in seqs]

    def forget(self, seq: Sequence) -> None:
        self._indices.pop(seq, None)


class NgramIndex:
    """As in LZ77: each pair of tokens leads to the latest place that follows it, and each place to the one before."""

    def __init__(self, prompt_len: int, prediction: abc.Sequence[int] = ()) -> None:
        self._prompt_len = prompt_len
        self._has_prediction = bool(prediction)
        self._num_read = 0
        self._text = [_END, _END]
        self._earlier = [0, 0]
        self._after_pair: dict[tuple[int, int], int] = {}
        self._after_token: dict[int, int] = {}
        self._hits = [0.0] * len(_PRIORS)
        self._tries = [0.0] * len(_PRIORS)
        self._source = 0  # the place in `_text` of the next draft token
        self._match_length = 0  # how many tokens before that place equal the text's ending
        for token in (*prediction, _END):
            self._append(token)

    def continuation(self, token_ids: abc.Sequence[int]) -> Iterator[DraftToken]:
        self._read(token_ids)
        text = self._text
        source = self._source
        match_length = self._match_length
        probability = 1.0
        while match_length and text[source] != _END:
            kind = _CLASSES[match_length]
            probability *= (self._hits[kind] + _PRIOR_WEIGHT * _PRIORS[kind]) / (self._tries[kind] + _PRIOR_WEIGHT)
            yield DraftToken(text[source], probability)
            match_length = min(match_length + 1, _MAX_MATCH)
            source += 1
            if source == len(text):  # the draft has caught up with the text, which then repeats
                source = self._source

    def _read(self, token_ids: abc.Sequence[int]) -> None:
        if not self._num_read:
            self._read_prompt(token_ids[: self._prompt_len])
        for token in token_ids[self._num_read :]:
            self._read_answer(token)
        self._num_read = len(token_ids)

    def _read_prompt(self, prompt: abc.Sequence[int]) -> None:
        for token in prompt:
            self._append(token)
        self._num_read = len(prompt)
        if self._has_prediction:
            self._source = 2
            self._match_length = _PREDICTION_MATCH
        else:
            self._find_longest_match()

    def _read_answer(self, token: int) -> None:
        is_hit = self._match_length > 0 and self._text[self._source] == token
        if self._match_length:
            kind = _CLASSES[self._match_length]
            self._hits[kind] = self._hits[kind] * _DECAY + is_hit
            self._tries[kind] = self._tries[kind] * _DECAY + 1
        self._append(token)
        if is_hit:
            self._source += 1
            self._match_length = min(self._match_length + 1, _MAX_MATCH)
        else:
            self._find_longest_match()

    def _append(self, token: int) -> None:
        text = self._text
        pair = text[-2], text[-1]
        self._earlier.append(self._after_pair.get(pair, 0))
        self._after_pair[pair] = len(text)
        self._after_token[text[-1]] = len(text)
        text.append(token)

    def _find_longest_match(self) -> None:
        """Among the latest places of the last two tokens; the latest wins a tie."""
        text = self._text
        self._source = self._after_token.get(text[-1], 0)
        self._match_length = min(self._source, 1)
        candidate = self._after_pair.get((text[-2], text[-1]), 0)
        for _ in range(_MAX_CANDIDATES):
            if not candidate or self._match_length == _MAX_MATCH:
                break
            length = 2
            while length < min(_MAX_MATCH, candidate) and text[candidate - length - 1] == text[-length - 1]:
                length += 1
            if length > self._match_length:
                self._source = candidate
                self._match_length = length
            candidate = self._earlier[candidate]
