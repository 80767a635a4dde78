from ._filter import Filter as Filter
from ._filter import Jump as Jump
from ._filter import Trace as Trace
from ._noise import Noise as Noise
from ._noise import default_noise as default_noise
from ._track import track as track
