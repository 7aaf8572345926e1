"""A BiLSTM tagger with a convolution over each word's characters (Ma and Hovy 2016), with no pretrained vectors."""

from recipes import neural


def main(arguments: list[str] | None = None) -> None:
    options = neural.parser(__doc__, "bilstm", "ud-english-ewt").parse_args(arguments)
    neural.compare_heads(options, encoder="bilstm")


if __name__ == "__main__":
    main()
