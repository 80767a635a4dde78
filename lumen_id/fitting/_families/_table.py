"""The tables of the candidates that race, in the order of their turns: the cheap ones first."""

from lumen_id.fitting._families._arx import ARX, UNSTABLE
from lumen_id.fitting._families._narx import NARX
from lumen_id.fitting._networks._auxiliary import AUXILIARY
from lumen_id.fitting._networks._committee import with_committee
from lumen_id.fitting._networks._linear import linear_models
from lumen_id.fitting._networks._nonlinear import network_starts, refit_networks, train_networks
from lumen_id.fitting._networks._process import PROCESS
from lumen_id.fitting._search._search import CandidateKind, as_given

LINEAR = [
    PROCESS,
    CandidateKind(lambda search: search.once(linear_models), as_given, refit_networks, network=True),
    ARX,
    UNSTABLE,
]
NONLINEAR = [CandidateKind(network_starts, train_networks, with_committee, network=True), AUXILIARY]
EVERY_KIND = [*LINEAR, *NONLINEAR, NARX]
