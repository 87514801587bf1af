# Part of every cache key: raise it with any change to what a stage produces.
__version__ = "0.1.0"
