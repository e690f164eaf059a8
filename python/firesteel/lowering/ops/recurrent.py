"""An LSTM layer: oneDNN's, which eager calls too, or firesteel's own loop for a small one."""

from ..._compat.ops.lstm_steps import lstm_steps, lstm_steps_backward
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

for _function in (lstm_steps, lstm_steps_backward):
    lowers_any(f"firesteel::{_function.__name__}")(
        lambda op, *args, function=_function: op.call("library", function, *args)
    )
