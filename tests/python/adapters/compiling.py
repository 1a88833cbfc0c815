"""What torch.compile must do with a function."""

import pytest
import torch


def assert_compiles(function, *tensors, **settings):
    """In one graph, to the same results and the same writes as it has when run directly."""
    copies = [tensor.clone() for tensor in tensors]
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", **settings)
    torch.testing.assert_close((compiled(*copies), copies), (function(*tensors), list(tensors)), rtol=0, atol=0)
    return compiled


def assert_refused_in_one_graph(function, *tensors, message):
    """PyTorch 2.6 tells that the traced code raised an exception, but hides its message."""
    with pytest.raises(Exception, match=message if torch.__version__ >= "2.7" else "^Observed exception"):
        torch.compile(function, fullgraph=True, backend="eager")(*tensors)
