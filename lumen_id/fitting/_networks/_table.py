"""The table of the candidates that compete in a fit of a network family."""

from lumen_id.fitting._networks import _rules as rules
from lumen_id.fitting._networks._committee import committee, small_networks
from lumen_id.fitting._networks._linear import linear_models
from lumen_id.fitting._networks._nonlinear import finish, grow, network_starts, train_networks
from lumen_id.fitting._search._search import CandidateKind, Search


def _single(search: Search) -> bool:
    return search.family != "linear" and not _committee(search)


def _committee(search: Search) -> bool:
    return search.family != "linear" and rules.takes_committee(search, search.once(linear_models)[0])


CANDIDATES = [
    CandidateKind(lambda s: s.once(linear_models)[:1], grow, finish, applies=lambda s: s.family == "linear"),
    CandidateKind(network_starts, train_networks, finish, applies=_single),
    CandidateKind(small_networks, finish=committee, applies=_committee),
]
