"""--portable: float32 arithmetic that gives the same bits on every machine. docs/scaling.md has the method.

mode.py sends each of torch's operations to its rule, lets it pass if exact.py lists it, or refuses it.

A rule may only use what IEEE 754 leaves no freedom in: one +, -, * or / at a time, conversions, comparisons,
and integer operations. It may not use torch's sum, exp or add(alpha=), for instance, whose results depend on the
thread count, the instruction set or the library. Rules run with the mode off, so they call each other by name.

Stored runs depend on every bit of these rules. A change of any result needs a new PORTABLE_VERSION in
config/flags.py, with the old rule kept for old runs. A rule for an operation that was refused needs none.
"""
