"""An encoder with a CRF head, as a transformers model."""

import copy
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn, Self, TypeVar

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase
from transformers.utils.generic import ModelOutput

from torchlinear.huggingface.config import CRFConfig
from torchlinear.huggingface.words import model_inputs
from torchlinear.inference.chain import Chain
from torchlinear.inference.entities import find_entities
from torchlinear.inference.layout import Layout
from torchlinear.kernels.rows import IGNORE
from torchlinear.models.crf import CRF
from torchlinear.models.memm import MEMM
from torchlinear.models.softmax import Softmax
from torchlinear.models.transitions import Transitions
from torchlinear.networks import pretrained, windows
from torchlinear.networks.pieces import WordSplitter
from torchlinear.text.labels.posterior import Entity
from torchlinear.text.schemes import allowed_transitions

Answer = TypeVar("Answer")

_HUB_OPTIONS = "cache_dir gguf_file local_files_only proxies revision subfolder token trust_remote_code"
_PIECES_A_SENTENCE = 256  # a batch of longer sentences than this has fewer of them
_NO_LOSS_FROM_LOGITS = (
    "The Trainer's label_smoothing_factor and compute_loss_func keep the labels from the model and use its logits, "
    "so they cannot train a CRF. To smooth labels, give from_encoder label_smoothing=0.1."
)


