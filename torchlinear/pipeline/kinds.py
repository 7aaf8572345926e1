"""The kinds of tagger and classifier. Each is a row: an encoding, a head, and defaults."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.optim.lr_scheduler import LinearLR

from torchlinear.pipeline import heads
from torchlinear.pipeline.encodings.base import Encoding
from torchlinear.pipeline.encodings.events import EventEncoding
from torchlinear.pipeline.encodings.joint import JointEncoding
from torchlinear.pipeline.encodings.sparse import AmbiguousWordsEncoding, RepeatedWordsEncoding, SparseEncoding
from torchlinear.pipeline.encodings.sum import SumEncoding
from torchlinear.pipeline.encodings.words import WordEncoding
from torchlinear.pipeline.fine_tuning import AdamW
from torchlinear.store.options import BILSTM, MODULE, NO_FEATURES, Options, Task
from torchlinear.text.features import Preset, WordNgrams
from torchlinear.training.solvers.base import Solver, SteppingSolver
from torchlinear.training.solvers.counting import Counting
from torchlinear.training.solvers.lbfgs import LBFGS, for_default_penalty
from torchlinear.training.solvers.minibatch import MiniBatch
from torchlinear.training.trainer import Trainer


@dataclass(frozen=True)
class Kind:
    """One kind of model.

    Attributes:
        defaults: every option that it takes, with its default. Other options are refused.
        solver, l2, max_iter: how it is trained where the user's Trainer does not say.
        scheme_for_words: the scheme in which it learns words with BIO labels, if the user chose no features or scheme.
        grows: whether a trained model can be trained further.
    """

    encoding: type[Encoding]
    head: type[heads.Head]
    defaults: Mapping[str, object]
    solver: Callable[[], Solver] = LBFGS
    l2: float = 0.1
    max_iter: int | None = None
    scheme_for_words: str | None = None
    grows: bool = True

    def complete(self, trainer: Trainer) -> Trainer:
        """The trainer, with this kind's choices for what it leaves open."""
        all_defaults = self.solver is LBFGS and trainer.l1 is None and trainer.l2 is None
        solver = for_default_penalty() if all_defaults else self.solver()
        if (given := trainer.solver) is not None and self.encoding is SumEncoding:
            has_network = isinstance(solver, AdamW)
            if not (isinstance(given, SteppingSolver) if has_network else given.calls_loss):
                what = "a network; use MiniBatch" if has_network else "vectors; use LBFGS or MiniBatch"
                raise ValueError(f"{type(given).__name__} cannot train {what}, or leave the solver out")
        return trainer.with_defaults(solver=solver, l2=self.l2, max_iter=self.max_iter)


def _adam() -> Solver:
    return MiniBatch(partial(torch.optim.Adam, lr=0.03), scheduler=_decay, batch_size=64)


def _decay(optimizer: torch.optim.Optimizer, steps: int) -> LinearLR:
    return LinearLR(optimizer, 1.0, 0.0, steps)


_Defaults = dict[str, object]
_VOCABULARY: _Defaults = {"min_count": 1, "hash_size": None}
_SPANS: _Defaults = {"scheme": None, "constraints": None, "tokenizer": None, "nested": None, "max_states": None}
_LINEAR = _VOCABULARY | {"features": "auto", "pairs": "seen", "min_pair_count": None}
_TAGGER = _LINEAR | _SPANS | {"gazetteers": None, "tag_dictionary": 0, "label_parts": None}
_CRF = _TAGGER | {"order": 1, "boundaries": True, "transition_pairs": None, "paired": False}
_MEMM = _CRF | {"beam": None}
_CMM = _MEMM | {"features": "word", "pairs": "all"}
_RATNAPARKHI = _MEMM | {"features": "ratnaparkhi", "order": 2, "tag_dictionary": 5}
_BIDIRECTIONAL = _TAGGER | {"order": 2, "paired": False}
_NON_MARKOV = _TAGGER | {"boundaries": True, "beam": 8, "early_update": True, "across_sentences": False}
_EVENTS = _VOCABULARY | {"features": "auto", "event_model": "auto", "smoothing": 1.0}
_EVENT_HMM = _EVENTS | _SPANS | {"gazetteers": None, "order": 1, "transition_smoothing": "witten-bell"}
_UNKNOWN_WORDS = ("unknown", "rare_count", "max_suffix", "suffix_smoothing", "smoothing", "transition_smoothing")
_NETWORKS: _Defaults = {"encoder": None, "freeze": False, "vectors": None}
_CLASSES: _Defaults = {"class_weights": None, "label_type": None}
_LOGISTIC = _LINEAR | _CLASSES | {"pairs": "all", "reference": None}
_counted = partial(Kind, solver=Counting, grows=False)

