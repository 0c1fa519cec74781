"""Source-tree stand-in for the package that rosidl generates; it is never installed."""

import pkgutil

__path__ = pkgutil.extend_path(__path__, __name__)
