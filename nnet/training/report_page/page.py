"""One HTML page of a run. It has no scripts, and loads nothing."""

import json
import time

from nnet.model.inspection import drawing
from nnet.model.inspection.layers import layers_of
from nnet.training.fit.plot import HEIGHT, Metric, line_chart, metric_curves
from nnet.training.report_page import markup
from nnet.training.report_page.markup import Markup, element, folded, note, section, table
from nnet.training.report_page.model_sections import (
    activations_section,
    change_section,
    findings_section,
    graph_section,
)
from nnet.training.report_page.records import Records

_CHART_WIDTH = 400  # narrow enough to be read on a phone
_HEAD = Markup(
    '<meta charset="utf-8">\n<meta name="viewport" content="width=device-width, initial-scale=1">\n'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
    f"<style>{markup.STYLE}{drawing.STYLE}</style>\n"
)
_NO_START = "This run did not record the model that it started from. Give that to nnet-report as --model to see "


def report_page(records: Records) -> str:
    start, model = records.start, records.model
    sections, graph = [_curves(records.metrics), _skips(records.metrics)], ""
    if model:
        layers = layers_of(model.network)
        change = section("Parameter change", note(_NO_START + "the change of each layer."))
        if start:
            change = change_section(start, model.network, layers, records.progress.distances)
        sections += [findings_section(model), change, activations_section(model.network)]
        graph = graph_section(model.network, layers)
    else:
        sections.append(section("Model", note(_NO_START + "its parameter change, activations and graph.")))
    options = [(f"--{name}", _spelt(value)) for name, value in records.command.options.items() if value is not None]
    sections.append(section("Command", folded("The options of nnet-fit", table(["Option", "Value"], options))))
    body = element("body", _header(records), element("main", element("div", *sections), element("div", graph)))
    head = element("head", _HEAD, element("title", f"{records.folder}: nnet-report"))
    return f'<!DOCTYPE html>\n<html lang="en">\n{head}\n{body}\n</html>\n'


def _spelt(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _header(records: Records) -> Markup:
    progress, metrics = records.progress, records.metrics
    state, kind = ("Finished", "") if progress.finished else ("Running or interrupted", "warning")
    if records.has_given_up:
        state, kind = "Diverged", "error"
    facts = {"Steps": f"{max([progress.step, *(own['step'] for own in metrics)]):,}"}
    if metrics:
        facts["Epochs"] = f"{round(metrics[-1]['epoch'], 2):g} of {records.command.options.get('num-epochs')}"
    for label, events in (("Training", ("train", "epoch")), ("Validation", ("valid", "final"))):
        latest = next((own for own in reversed(metrics) if own["event"] in events), {})
        for measure in ("objective", "accuracy"):
            for output, value in latest.get(measure, {}).items():
                facts[f"{label} {measure}, {output}"] = "not finite" if value is None else f"{value:.4g}"
    when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(records.updated))
    source = f" The model shown is that of {records.model_file}, after step {progress.step:,}." * bool(records.model)
    return element(
        "header",
        element("h1", records.folder),
        element("p", element("b", f"{state}.", kind=kind), f" Last written at {when}.{source}"),
        element("dl", *(element("div", element("dt", name), element("dd", own)) for name, own in facts.items())),
    )


def _curves(metrics: list[Metric]) -> Markup:
    figures = [
        element(
            "figure",
            element("figcaption", title[0].upper() + title[1:]),
            Markup(
                f'<svg class="chart" role="img" aria-label="{drawing.as_text(title)}" '
                f'viewBox="0 0 {_CHART_WIDTH} {HEIGHT}">{line_chart("", "epoch", curves, _CHART_WIDTH)}</svg>'
            ),
        )
        for title, curves in metric_curves(metrics).items()
        if any(curves.values())
    ]
    return section("Objectives", element("div", *figures, kind="charts") if figures else note("None is recorded yet."))


def _skips(metrics: list[Metric]) -> str:
    skips = [element("li", f"Step {own['step']}: {own.get('reason')}") for own in metrics if own["event"] == "skip"]
    return section("Divergence", folded(f"Steps skipped: {len(skips)}", element("ul", *skips))) if skips else ""
