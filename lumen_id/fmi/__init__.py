"""Someone else's simulator as a plant: campaigns and closed loops on a co-simulation FMU."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
