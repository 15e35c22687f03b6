"""The loop, without the command line."""

from contextlib import closing

import pytest

from nnet.data.examples import EXAMPLE
from nnet.data.merging import SizeRule
from nnet.data.store import ExampleStore
from nnet.data.stored_epochs import StoredEpochs
from nnet.model.files import read_model
from nnet.training.fit.folder import Command, RunFolder
from nnet.training.fit.run import FitOptions, Run, Task
from tests.every_backend import BACKENDS, make_backend
from tests.random_data import parameters_of, relative_error
from tests.training.fit.runs import metrics_of, write_inputs


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "reference"])
def test_a_run_agrees_with_the_reference_and_leaves_its_task_alone(tmp_path, backend):
    path, egs = write_inputs(tmp_path, count=8)
    model, options = read_model(str(path)), FitOptions(num_epochs=2, dropout_schedule="0.1,0.3")
    store, names = ExampleStore([egs], EXAMPLE, str(tmp_path)), ("reference", backend)
    with closing(StoredEpochs("egs", store, SizeRule("4"), ["output"], shuffle=True, shifts=False)) as data:
        for name in names:
            statuses = []
            with closing(RunFolder(str(tmp_path / name))) as folder:
                task = Task(model, data, data, options=options)
                Run(task, Command({}, {}), folder, make_backend(name)).complete(statuses.append)
            assert [status[:3] for status in statuses] == [(1, 4, 1), (2, 4, 1), (3, 4, 2), (4, 4, 2)]
    assert (parameters_of(model.network) == parameters_of(path)).all()
    assert (
        relative_error(*(parameters_of(tmp_path / name / "final.raw") - parameters_of(path) for name in names)) < 1e-3
    )
    expected, actual = (metrics_of(tmp_path / name, "final")[0]["objective"] for name in names)
    assert actual == pytest.approx(expected, 1e-4)
