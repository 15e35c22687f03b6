"""nnet-get-egs-simple"""

from contextlib import ExitStack

from nnet.cli.program import argument, program, progress
from nnet.errors import NnetError


@program(
    "nnet-get-egs-simple input=scp:images.scp \\\n"
    "output='ark:ali-to-post ark:labels.txt ark:- | post-to-smat --dim=10 ark:- ark:- |' ark:train.egs"
)
@argument("named-rspecifier", many=True)
@argument("egs-wspecifier")
def command(named_rspecifier: tuple[str, ...], egs_wspecifier: str) -> None:
    """Make one example for each key from whole matrices, as for image classification.

    Each table is given as NAME=RSPECIFIER, where NAME is an input or output of the network. Its matrices may be plain,
    compressed or sparse, and stay so; their rows get t = 0, 1, 2 and so on. The first table gives the order, and a key
    that another table lacks is skipped with a warning.
    """
    from nnet.data.pairing import ANY_MATRIX, paired
    from nnet.data.records import record_codec
    from nnet.io.tables import RandomAccessTable, TableWriter, read_table

    (name, first), *rest = _parse_tables(named_rspecifier).items()
    with ExitStack() as stack:
        writer = stack.enter_context(TableWriter(egs_wspecifier, record_codec()))
        others = {other: stack.enter_context(RandomAccessTable(rspecifier, ANY_MATRIX)) for other, rspecifier in rest}
        for key, record in paired(name, progress(read_table(first, ANY_MATRIX), "examples"), others):
            writer.write(key, record)


def _parse_tables(arguments: tuple[str, ...]) -> dict[str, str]:
    tables = {}
    for word in arguments:
        name, equals, rspecifier = word.partition("=")
        if not equals or name.split() != [name] or ":" in name:
            raise NnetError(f"'{word}' is not of the form NAME=RSPECIFIER, such as input=scp:images.scp")
        if name in tables:
            raise NnetError(f"two tables are named '{name}'")
        tables[name] = rspecifier
    return tables
