"""The questions that a trained tagger answers. B sentences, N tokens, S states."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, tee
from typing import Any, cast

import numpy as np

from torchlinear.runtime.prediction import Prepared, Trained, best_labels, check_nbest, evaluate, prepare, prepare_all
from torchlinear.runtime.uncertainty import Uncertain, most_uncertain
from torchlinear.text.chunks import Chunk
from torchlinear.text.documents.alignment import annotated
from torchlinear.text.documents.document import Document
from torchlinear.text.documents.tokenizer import DEFAULT_TOKENIZER
from torchlinear.text.examples import Example, TokenSpan
from torchlinear.text.labels.posterior import Entity, PathPosterior
from torchlinear.text.labels.tags import Tags
from torchlinear.text.streams import Examples, as_sentence, check_list

Sentence = Sequence[Any]
Sentences = Iterable[Sentence]
Pinned = Iterable[Sequence[str | Iterable[str] | None] | None]


class Tagging(ABC):
    """Labels each token of a sentence. A token is a word, a tuple of columns, or a dict or list of features."""

    @property
    @abstractmethod
    def parts(self) -> Trained:
        """The trained model."""

    @property
    def labels(self) -> list[str]:
        """The labels that can be predicted, in the scheme of the training data and in the order that it met them."""
        return list(self._code.labels)

    @property
    def model_labels(self) -> list[str]:
        """The name of each of the S outputs of `model` and `chain`, in the scheme that it was trained in."""
        return list(self._code.state_names)

    def tag(self, sentence: Sentence) -> list[str]:
        """The most probable labels of one sentence."""
        labels: list[str] = best_labels(self.parts, self._prepare([Example(as_sentence(sentence))]))[0]
        return labels

    def predict(self, sentences: Sentences, *, pinned: Pinned | None = None) -> list[list[str]]:
        """The most probable labels of each sentence.

        `pinned` has for each sentence None, or for each token None, its label, or a set of labels to choose from.
        """
        return list(self.predict_stream(sentences, pinned=pinned))

    def predict_stream(self, sentences: Sentences, *, pinned: Pinned | None = None) -> Iterator[list[str]]:
        """Like `predict`, but reading and answering a chunk at a time, in constant memory."""
        code, posteriors = self._code, self._posteriors(sentences, pinned, 0)
        return chain.from_iterable(code.decode(posterior.best(), chunk) for chunk, posterior in posteriors)

    def predict_marginals(self, sentences: Sentences, *, pinned: Pinned | None = None) -> list[list[dict[str, float]]]:
        """For each token, the probability of each label."""
        found, code, labels = [], self._code, self.labels
        for chunk, posterior in self._posteriors(sentences, pinned, code.numbers_per_marginal):
            found += chunk.split([dict(zip(labels, row)) for row in code.marginals(posterior).tolist()])
        return found

    def predict_confidence(
        self, sentences: Sentences, *, pinned: Pinned | None = None
    ) -> list[list[tuple[str, float]]]:
        """For each token, the label that `predict` gives it, and the marginal probability of that label."""
        found, code = [], self._code
        numbers = {label: number for number, label in enumerate(code.labels)}
        for chunk, posterior in self._posteriors(sentences, pinned, code.numbers_per_marginal):
            marginals = code.marginals(posterior)
            labels = list(chain.from_iterable(code.decode(posterior.best(), chunk)))
            columns = np.array([numbers[label] for label in labels], np.int64)
            chosen = marginals[np.arange(len(labels)), columns]
            found += chunk.split(list(zip(labels, chosen.clip(max=1).tolist())))
        return found

    def predict_nbest(
        self, sentences: Sentences, k: int, *, pinned: Pinned | None = None
    ) -> list[list[tuple[list[str], float]]]:
        """For each sentence, its `k` most probable label sequences (fewer if it has fewer) and their probabilities."""
        check_nbest(k)
        found = []
        for chunk, posterior in self._posteriors(sentences, pinned, k):
            paths, log_probs = posterior.topk(k)
            ranked = zip(*(self._code.decode(path, chunk) for path in paths.clip(min=0).tolist()))
            for candidates, logs in zip(ranked, log_probs.tolist()):
                found.append([(path, math.exp(min(log, 0))) for path, log in zip(candidates, logs) if log > -math.inf])
        return found

    def predict_entities(self, sentences: Sentences, *, pinned: Pinned | None = None) -> list[list[Entity]]:
        """The spans of each sentence's most probable labels, each with the probability of exactly that span."""
        code = self._code
        if code.data_scheme is None:
            raise ValueError(f"entities need span labels such as B-PER, and this model has {self.labels[:5]}")
        posteriors = self._posteriors(sentences, pinned, 4)
        return [row for chunk, posterior in posteriors for row in code.entities(posterior, chunk)]

    @property
    def tokenizer(self) -> str:
        """The name of the rules that cut raw text into sentences and tokens."""
        return self.parts.options.tokenizer or DEFAULT_TOKENIZER

    def annotate(self, texts: Iterable[str | Document]) -> list[Document]:
        """Each raw text as a `Document`, whose entities have character offsets and probabilities.

        A document that is given keeps its own tokens and other keys, and its entities play no part.
        """
        return list(self.annotate_stream(texts))

    def annotate_stream(self, texts: Iterable[str | Document]) -> Iterator[Document]:
        """Like `annotate`, but reading and answering a few texts at a time, in constant memory."""
        check_list("texts", texts, "a list of strings or documents")
        parts, code = self.parts, self._code

        def find(examples: Iterable[Example]) -> Iterator[list[tuple[TokenSpan, float]]]:
            for prepared in prepare_all(parts, examples, 4):
                yield from code.spans_with_probabilities(self._posterior(prepared), prepared.chunk)

        return annotated(texts, self.tokenizer, find)

    def most_uncertain(self, inputs: Iterable[Any], k: int) -> list[Uncertain]:
        """The `k` sentences, raw texts or documents whose answers most probably have a mistake: those to annotate next.

        The inputs may be a stream of any length.
        """
        check_list("inputs", inputs, "a list of sentences, strings or documents")
        given, again = tee(inputs)
        documents = (Document(item) if isinstance(item, str) else item for item in again)
        items = (Example(item) if isinstance(item, Document) else item for item in documents)
        return most_uncertain(self.parts, zip(given, Examples(items, sequences=True, labelled=False)), k)

    def log_probability(self, sentences: Iterable[Any], labels: Iterable[Sequence[str]] | None = None) -> list[float]:
        """log p(labels | sentence) for each sentence; -inf for labels that the model cannot give."""
        found: list[float] = []
        code, names = self._code, np.array(self.model_labels, object)
        for prepared in prepare_all(self.parts, Examples(sentences, labels, sequences=True), 1):
            chunk = prepared.chunk
            paths = (code.names_of(example.label) or [""] * len(example.label) for example in chunk.examples)
            states = np.array(list(chain.from_iterable(paths)), object).reshape(-1, 1) == names
            logs = self._posterior(prepared).log_prob(states).tolist()
            possible = map(all, chunk.split(states.any(1).tolist()))
            found += [min(log, 0.0) if known else -math.inf for log, known in zip(logs, possible)]
        return found

    def evaluate(
        self, sentences: Iterable[Any], labels: Iterable[Sequence[str]] | None = None, *, strict: bool = False
    ) -> dict[str, Any]:
        """`accuracy`, `unknown_accuracy` and, for span labels, `precision`, `recall` and `f1`, from 0 to 1.

        Spans are read as conlleval reads them; with `strict`, those that break the scheme are not spans.
        Given `Document`s, it compares character spans, and counts every gold entity, also one that it cannot give.
        """
        chunks = prepare_all(self.parts, Examples(sentences, labels, sequences=True))
        return evaluate(self.parts, chunks, strict=strict)

    def known(self, sentence: Sentence) -> list[bool]:
        """Whether each token's word came in training. A model of feature dicts knows no words: all count as known."""
        known: list[bool] = (~self.parts.lexicon.unknown([as_sentence(sentence)])).tolist()
        return known

    @property
    def _code(self) -> Tags:
        return cast(Tags, self.parts.code)

    def _prepare(self, examples: list[Example]) -> Prepared:
        return prepare(self.parts, Chunk(examples, sequences=True))

    def _posterior(self, prepared: Prepared) -> PathPosterior:
        return cast(PathPosterior, self.parts.posterior(prepared))

    def _posteriors(
        self, sentences: Sentences, pinned: Pinned | None, numbers_per_state: int
    ) -> Iterator[tuple[Chunk, PathPosterior]]:
        parts, examples = self.parts, Examples(sentences, sequences=True, labelled=False, allowed=pinned)
        return ((each.chunk, self._posterior(each)) for each in prepare_all(parts, examples, numbers_per_state))
