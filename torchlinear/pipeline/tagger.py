"""`Tagger`: from sentences to a label for each token. N tokens."""

import os
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, Self, cast

import numpy as np
import torch
from torch import nn

from torchlinear.inference.layout import Layout
from torchlinear.pipeline import inspection, kinds, rivals
from torchlinear.pipeline.heads import BidirectionalHead, MEMMHead
from torchlinear.pipeline.inspection import Contribution, Explanation
from torchlinear.pipeline.posteriors import ChainPosterior
from torchlinear.pipeline.predictor import AUTO, Dev, Predictor
from torchlinear.runtime.prediction import Prepared
from torchlinear.runtime.tagging import Sentence, Sentences, Tagging
from torchlinear.text.features import FeatureSpec, Gazetteer
from torchlinear.text.streams import Examples
from torchlinear.training.trainer import Trainer

__all__ = ["Tagger"]


class Tagger(Predictor, Tagging):
    """Labels each token of a sentence. A token is a word, a tuple of columns, or a dict or list of features.

    Once trained it can be pickled, and shared by threads. An option left at None takes the default of the kind, and
    one that the kind lacks is refused.

    Args:
        kind: one of `Tagger.KINDS`, such as "crf", "memm", "maxent" or "hmm".
        features: a preset's name, a `Template`, a function of a sentence and a position, or a list of such.
        order: how many previous labels the model sees, 1 or 2.
        pairs: "seen" gives a weight to the pairs of attribute and label, and of labels, that occur in training;
            "all" to every pair.
        min_count: leave out attributes that come fewer times than this in training.
        boundaries: whether the first and last label of a sentence have weights.
        scheme: the span scheme to train in, such as "bioes". Labels are still read and written in that of the data.
            With no `features`, `scheme` or `constraints`, "crf" and "memm" learn words with BIO labels in "bioes".
        constraints: forbid the label pairs that the scheme does not allow. On when `scheme` is given.
        gazetteers: lists of names to match, by the name of each list.
        hash_size: keep no vocabulary, and hash attributes to this many numbers.
        tag_dictionary: a word that came at least this many times takes only the labels it had in training; 0 is off.
        beam: decode with a beam of this width, not exactly.
        tokenizer: how raw text is cut: "words", "whitespace", "characters" or another of docs/documents.md. By default
            the training documents choose.
        encoder: a pretrained transformer, by its name on the Hugging Face hub or its folder; "bilstm"; or a module of
            your own. It is trained with the head, and has no named features beside it unless `features` is given.
        freeze: do not train the transformer, but compute its vectors once and use them beside the features.
        vectors: static word vectors to use beside the features: a word2vec, GloVe or fastText text file, or the name
            of a pretrained model, for its input embeddings.
        device: where the model trains and predicts.
        metadata: a JSON object to save with the model.
        **settings: options that only some kinds have; docs/tagger.md lists them.
    """

    KINDS = tuple(kinds.TAGGERS)
    _task = "tagger"

    def __init__(
        self,
        kind: str = "crf",
        *,
        features: FeatureSpec = AUTO,
        order: int | None = None,
        pairs: str | None = None,
        min_count: int | None = None,
        boundaries: bool = True,
        scheme: str | None = None,
        constraints: bool | None = None,
        gazetteers: Mapping[str, Iterable[Any]] | Sequence[Gazetteer] | None = None,
        hash_size: int | None = None,
        tag_dictionary: int | None = None,
        beam: int | None = None,
        tokenizer: str | None = None,
        encoder: str | os.PathLike[str] | nn.Module | None = None,
        freeze: bool = False,
        vectors: str | os.PathLike[str] | None = None,
        device: torch.device | str = "cpu",
        metadata: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        given: dict[str, object] = {
            "features": features,
            "order": order,
            "pairs": pairs,
            "min_count": min_count,
            "boundaries": boundaries,
        }
        given |= {"encoder": encoder, "freeze": freeze, "vectors": vectors}
        given |= {"scheme": scheme, "constraints": constraints, "gazetteers": gazetteers, "hash_size": hash_size}
        given |= {"tag_dictionary": tag_dictionary, "beam": beam, "tokenizer": tokenizer, **settings}
        super().__init__(kind, given, device, metadata)

    def fit(
        self,
        sentences: Iterable[Any],
        labels: Iterable[Sequence[str | Set[str] | None]] | None = None,
        *,
        trainer: Trainer | None = None,
        dev: Dev | None = None,
        weights: Iterable[float] | None = None,
        warm_start: bool = False,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Train on labelled sentences, or on documents. If that fails, the tagger stays as it was.

        Under `torch.distributed` every rank passes the same data, and trains on its share of the tokens.

        Args:
            sentences: a list or a stream; without `labels`, of `(sentence, labels)` tuples or of `Document`s.
            labels: for each sentence, a string for each token; or None where it is not known, or a set of those that
                it may be.
            trainer: how to train. What it leaves open takes the default of the kind.
            dev: `(sentences, labels)` to score during training; the weights with the best F1, or accuracy, are kept.
                Or a list of documents. Or a function from the tagger in training to a dict of scores, whose first is
                to be raised.
            weights: a number for each sentence or document; 2 counts it twice.
            warm_start: go on from the trained weights. The data may bring new features and labels.
            cache_dir: a folder in which to keep the encoded corpus, memory-mapped, while training lasts. The
                vectors of a frozen encoder stay there, for later runs.
        """
        examples = Examples(sentences, labels, sequences=True, weights=weights, partial=True)
        return self._fit(examples, trainer, dev, warm_start, cache_dir)

    def encode(self, sentences: Sentences) -> tuple[Any, Layout]:
        """The `inputs` and `mask` that `self.model` takes for these sentences, packed: [N] tokens, no padding."""
        return cast(tuple[Any, Layout], self.parts.tensors(self._prepare_together(sentences)))

    def chain(self, sentences: Sentences) -> Any:
        """The packed `Chain` (or `Beam`) of these sentences over the model's states, for any other question."""
        return cast(ChainPosterior, self.parts.torch_posterior(self._prepare_together(sentences))).distribution()

    def transition_weights(self) -> dict[tuple[str, ...], float]:
        """The finite weights that are not 0 by (previous, label), or by triple at order 2, largest first.

        "<start>" and "<stop>" stand for the ends of a sentence.
        """
        return inspection.transition_weights(self.parts)

    def explain(self, sentence: Sentence, *, why_not: Mapping[int, str] | None = None) -> list[Explanation]:
        """For each token, its predicted label, that label's probability, and the features that make up its score.

        The labels are those of the scheme that the model was trained in. `why_not` gives some positions other labels.
        It is then the best path with those that is explained, and each weight is less that for the predicted path.
        """
        prepared = self._prepare_together([sentence])
        posterior, names, tokens = self._posterior(prepared), self.model_labels, prepared.chunk.inputs[0]
        rows, path = posterior.marginals().tolist(), posterior.best()
        terms = inspection.contributions(self.parts, tokens, path)
        if why_not is not None:
            if not isinstance(why_not, Mapping) or not all(at in range(len(path)) for at in why_not):
                raise ValueError(f"why_not must map positions 0 to {len(path) - 1} to labels, got {why_not!r}")
            pins = [why_not.get(at) for at in range(len(path))]
            [(_, pinned)] = self._posteriors([tokens], [pins], 1)
            best, path = path, pinned.best()
            terms = list(map(rivals.less, inspection.contributions(self.parts, tokens, path), terms))
            if isinstance(self.parts.head, MEMMHead | BidirectionalHead) and path != best:
                lost, won = (posterior.log_prob(np.arange(len(names)) == np.c_[each])[0] for each in (path, best))
                rest = float(lost - won) - sum(term.value * term.weight for found in terms for term in found)
                terms[max(why_not)].append(Contribution(rivals.NORMALISERS, 1.0, rest))
        return [Explanation(names[state], row[state], found) for state, row, found in zip(path, rows, terms)]

    def _prepare_together(self, sentences: Sentences) -> Prepared:
        return self._prepare(list(Examples(sentences, sequences=True, labelled=False)))
