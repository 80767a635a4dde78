from ._diagnoser._diagnoser import as_diagnoser as as_diagnoser
from ._gaps import SLOWEST as SLOWEST
from ._labels import SEPARATOR as SEPARATOR
from ._labels import UNKNOWN as UNKNOWN
from ._offline._diagnose import diagnosing as diagnosing
from ._offline._diagnose import workers_for as workers_for
