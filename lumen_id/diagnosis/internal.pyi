from ._capability._capability import CAPABILITY_FORMAT as CAPABILITY_FORMAT
from ._diagnoser._design import DIAGNOSER_FORMAT as DIAGNOSER_FORMAT
from ._gaps import SLOWEST as SLOWEST
from ._labels import SEPARATOR as SEPARATOR
from ._monitor._in_loop import LoopMonitor as LoopMonitor
from ._offline._diagnose import diagnosing as diagnosing
from ._offline._diagnose import workers_for as workers_for
from ._offline._diagnoser import as_diagnoser as as_diagnoser
