"""A transformers model for token classification with a CRF head, over any encoder. Needs the `huggingface` extra.

Importing this tells transformers' auto classes and its pipeline about the model, and its collator about `word_starts`.
"""

try:
    import transformers
except ImportError as error:
    raise ImportError(
        "torchlinear.huggingface needs transformers: install torchlinear's `huggingface` extra"
    ) from error

from torchlinear.huggingface.config import CRFConfig
from torchlinear.huggingface.model import CRFForTokenClassification, CRFOutput
from torchlinear.huggingface.pipeline import register_pipeline
from torchlinear.huggingface.words import encode_words, teach_collator

__all__ = ["CRFConfig", "CRFForTokenClassification", "CRFOutput", "encode_words"]

transformers.AutoConfig.register(CRFConfig.model_type, CRFConfig, exist_ok=True)
transformers.AutoModelForTokenClassification.register(CRFConfig, CRFForTokenClassification, exist_ok=True)
register_pipeline()
teach_collator()
