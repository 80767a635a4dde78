"""System identification and fault diagnosis: from test logs to models, health estimates and fault flags."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
