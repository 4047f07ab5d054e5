"""An interpreter of PTX, the assembly that Triton and nvcc make. Start reading at `launch`.

Python reads a kernel (`syntax`, `inlining`) and decodes each instruction (`instructions/`) into a
handler and its operands. The core, in C++, runs the warps and checks every access (`core/`). An
arithmetic instruction's handler is made from one line of C, when a kernel first uses it (`lanes`).
"""
