"""The private names of other libraries, a file for each library.

A hook that a subclass overrides, such as ``_step``, stays with that subclass.
"""
