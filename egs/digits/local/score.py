"""Give each utterance the digit whose log-posteriors have the highest sum, and print the percentage that is right."""

import click

from nnet.io.codecs import MATRIX
from nnet.io.tables import read_table


@click.command(help=__doc__)
@click.argument("log_posteriors")
def main(log_posteriors):
    right = [matrix.sum(axis=0).argmax() == int(name[0]) for name, matrix in read_table(log_posteriors, MATRIX)]
    click.echo(f"{sum(right)} of {len(right)} test utterances are right")
    click.echo(f"accuracy={100 * sum(right) / len(right):.1f}")


if __name__ == "__main__":
    main()
