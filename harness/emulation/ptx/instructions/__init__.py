"""What each instruction does. The operands' names are those of NVIDIA's PTX manual.

`arithmetic`, `conversions` and `across_lanes` give formulas. The others pick a handler of the
core's, and list its operands in the order of its struct's fields.
"""
