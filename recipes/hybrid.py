"""Sparse template features and a BiLSTM, summed into one model's scores and trained together."""

from recipes import neural


def main(arguments: list[str] | None = None) -> None:
    options = neural.parser(__doc__, "hybrid", "conll2002").parse_args(arguments)
    neural.compare_heads(options, encoder="bilstm", features="auto", min_count=2)


if __name__ == "__main__":
    main()
