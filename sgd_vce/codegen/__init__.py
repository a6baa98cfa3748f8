"""Write any jaxpr as CUDA C, and launch it with one or more threads for each entry of a batch.

`launch.per_thread` is the way in. It traces a function into a `program.Program`, whose text comes
from `writer`. That walks the trace with the rules in `primitives`, `arrays` and `wide`, which work
on the types in `values` and `lanes`. When JAX lowers the call, `compilers` turns the text into
something to launch.
"""