TAGGERS = {
    "crf": Kind(SparseEncoding, heads.CRFHead, _CRF | _NETWORKS | {"margin": None}, l2=0.4, scheme_for_words="bioes"),
    # This MEMM has the defaults that scored best on dev data. The next ones keep to their papers.
    "memm": Kind(SparseEncoding, heads.MEMMHead, _MEMM | _NETWORKS, scheme_for_words="bioes"),
    "maxent": Kind(SparseEncoding, heads.SoftmaxHead, _TAGGER | _NETWORKS),
    # McCallum, Freitag and Pereira (2000): every feature of a line is joined with the previous state.
    "mccallum": Kind(SparseEncoding, heads.MEMMHead, _MEMM | {"features": "lines", "paired": True}),
    # Ratnaparkhi (1996): two previous tags, five words, the spelling of rare words, and a tag dictionary.
    "ratnaparkhi": Kind(SparseEncoding, heads.MEMMHead, _RATNAPARKHI),
    # Klein and Manning (2002): p(tag | previous tag, word), and no more.
    "cmm": Kind(SparseEncoding, heads.MEMMHead, _CMM),
    "cmm+": Kind(AmbiguousWordsEncoding, heads.MEMMHead, _CMM | {"tag_dictionary": 1}),
    # Toutanova et al. (2003): p(tag | previous tag, next tag, words).
    "bidirectional": Kind(SparseEncoding, heads.BidirectionalHead, _BIDIRECTIONAL, grows=False),
    "non_markov": Kind(RepeatedWordsEncoding, heads.BeamHead, _NON_MARKOV, _adam, l2=0.02, max_iter=10, grows=False),
    "hmm": _counted(WordEncoding, heads.HMMHead, _SPANS | {"order": 1, "histories": 0} | dict.fromkeys(_UNKNOWN_WORDS)),
    # McCallum et al. again: a state emits all the words of a line, or its 24 features.
    "token_hmm": _counted(EventEncoding, heads.HMMHead, _EVENT_HMM | {"features": WordNgrams(1, lower=False)}),
    "feature_hmm": _counted(EventEncoding, heads.HMMHead, _EVENT_HMM | {"features": Preset("lines", without=["bias"])}),
}

CLASSIFIERS = {
    "maxent": Kind(SparseEncoding, heads.ClassifierHead, _LOGISTIC | _NETWORKS),
    "naive_bayes": _counted(EventEncoding, heads.NaiveBayesHead, _EVENTS | _CLASSES),
}
# What "maxent" is when it is given `joint_features`.
_JOINT = Kind(JointEncoding, heads.RankingHead, _VOCABULARY | {"joint_features": None})

_FINE_TUNING = partial(AdamW, rate=1e-3, epochs=2, batch_size=16)
_NEW_NETWORKS = {
    BILSTM: partial(AdamW, rate=5e-3, epochs=8, batch_size=32),
    MODULE: partial(AdamW, rate=2e-3, epochs=8, batch_size=32),
}


def kind_of(options: Options) -> Kind:
    """The row for these options."""
    table = TAGGERS if options.sequences else CLASSIFIERS
    if not isinstance(options.kind, str) or options.kind not in table:
        raise ValueError(f"kind must be one of {', '.join(table)}, got {options.kind!r}")
    is_joint = options.joint_features is not None and table[options.kind] is CLASSIFIERS["maxent"]
    kind = _JOINT if is_joint else table[options.kind]
    has_vectors = options.encoder is not None or options.vectors is not None or options.freeze
    return _with_vectors(kind, options) if has_vectors and "encoder" in kind.defaults else kind


def _with_vectors(kind: Kind, options: Options) -> Kind:
    """What an `encoder` or `vectors` make of a row. With a network to train, it is no longer convex."""
    if not options.trains_network:
        return replace(kind, encoding=SumEncoding)
    defaults = {**kind.defaults, "features": NO_FEATURES, "module": None}
    defaults |= {"transition_pairs": "all"} if kind.head.learns_pairs else {}
    solver = _NEW_NETWORKS.get(str(options.encoder), _FINE_TUNING)
    return Kind(SumEncoding, kind.head, defaults, solver, l2=0.0, scheme_for_words=kind.scheme_for_words and "bio")


def resolve(task: Task, name: str, given: Mapping[str, object]) -> Options:
    """The options that are `given`, and the kind's defaults for the rest.

    An option that the kind lacks is refused, unless it asks for what the kind does anyway.
    """
    plain = Options(task, name)
    if not isinstance(given.get("encoder"), str | os.PathLike | None):
        given = {**given, "encoder": MODULE, "module": given["encoder"]}
    choosing = {name: given[name] for name in ("joint_features", *_NETWORKS) if name in given}
    kind = kind_of(plain.replace(**choosing))
    for option, value in given.items():
        if option not in kind.defaults and (option not in plain.settings or value != plain.settings[option]):
            raise ValueError(f"{name!r} has no option {option!r}; it has {', '.join(sorted(kind.defaults))}")
    chosen = {**kind.defaults, **given}
    if chosen.get("constraints") is None:
        chosen["constraints"] = chosen.get("scheme") is not None or chosen.get("nested") is True
    return kind.encoding.complete(plain.replace(**chosen))
