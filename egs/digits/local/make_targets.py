"""Print a text archive of posteriors that labels every frame with the digit that starts its utterance's name."""

import click

from nnet.io.codecs import MATRIX
from nnet.io.tables import read_table


@click.command(help=__doc__)
@click.argument("features")
def main(features):
    for utterance, matrix in read_table(features, MATRIX):
        click.echo(utterance + f" [ {utterance[0]} 1 ]" * len(matrix))


if __name__ == "__main__":
    main()
