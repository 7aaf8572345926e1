"""Raw text with entities at character offsets: its tokens, its scores, its pages, and annotation tools' files.

The names in __init__.pyi load on first use, so that a tagger does not wait for readers and writers that it never calls.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
