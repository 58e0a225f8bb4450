"""Custom ops and ATen fallbacks: the layouts that they are handed, and hand back."""
