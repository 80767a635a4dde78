"""The table of the candidates that compete in a fit of a network family."""

from lumen_id.fitting._networks import _rules as rules
from lumen_id.fitting._networks._committee import committee, small_networks
from lumen_id.fitting._networks._linear import linear_models
from lumen_id.fitting._networks._nonlinear import finish, grow, network_starts, train_networks
from lumen_id.fitting._search._search import Method, Search


def _linear(search: Search) -> bool:
    return search.family == "linear"


def _short(search: Search) -> bool:
    return rules.takes_committee(search, search.once(linear_models)[0])


METHODS = [
    Method(lambda search: search.once(linear_models)[:1], grow, finish, applies=_linear),
    Method(network_starts, train_networks, finish, applies=lambda s: not _linear(s) and not _short(s)),
    Method(small_networks, finish=committee, applies=lambda s: not _linear(s) and _short(s)),
]
