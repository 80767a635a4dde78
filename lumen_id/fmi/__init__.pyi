from ._campaign import simulate as simulate
