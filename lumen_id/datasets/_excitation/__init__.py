"""Test sequences for identification."""

from lumen_id.datasets._excitation._design import excite

__all__ = ["excite"]
