"""The stages from an observation and a query to a `Result`. `runner` assembles and runs them.

No module here imports torch at import time.
"""
