"""The settings of the transformers head."""

import copy
from typing import Any, ClassVar

import transformers


class CRFConfig(transformers.PreTrainedConfig):  # type: ignore[misc]
    """The settings of a `CRFForTokenClassification`, saved in its config.json.

    Args:
        encoder_config: the encoder's own configuration, which is copied.
        head: "crf", "memm", or "softmax" as a baseline, which ignores `scheme`.
        scheme: a tagging scheme such as "bio", whose illegal transitions between the labels of `id2label` are
            forbidden; or None.
        head_dropout: the dropout between the encoder and the scores.
        window: the most pieces that the encoder sees at once; by default, its limit.
        label_smoothing: that of the head's `loss`.
    """

    model_type = "torchlinear-crf"
    sub_configs: ClassVar[dict[str, Any]] = {"encoder_config": transformers.AutoConfig}
    has_no_defaults_at_init = True
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["scores", "hidden_states", "attentions"]
    window = None
    label_smoothing = 0.0
    encoder_has_pooler = True  # False for an encoder that came from a token classifier

    def __init__(
        self,
        encoder_config: Any = None,
        head: str = "crf",
        scheme: str | None = None,
        head_dropout: float = 0.1,
        window: int | None = None,
        label_smoothing: float = 0.0,
        **options: Any,
    ) -> None:
        if head not in ("crf", "memm", "softmax"):
            raise ValueError(f"head must be 'crf', 'memm' or 'softmax', not {head!r}")
        if isinstance(encoder_config, dict):
            encoder_config = transformers.AutoConfig.for_model(**encoder_config)
        self.encoder_config = copy.deepcopy(encoder_config)
        self.head, self.scheme, self.head_dropout, self.window = head, scheme, head_dropout, window
        self.label_smoothing = label_smoothing
        if encoder_config is None:
            options.pop("vocab_size", None)
        elif options.get("attn_implementation") is None:
            # The base class hands its own choice down, and an encoder left with none builds no padding mask.
            options["attn_implementation"] = encoder_config._attn_implementation
        super().__init__(**options)

    @property
    def vocab_size(self) -> int:
        """The encoder's number of pieces, which `resize_token_embeddings` sets here."""
        return int(self.encoder_config.get_text_config().vocab_size)

    @vocab_size.setter
    def vocab_size(self, size: int) -> None:
        self.encoder_config.get_text_config().vocab_size = size
