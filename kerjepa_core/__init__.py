"""Kernel discrepancies for self-supervised learning (KerJEPA, arXiv 2512.19605).

The public names are listed in ``__init__.pyi`` and load on first use, so the command
line starts without torch and the losses without timm or plotting.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
