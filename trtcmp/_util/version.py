# Part of every cache key. Raising it makes every stored stage stale, and rebuilds every variant.
__version__ = "0.1.0"
