"""The three taggers that the lecture takes from Johnson (2001). All count the same words and pairs of tags.

    joint                 p(x, y)  = prod_t p(y_t | y_t-1) p(x_t | y_t)
    conditional           p(y | x) = prod_t q(y_t | x_t, y_t-1)
    joint, word first     p(x, y)  = prod_t p(x_t | y_t-1) q(y_t | x_t, y_t-1)

q mixes the relative frequencies of y_t after x_t, after y_t-1 and after both. The third model differs from the second
only in that it also predicts the word, which then tells about the tag before it. K tags, V words, N tokens.
"""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

import torchlinear as tl
from torchlinear.models.hmm import back_off, witten_bell

MODELS = ("joint", "conditional", "joint, word first")
_BUCKETS, _EM_STEPS = 8, 30


class Johnson:
    """Counts a corpus. Word 0 stands for those seen at most once."""

    def __init__(self, sentences: Sequence[Sequence[str]], labels: Sequence[Sequence[str]]) -> None:
        counts = Counter(word for sentence in sentences for word in sentence)
        self.words = {word: number for number, word in enumerate((w for w in counts if counts[w] > 1), 1)}
        self.tags = list(dict.fromkeys(tag for tags in labels for tag in tags))
        numbers, end = {tag: number for number, tag in enumerate(self.tags)}, len(self.tags)
        paths = [[numbers[tag] for tag in tags] for tags in labels]
        words = self.encode(sentences)[0]
        before = torch.tensor([tag for path in paths for tag in [end, *path][:-1]])
        tags = torch.tensor([tag for path in paths for tag in path])
        self.counts = torch.zeros(len(self.words) + 1, end + 1, end)  # by word, previous tag and tag
        self.counts.index_put_((words, before, tags), torch.ones(len(words)), accumulate=True)
        self.stops = torch.bincount(torch.tensor([path[-1] for path in paths if path]), minlength=end + 1).float()
        self.mixture = self._fit_mixture(words, before, tags)

    def encode(self, sentences: Sequence[Sequence[str]]) -> tuple[Tensor, tl.Layout]:
        """Return the words' numbers [N], and their layout."""
        words = torch.tensor([self.words.get(word, 0) for sentence in sentences for word in sentence])
        return words, tl.Layout.from_lengths(map(len, sentences))

    def chain(self, model: str, words: Tensor, layout: tl.Layout) -> tl.Chain:
        """Return the chain of one of `MODELS`. A path's score is the log of the probability written above."""
        size = len(self.tags) + 1
        if model == "joint":
            emitted = self.counts.sum(1) + 0.01
            moves = witten_bell(torch.cat([self.counts.sum(0), self.stops[:, None]], 1))
            return tl.Chain((emitted / emitted.sum(0))[words].log(), moves.log(), layout)
        both = self.counts[words]
        shares = _shares(both.sum(1, keepdim=True)), witten_bell(self.counts.sum(0)), _shares(both)
        weights = self.mixture[_bucket(both.sum(2))]
        scores = _shares(sum(weights[..., part, None] * share for part, share in enumerate(shares))).log()
        transitions = torch.zeros(size, size)
        if model == "joint, word first":
            following = torch.cat([self.counts.sum(2).T, self.stops[:, None]], 1)
            logs = back_off(following, _shares(following.sum(0) + 1)).log()
            scores, transitions[:, -1] = scores + logs.T[words, :, None], logs[:, -1]
        return tl.Chain(scores, transitions, layout)

    def predict(self, model: str, sentences: Sequence[Sequence[str]]) -> list[list[str]]:
        """Return the most probable tags of each sentence."""
        found = []
        for first in range(0, len(sentences), 100):
            words, layout = self.encode(sentences[first : first + 100])
            paths = self.chain(model, words, layout).viterbi().split(layout.offsets.diff().tolist())
            found += [[self.tags[tag] for tag in path.tolist()] for path in paths]
        return found

    def _fit_mixture(self, words: Tensor, before: Tensor, tags: Tensor) -> Tensor:
        """Return q's three weights for each bucket, found by EM with each token left out of the counts in turn."""
        by_word, by_tag, by_both = self.counts.sum(1), self.counts.sum(0), self.counts.sum(2)
        hits = torch.stack([by_word[words, tags], by_tag[before, tags], self.counts[words, before, tags]], 1) - 1
        totals = torch.stack([by_word.sum(1)[words], by_tag.sum(1)[before], by_both[words, before]], 1) - 1
        held_out, buckets = hits / totals.clamp(min=1), _bucket(totals[:, 2])
        mixture = torch.full((_BUCKETS, 3), 1 / 3)
        for _ in range(_EM_STEPS):
            mixture = _shares(torch.ones_like(mixture).index_add(0, buckets, _shares(mixture[buckets] * held_out)))
        return mixture


def _bucket(counts: Tensor) -> Tensor:
    """Contexts that were seen about equally often share their weights: never, once, 2 or 3 times, 4 to 7, ..."""
    return torch.frexp(counts).exponent.clamp(max=_BUCKETS - 1).long()


def _shares(counts: Tensor) -> Tensor:
    return (counts / counts.sum(-1, keepdim=True)).nan_to_num()
