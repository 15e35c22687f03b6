"""nnet-report."""

import logging

from nnet.cli.program import argument, option, program

logger = logging.getLogger(__name__)


@program("nnet-report exp/tdnn", "nnet-report exp/tdnn - >tdnn.html")
@option("model", "", "The model that the run started from, if its folder has no record of it.")
@argument("dir")
@argument("page-out", optional=True)
def command(model: str, dir: str, page_out: str | None) -> None:
    """Make one self-contained HTML page of a run of nnet-fit, by default DIR/report.html.

    The run may be finished, running or interrupted.
    """
    from nnet.io.files import open_output
    from nnet.training.report_page.page import report_page
    from nnet.training.report_page.records import path_in, read_records

    page, page_out = report_page(read_records(dir, model)), page_out or path_in(dir, "report.html")
    with open_output(page_out) as stream:
        stream.write(page.encode("utf-8", "backslashreplace"))
    logger.info("Wrote the page to %s", page_out)
