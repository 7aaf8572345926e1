"""The options of the label code that a new model takes from its training data, where the user left them open."""

from torchlinear.pipeline.dataset import ChunkStream
from torchlinear.pipeline.kinds import kind_of
from torchlinear.store.options import Options
from torchlinear.text import schemes
from torchlinear.text.documents.alignment import outermost
from torchlinear.text.examples import SEPARATOR
from torchlinear.text.labels import layers
from torchlinear.text.labels.nested import MARGIN, MAX_COSTLY_STATES
from torchlinear.training.solvers.base import Solver

# Documents are searched for nested entities in about their first million tokens, which must be in memory together.
_DOCUMENT_CHUNKS = 32


def with_label_code(options: Options, stream: ChunkStream, solver: Solver | None, *, paired: bool) -> Options:
    """The options, with the choices made. `paired` says that some features also see the previous label."""
    if not options.sequences:
        return _with_label_type(options, stream)
    is_open = options.nested is None and options.scheme is None and not options.tag_dictionary
    if "nested" in kind_of(options).defaults and is_open and _is_nested(options, stream):
        options = options.replace(nested=True, constraints=True)
    options = _for_nesting(options, solver, paired) if options.nested else _with_scheme(options, stream)
    if options.margin and not (options.nested and options.label_parts):
        raise ValueError("margin is for a nested model whose labels have parts, and this is not one; leave it out")
    if options.label_parts and not options.nested and _has_documents(stream):
        raise ValueError("the entities of documents have parts only in a nested model; add nested=True")
    # What is off is not stored, so that a plain model stays in format 1.
    return options.replace(**{name: options.settings[name] or None for name in ("nested", "label_parts", "margin")})


def _for_nesting(options: Options, solver: Solver | None, paired: bool) -> Options:
    own = kind_of(options).defaults
    if options.max_states is None and (paired or options.order > 1):
        options = options.replace(max_states=MAX_COSTLY_STATES)
    # Solvers that work on the features themselves need a score for each state.
    if "label_parts" in own and options.label_parts is None and not paired and (solver is None or solver.calls_loss):
        options = options.replace(label_parts=True)
    if "margin" in own and options.margin is None and options.label_parts and not options.trains_network:
        options = options.replace(margin=MARGIN)
    return options


def _with_label_type(options: Options, stream: ChunkStream) -> Options:
    """Note the type of a classifier's labels."""
    first = next((chunk.examples[0].label for chunk in stream.first(1)), "")
    if options.joint_features is not None and not isinstance(first, str):
        raise TypeError(f"joint_features are given each label as a string, so convert {first!r} with str()")
    return options.replace(label_type=None if isinstance(first, str) else type(first).__name__)


def _has_documents(stream: ChunkStream) -> bool:
    return any(example.spans is not None for chunk in stream.first(1) for example in chunk.examples)


def _is_nested(options: Options, stream: ChunkStream) -> bool:
    if _has_documents(stream):
        sentences = (example.spans or () for chunk in stream.first(_DOCUMENT_CHUNKS) for example in chunk.examples)
        return any(len(outermost(spans)) < len(spans) for spans in sentences)
    labels = [label for chunk in stream.first(1) for example in chunk.examples for label in (*example.label, "O")]
    if SEPARATOR not in "".join(labels) or not stream.has_words():
        return False
    if options.scheme_for_words and not options.label_parts:
        return layers.has_span_labels(labels)
    # With features of the user's choice, a label such as B-NP|B-PER stays one label.
    return layers.are_layers(layers.layers_of(labels))


def _with_scheme(options: Options, stream: ChunkStream) -> Options:
    """Take up `scheme_for_words` if the data opens with words that have BIO labels."""
    if options.scheme_for_words is None or options.label_parts or not stream.has_words():
        return options
    labels = [example.label for chunk in stream.first(1) for example in chunk.examples]
    if schemes.detect(labels) == "bio":
        return options.replace(scheme=options.scheme_for_words, constraints=True)
    return options
