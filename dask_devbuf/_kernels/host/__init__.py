"""The host's code generator. It writes kernels as vector code in LLVM IR."""
