"""A diagnoser, a model or a controller, attached to a stream of rows."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
