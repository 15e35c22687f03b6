"""Every component's examples export, or are refused by name."""

import pytest

from nnet.components.registry import COMPONENT_TYPES
from nnet.errors import NnetError
from nnet.export.framing import Frames
from nnet.export.model import build_model
from nnet.export.runtime import check_model
from nnet.inference.forward import InferenceOptions
from tests.components.test_registry import config_of
from tests.export.comparison import TOLERANCE
from tests.random_data import network_of


@pytest.mark.parametrize("kind", sorted(COMPONENT_TYPES))
def test_examples(kind):
    framing = Frames(network_of(config_of(kind), statistics=True), InferenceOptions(), None)
    if any(reader.memory for reader in framing.graph.readers.values()):
        with pytest.raises(NnetError, match="node 'tested0': it reads a whole sequence"):
            build_model(framing)
    else:
        assert check_model(build_model(framing), framing) < TOLERANCE
