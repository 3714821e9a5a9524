"""Compiling a model's TPU clusters with Google's TPU compiler, without a TPU."""

from graphpass.compilation.compiler import DEFAULT_TIMEOUT, compile_model
from graphpass.compilation.result import Compilation, MaxBatch, Program
from graphpass.compilation.target import target_of

__all__ = ["DEFAULT_TIMEOUT", "Compilation", "MaxBatch", "Program", "compile_model", "target_of"]
