"""Raw text with entities at character offsets: its tokens, its scores, its pages, and annotation tools' files."""

from torchlinear.text.documents.document import Document
from torchlinear.text.documents.reading import read_documents
from torchlinear.text.documents.writing import write_documents

__all__ = ["Document", "read_documents", "write_documents"]
