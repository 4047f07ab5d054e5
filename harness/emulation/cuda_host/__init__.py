"""Run a CUDA library's own host code with no driver. Start reading at `library`.

The library is loaded against a stand-in for the CUDA runtime, which sends each launch to the PTX
interpreter. Host tensors pass for the device's.
"""