@dataclass
class CRFOutput(ModelOutput):  # type: ignore[misc]
    """What `CRFForTokenClassification` returns.

    Attributes:
        loss: the NLL a word, if there were labels.
        logits: [B,T,K], 0 at the labels of the best path and -inf elsewhere, so that the usual `argmax` in a
            `compute_metrics` gives the Viterbi labels. Pieces that begin no word are all 0.
        scores: [B,T,K], the encoder's scores; `model.crf(scores, word_starts)` is their `Chain`.
        hidden_states, attentions: the encoder's, on `output_hidden_states=True` and `output_attentions=True`.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    scores: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None


class CRFForTokenClassification(transformers.PreTrainedModel):  # type: ignore[misc]
    """An encoder, a linear layer, and a CRF that links the first pieces of neighbouring words."""

    config_class = CRFConfig
    base_model_prefix = "encoder"
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False  # the loss is a mean, which the Trainer must scale when it accumulates gradients
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = True  # the encoder decides
    _keep_in_fp32_modules_strict: ClassVar[list[str]] = ["classifier", "crf"]

    def __init__(self, config: CRFConfig, encoder: nn.Module | None = None) -> None:
        if config.encoder_config is None:
            raise ValueError(
                "the config has no encoder_config: from_pretrained loads what a CRFForTokenClassification saved, "
                "and from_encoder(name, label_names) puts a new head on any other model"
            )
        super().__init__(config if encoder is None else copy.copy(config))
        self.encoder = self._new_encoder() if encoder is None else self._adopted(encoder)
        windows.window_size(self.encoder, config.window)
        self.dropout = nn.Dropout(config.head_dropout)
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        self.classifier = nn.Linear(config.encoder_config.get_text_config().hidden_size, config.num_labels, dtype=dtype)
        constraints = None if config.scheme is None else allowed_transitions(self.label_names, config.scheme)
        kind = CRF if config.head == "crf" else MEMM
        self.crf = (
            Softmax(config.num_labels) if config.head == "softmax" else kind(config.num_labels, constraints=constraints)
        ).to(dtype)
        self.post_init()

    def _new_encoder(self) -> transformers.PreTrainedModel:
        encoder = pretrained.encoder_class(self.config.encoder_config).from_config(self.config.encoder_config)
        if not self.config.encoder_has_pooler:
            encoder.pooler = None
        self.config.encoder_config = encoder.config
        return encoder

    def _adopted(self, encoder: transformers.PreTrainedModel) -> transformers.PreTrainedModel:
        """Make the config describe `encoder`, now and after later changes, and keep its weights from `post_init`."""
        self.config.encoder_config = getattr(encoder, "config", self.config.encoder_config)
        self.config.encoder_has_pooler = getattr(encoder, "pooler", True) is not None
        for module in encoder.modules():
            module._is_hf_initialized = True
        return encoder

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, Transitions):
            module.reset_parameters()
        else:
            super()._init_weights(module)

    def __setattr__(self, name: str, value: Any) -> None:
        # PEFT freezes all but the modules named "classifier" and those listed in its config, which it leaves here
        # just before it reads the list. An adapter that is loaded for inference already lists what it has.
        for adapter in value.values() if name == "peft_config" else ():
            if adapter.task_type == "TOKEN_CLS" and not adapter.inference_mode and self.config.head != "softmax":
                adapter.modules_to_save = list(dict.fromkeys([*(adapter.modules_to_save or ()), "crf"]))
        super().__setattr__(name, value)

    @classmethod
    def from_encoder(
        cls,
        name: str,
        label_names: Sequence[str] | None = None,
        *,
        scheme: str | None = None,
        head: str = "crf",
        head_dropout: float = 0.1,
        window: int | None = None,
        label_smoothing: float = 0.0,
        **options: Any,
    ) -> Self:
        """Put a head on the pretrained model `name`, and return it in eval mode, as `from_pretrained` does.

        If `name` is a trained token classifier, and `label_names` are its labels in any order or None, its classifier
        is kept. See `CRFConfig` for the other arguments; `options` go to `AutoModel.from_pretrained`.
        """
        source = options.get("config")
        if not isinstance(source, transformers.PreTrainedConfig):
            hub = {key: options[key] for key in _HUB_OPTIONS.split() if key in options}
            source = pretrained.read_config(source or name, **hub)
        if source.model_type == CRFConfig.model_type:
            raise ValueError(f"{name!r} already has a CRF head: load it with from_pretrained")
        trained = any(kind.endswith("ForTokenClassification") for kind in source.architectures or ())
        own_names = [source.id2label[number] for number in range(source.num_labels)] if trained else []
        names = _checked_names(own_names if label_names is None else label_names)

        classifier = None
        if sorted(own_names) == sorted(map(str, names)):
            whole = transformers.AutoModelForTokenClassification.from_pretrained(name, **options)
            encoder, classifier = whole.base_model, _linear_head(whole)
        else:
            encoder = pretrained.encoder_class(source).from_pretrained(name, **options)
        labels = {"id2label": dict(enumerate(names)), "label2id": {label: row for row, label in enumerate(names)}}
        model = cls(CRFConfig(encoder.config, head, scheme, head_dropout, window, label_smoothing, **labels), encoder)
        for part in (model.classifier, model.crf):
            part.to(encoder.device)
        if classifier is not None:
            rows = [own_names.index(str(label)) for label in names]
            model.classifier.load_state_dict({key: value[rows] for key, value in classifier.items()})
        model.eval()
        return model

    @property
    def label_names(self) -> list[str]:
        """The labels, by number."""
        return [self.config.id2label[number] for number in range(self.config.num_labels)]

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        labels: Tensor | None = None,
        word_starts: Tensor | None = None,
        **inputs: Any,
    ) -> CRFOutput | tuple[Any, ...]:
        """Score and decode word pieces [B,T], of any length. Further `inputs` go to the encoder.

        The words are the pieces marked in `word_starts` [B,T], which `encode_words` gives; without it, those whose
        `labels` [B,T] are not -100. Padding is never a word.
        """
        if word_starts is None:
            if labels is None:
                raise ValueError(
                    "with no labels, pass word_starts to mark each word's first piece: make the inputs, or the rows "
                    "for Trainer.predict, with encode_words(tokenizer, sentences), or call "
                    f"model.predict(tokenizer, sentences). {_NO_LOSS_FROM_LOGITS}"
                )
            word_starts = labels != IGNORE
        if attention_mask is not None and attention_mask.shape == word_starts.shape:
            word_starts = word_starts.logical_and(attention_mask)
        as_tuple = inputs.pop("return_dict", None) is False
        for option in ("output_hidden_states", "output_attentions"):
            if inputs.get(option) is None and getattr(self.config, option):
                inputs[option] = True
        inputs |= {"input_ids": input_ids, "attention_mask": attention_mask, "token_type_ids": token_type_ids}
        states = windows.encode(self.encoder, windows.window_size(self.encoder, self.config.window), inputs)
        scores = self.classifier(self.dropout(states.last.to(self.classifier.weight.dtype)))

        loss = None
        if labels is not None:
            smoothing = self.config.label_smoothing
            loss = self.crf.loss(scores, labels, word_starts, reduction="token_mean", label_smoothing=smoothing)
        best = self.crf.decode(scores.detach(), word_starts).unsqueeze(-1)
        chosen = (best == torch.arange(self.config.num_labels, device=best.device)) | (best == IGNORE)
        logits = torch.where(chosen, 0.0, -math.inf)
        if self.training and scores.requires_grad:
            self._check_training(logits, labels)
        output = CRFOutput(loss, logits, scores, states.layers, states.attentions)
        return output.to_tuple() if as_tuple else output

    def _check_training(self, logits: Tensor, labels: Tensor | None) -> None:
        if labels is None:
            logits.requires_grad_().register_hook(_refuse_gradient)
        elif hasattr(self, "peft_config") and {weights.requires_grad for weights in self.crf.parameters()} == {False}:
            warnings.warn('this adapter leaves the transitions frozen; give it modules_to_save=["crf"]', stacklevel=2)

    def predict(
        self, tokenizer: PreTrainedTokenizerBase, sentences: Sequence[Sequence[str]], *, batch_size: int = 32
    ) -> list[list[str]]:
        """Return a label for each word of each sentence."""
        names = self.label_names

        def paths(chain: Chain) -> list[list[str]]:
            best = chain.viterbi().cpu().split(chain.layout.offsets.diff().tolist())
            return [[names[label] for label in path.tolist()] for path in best]

        return self._ask(paths, tokenizer, sentences, batch_size)

    def predict_entities(
        self, tokenizer: PreTrainedTokenizerBase, sentences: Sequence[Sequence[str]], *, batch_size: int = 32
    ) -> list[list[Entity]]:
        """Return each sentence's entities, as spans of words, with their probabilities."""
        return self._ask(lambda chain: find_entities(chain, self.label_names), tokenizer, sentences, batch_size)

    @torch.no_grad()
    def _ask(
        self,
        question: Callable[[Chain], Sequence[Answer]],
        tokenizer: PreTrainedTokenizerBase,
        sentences: Sequence[Sequence[str]],
        batch_size: int,
    ) -> list[Answer]:
        """Answer `question` for each sentence from the chain over its words, in batches by length, with dropout off."""
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        splitter = WordSplitter.of(tokenizer)
        pieces = splitter.split(sentences)
        answers: dict[int, Answer] = {}
        modes = {module: module.training for module in self.modules()}
        self.eval()
        try:
            for rows in pieces.by_length(batch_size * _PIECES_A_SENTENCE, batch_size):
                batch = pieces.collate(rows, splitter.padding_id)
                inputs = {key: value.to(self.device) for key, value in model_inputs(tokenizer, batch).items()}
                scores = self(**inputs).scores.flatten(0, 1)[batch.words]
                layout = Layout.from_lengths(batch.offsets.diff()).to(scores.device)
                answers.update(zip(rows.tolist(), question(self.crf(scores, layout))))
        finally:
            for module, training in modes.items():
                module.training = training
        return [answers[row] for row in range(len(pieces))]


def _checked_names(label_names: Sequence[str]) -> list[str]:
    names = list(label_names)
    if isinstance(label_names, str) or not names or len(set(names)) < len(names):
        raise ValueError(
            f"label_names must be a list of different labels, not {label_names!r}; "
            "only a trained token classifier has its own"
        )
    return names


def _linear_head(model: transformers.PreTrainedModel) -> dict[str, Tensor] | None:
    """Return the weights of a token classifier's head, if that is one linear layer."""
    parts = [part for part in model.children() if part is not model.base_model and list(part.parameters())]
    if len(parts) == 1 and isinstance(head := parts[0], nn.Linear):
        return {"bias": torch.zeros(head.out_features), **head.state_dict()}
    warnings.warn(
        f"the head of {type(model).__name__} is more than a linear layer, so it is not kept: train the new one",
        stacklevel=3,
    )
    return None


def _refuse_gradient(gradient: Tensor) -> NoReturn:
    raise RuntimeError(f"`logits` only mark the best path, and have no gradient. {_NO_LOSS_FROM_LOGITS}")
