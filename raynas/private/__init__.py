"""Every use of another library's private names, in one module for each library.

When a new release of torch or Ray breaks raynas, look here first.
"""
