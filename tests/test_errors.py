"""How an error's message is put together."""

import pickle

from treadle.errors import ModelError


def test_the_cause_and_the_remedy_are_indented_lines_in_any_process():
    error = ModelError("cannot read a.onnx", "It is empty.", "Export it again.")
    for each in (error, pickle.loads(pickle.dumps(error))):
        assert type(each) is ModelError
        assert str(each) == "cannot read a.onnx\n  It is empty.\n  Export it again."
