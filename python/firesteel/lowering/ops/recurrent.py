"""oneDNN's LSTM layer, which eager calls too."""

from ...ir.plan import Argument
from ...runtime.recurrent import lstm_layer_with_workspace
from ..op import Family, Op
from .library import library_call

lowers_any = Family()


@lowers_any("mkldnn_rnn_layer")
def lstm_layer(op: Op, *args: Argument) -> Argument:
    is_trained = args[-1]
    return op.call("library", lstm_layer_with_workspace if is_trained else op.node.target, *args)


lowers_any("mkldnn_rnn_layer_backward")(library_call)
