"""Test embeddings against a prior and classify the deviation.

Names load on first use, so the file readers import without torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
