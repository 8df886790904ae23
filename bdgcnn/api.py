"""The commands as functions. Each has the arguments and the docstring of the command's `prepare`."""

from bdgcnn.commands import compare as _compare
from bdgcnn.commands import error_bars as _error_bars
from bdgcnn.commands import evaluate as _evaluate
from bdgcnn.commands import explain as _explain
from bdgcnn.commands import export as _export
from bdgcnn.commands import fractions as _fractions
from bdgcnn.commands import join as _join
from bdgcnn.commands import predict as _predict
from bdgcnn.commands import recalibrate as _recalibrate
from bdgcnn.commands import select as _select
from bdgcnn.commands import stress as _stress
from bdgcnn.commands import train as _train
from bdgcnn.plan import as_function, as_json_function

train = as_function(_train.prepare)
predict = as_function(_predict.prepare)
recalibrate = as_function(_recalibrate.prepare)
join = as_function(_join.prepare)
select = as_function(_select.prepare)
export = as_function(_export.prepare)
evaluate = as_json_function(_evaluate.prepare)
fractions = as_json_function(_fractions.prepare)
stress = as_json_function(_stress.prepare)
compare = as_json_function(_compare.prepare)
error_bars = as_json_function(_error_bars.prepare)
explain = as_json_function(_explain.prepare)
