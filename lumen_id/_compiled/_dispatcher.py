"""A compiled function, which is built in one way for Python and in another for compiled callers.

numba gives every function two wrappers, optimises it and generates its machine code, and repeats the last two
steps within each caller, at every depth. Here a function that compiled code calls is only translated to LLVM's
intermediate form. It is optimised once, as a part of the function that Python calls.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from numba.core import compiler, typing
from numba.core.caching import CompileResultCacheImpl
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from lumen_id._compiled._cache import ContentCache, LazyCache


@contextmanager
def compiling() -> Iterator[None]:
    """Hold numba's lock, and pause the garbage collector, which would take a sixth of the compiler's time."""
    with global_compiler_lock:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


class _Unloaded(JITCodeLibrary):
    """Code that is only ever linked into other code."""

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True


class _Unoptimised(_Unloaded):
    def _optimize_final_module(self) -> None:
        pass


class _Part(NamedTuple):
    """A function for one signature, as its compiled callers take it. The names are those of numba's results."""

    signature: Any
    fndesc: Any
    library: _Unloaded
    lifted: tuple[()] = ()

    @property
    def codegen(self) -> Any:
        return self.library.codegen


class _StoredPart(CompileResultCacheImpl):
    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return f"{super().get_filename_base(fullname, abiflags)}.part"

    def reduce(self, part: _Part) -> tuple[Any, Any, bytes]:
        part.fndesc.typemap = part.fndesc.calltypes = None  # they cannot be pickled, and have served
        return part.signature, part.fndesc, part.library._get_module_for_linking().as_bitcode()

    def rebuild(self, target_context: Any, payload: tuple[Any, Any, bytes]) -> _Part:
        signature, fndesc, bitcode = payload
        library = _Unloaded(target_context.codegen(), fndesc.qualname)
        library._final_module = llvm.parse_bitcode(bitcode)
        library._finalize_final_module()
        return _Part(signature, fndesc, library)


class _PartCache(ContentCache):
    _impl_class = _StoredPart


class Dispatcher(CPUDispatcher):
    """What ``numba.njit`` returns, with a cache on disk, and with parts for its compiled callers."""

    _library: type[_Unloaded] = _Unoptimised

    def __init__(
        self, function: Callable[..., Any], local_types: dict[str, Any], options: dict[str, Any]
    ) -> None:
        super().__init__(function, local_types, options | {"nopython": True, "no_cfunc_wrapper": True})
        self._cache, self._part_cache = LazyCache(function), LazyCache(function, _PartCache)
        self._parts: dict[tuple[Any, ...], _Part] = {}

    def compile(self, sig: Any) -> Any:
        with compiling():
            return super().compile(sig)

    def get_call_template(self, args: Any, kws: Any) -> tuple[Any, Any, Any, dict[str, Any]]:
        """numba asks this to type a call."""
        parameters, kinds = self.fold_argument_types(args, kws)
        if kinds not in self._parts:
            part = self._part_cache.load_overload(kinds, self.targetctx) or self._translate(kinds)
            self.targetctx.insert_user_function(part.fndesc, part.fndesc, [part.library])
            self._parts[kinds] = part
        template = typing.make_concrete_template(self.__name__, self.__name__, [self._parts[kinds].signature])
        return template, parameters, kinds, {}

    def get_overload(self, sig: Any) -> Any:
        """numba asks this for the key under which it finds the code of a call that it has typed."""
        return self._parts[tuple(sig)].fndesc

    def _translate(self, kinds: tuple[Any, ...]) -> _Part:
        flags = self.targetdescr.options.parse_as_flags(compiler.Flags(), self.targetoptions)
        flags.no_compile = flags.no_cpython_wrapper = True
        library = self._library(self.targetctx.codegen(), self.__qualname__)
        result = compiler.compile_extra(
            self.typingctx, self.targetctx, self.py_func, kinds, None, flags, self.locals, library
        )
        part = _Part(result.signature, result.fndesc, library)
        self._part_cache.save_overload(kinds, part)
        return part


class OptimisingDispatcher(Dispatcher):
    """Its parts are optimised by themselves, and again within their callers."""

    _library = _Unloaded
