"""The kernel compiler: one tracer, one form of program, and a code generator for each target."""
