"""Getting a pretrained encoder and its tokenizer by name, and storing all but their weights as JSON.

This module needs the `huggingface` extra, so import it only when an encoder is asked for.
"""

import json
import os
from pathlib import Path

import torch

try:
    import tokenizers
    import transformers
    from transformers.initialization import no_init_weights
except ImportError as error:
    raise ImportError(
        "a pretrained encoder needs transformers 5, from torchlinear's `huggingface` extra: "
        "pip install 'torchlinear[huggingface]'"
    ) from error

from transformers.models.auto import modeling_auto

from torchlinear.networks.pieces import WordSplitter

# Only these are built from a stored description: other kinds of model may download their parts.
_TEXT_MODELS = {
    *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
}
# Settings whose names end so can name code to fetch and run, or a folder of the machine that saved them.
_NOT_STORED = ("auto_map", "_implementation", "_implementation_internal", "fusion_config", "name_or_path")


def encoder_class(config: transformers.PreTrainedConfig) -> type[transformers.AutoModel]:
    """Return the auto class that builds this model with no head and, for T5 and its relatives, with no decoder."""
    alone = config.model_type in modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES
    return transformers.AutoModelForTextEncoding if alone else transformers.AutoModel  # type: ignore[no-any-return]


def read_config(name: str | os.PathLike[str], **options: object) -> transformers.PreTrainedConfig:
    """Return the configuration of the hub model or folder `name`, or say in one line why there is none."""
    try:
        return transformers.AutoConfig.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        if Path(name).is_dir() and not (Path(name) / "config.json").exists():
            cause = "the folder has no config.json; give one that save_pretrained wrote"
        elif isinstance(error, OSError) and not Path(name).is_dir():
            cause = (
                "it is no folder, and the Hugging Face hub did not give it; check the name (such as "
                "distilbert/distilbert-base-uncased) and the network, and run `hf auth login` if it is private"
            )
        else:
            cause = _first_line(error)
        kind = OSError if isinstance(error, OSError) else ValueError
        raise kind(f"cannot load the encoder {os.fspath(name)!r}: {cause}") from error


def load(name: str | os.PathLike[str]) -> tuple[transformers.PreTrainedModel, WordSplitter]:
    """Return the float32 encoder, in eval mode, and the splitter of a hub model or folder. None of its code is run."""
    config = read_config(name, trust_remote_code=False)
    _check_kind(config.model_type)
    if config.is_encoder_decoder and encoder_class(config) is transformers.AutoModel:
        raise ValueError(f"{config.model_type} has no encoder that loads alone; use a model such as BERT or T5")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # what transformers makes up when files are missing
            raise OSError("it has no tokenizer; save that in the same folder, with tokenizer.save_pretrained")
        encoder = encoder_class(config).from_pretrained(
            name, config=config, dtype=torch.float32, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise OSError(f"cannot load the encoder {os.fspath(name)!r}: {_first_line(error)}") from error
    return encoder, WordSplitter.of(tokenizer)


def describe(encoder: transformers.PreTrainedModel, splitter: WordSplitter) -> str:
    """Return JSON from which `rebuild` makes the same encoder, but for its weights, and the same splitter."""
    description = {
        "config": json.loads(encoder.config.to_json_string(use_diff=False), object_hook=_plain_settings),
        "tokenizer": splitter.tokenizer.to_str(),
        "split_special_tokens": splitter.tokenizer.encode_special_tokens,
        "unknown_id": splitter.unknown_id,
        "padding_id": splitter.padding_id,
    }
    return json.dumps(description, ensure_ascii=False)


def rebuild(description: str) -> tuple[transformers.PreTrainedModel, WordSplitter]:
    """Undo `describe`, with no network. The encoder's weights are uninitialised: load its state dict next."""
    try:
        stored = json.loads(description, object_hook=_plain_settings)
        _check_kind(stored["config"]["model_type"])
        config = transformers.AutoConfig.for_model(**stored["config"])
        with no_init_weights():
            encoder = encoder_class(config).from_config(config, dtype=torch.float32, trust_remote_code=False)
        tokenizer = tokenizers.Tokenizer.from_str(stored["tokenizer"])
        tokenizer.encode_special_tokens = stored["split_special_tokens"]
        splitter = WordSplitter(tokenizer, int(stored["unknown_id"]), int(stored["padding_id"]))
    except Exception as error:  # tokenizers raises nothing narrower
        raise ValueError(f"the stored encoder cannot be rebuilt: {_first_line(error)}") from error
    encoder.tie_weights()
    return encoder.eval(), splitter


def _check_kind(model_type: str) -> None:
    if model_type not in _TEXT_MODELS:
        raise ValueError(
            f"{model_type!r} is not a text encoder that transformers {transformers.__version__} knows; "
            "use a model such as BERT, or upgrade transformers"
        )


def _plain_settings(settings: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in settings.items() if not key.endswith(_NOT_STORED)}


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
