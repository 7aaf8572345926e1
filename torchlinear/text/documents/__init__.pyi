from .document import Document as Document
from .reading import read_documents as read_documents
from .writing import write_documents as write_documents
