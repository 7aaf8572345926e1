"""A pretrained transformer, fine-tuned as a tagger. The head links the first pieces of neighbouring words."""

from recipes import neural


def main(arguments: list[str] | None = None) -> None:
    flags = neural.parser(__doc__, "transformer", "wnut17")
    flags.add_argument("--encoder", default="distilbert/distilbert-base-uncased", help="a model's name or folder")
    options = flags.parse_args(arguments)
    neural.compare_heads(options, encoder=options.encoder)


if __name__ == "__main__":
    main()
