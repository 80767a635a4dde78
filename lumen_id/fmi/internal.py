"""What other packages may use of this one, besides its public names. Users should not: it changes freely."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__package__, __file__)
