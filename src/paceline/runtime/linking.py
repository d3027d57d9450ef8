"""Compiling a function only as far as the kernels that call it need.

Numba optimises every function together with all that it calls, and makes machine code of it. A
caller uses none of that work: it copies the LLVM code in, and does it all again. So a function five
calls deep would be compiled five times, and with this compiler it is compiled once.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class LinkOnlyCompiler(Compiler):
    """Numba's pipeline, for a function that Python never calls."""

    def compile_extra(self, func: Any) -> Any:
        self.state.library = _LinkOnlyLibrary(self.state.targetctx.codegen(), func.__qualname__)
        return super().compile_extra(func)


class _LinkOnlyLibrary(JITCodeLibrary):
    """LLVM code for other libraries to copy, which never becomes machine code itself."""

    def _optimize_final_module(self) -> None:
        self._finalized = True
        self._get_module_for_linking()  # Numba keeps this copy, and gives it to the callers
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"  # LLVM emits no code for these
