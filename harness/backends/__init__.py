"""The built-in backends, the adapters for vendors' packages, and how any backend is loaded."""
