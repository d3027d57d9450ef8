"""Seeding `np_random` inside a kernel, so that one call can play many episodes of an evaluation.

NumPy takes longer to seed a generator than a kernel takes to play a short episode, and offers no
way to do it without Python. So its arithmetic, which NumPy promises to keep, is repeated here.
"""

import ctypes
from collections.abc import Callable
from itertools import permutations
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_I32, _I64, _I128 = (ir.IntType(bits) for bits in (32, 64, 128))
# The constants of NumPy's SeedSequence: its two hashes as (start, factor), and its mixing factors.
_HASH_IN, _HASH_OUT = (0x43B0D7E5, 0x931E8875), (0x8B51F9DD, 0x58F38DED)
_MIX_OLD, _MIX_NEW = 0xCA01F9DD, 0x4973F715
_PCG_FACTOR = 0x2360ED051FC65DA44385DF649FCCF645


def locate_state(bits: np.random.BitGenerator) -> tuple[int, int]:
    """The first two arguments of `seed_pcg64`: the address of a PCG64's C struct, and which of two
    words holds the high half of a 128-bit number, as that depends on the C compiler."""
    address = bits.ctypes.state_address
    words = ctypes.POINTER(ctypes.c_uint64).from_address(address)[:2]
    return address, words.index(bits.state["state"]["state"] >> 64)


@intrinsic
def seed_pcg64(_: Any, address: Any, high_word: Any, seed: Any) -> Any:
    """In compiled code: give a PCG64 the state that `np.random.PCG64(seed)` has."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, high_word, seed = arguments
        start, sequence = _two_numbers_from(builder, seed)
        increment = builder.or_(builder.shl(sequence, _I128(1)), _I128(1))
        state = builder.mul(builder.add(start, increment), _I128(_PCG_FACTOR))
        state = builder.add(state, increment)
        # The struct holds a pointer to those two numbers, and then any spare half of a draw.
        struct = builder.inttoptr(address, _I64.as_pointer())
        words = builder.inttoptr(builder.load(struct), _I64.as_pointer())
        builder.store(_I64(0), builder.gep(struct, [_I64(1)]))
        for first, number in ((0, state), (2, increment)):
            high = builder.add(_I64(first), high_word)
            for place, shift in ((high, 64), (builder.xor(high, _I64(1)), 0)):
                half = builder.trunc(builder.lshr(number, _I128(shift)), _I64)
                builder.store(half, builder.gep(words, [place]))

    return types.void(types.int64, types.int64, types.int64), generate


def _two_numbers_from(builder: Any, seed: Any) -> list[Any]:
    """Emit `SeedSequence(seed).generate_state(4, np.uint64)`, joined into two 128-bit numbers."""
    hash_in, hash_out = _hasher(builder, *_HASH_IN), _hasher(builder, *_HASH_OUT)
    halves = [builder.trunc(half, _I32) for half in (seed, builder.lshr(seed, _I64(32)))]
    pool = [hash_in(word) for word in (*halves, _I32(0), _I32(0))]
    for source, target in permutations(range(4), 2):
        old = builder.mul(pool[target], _I32(_MIX_OLD))
        new = builder.mul(hash_in(pool[source]), _I32(_MIX_NEW))
        pool[target] = _folded(builder, builder.sub(old, new))
    numbers = []
    for _ in range(2):
        number = _I128(0)
        for word, shift in zip(pool, (64, 96, 0, 32), strict=True):
            part = builder.shl(builder.zext(hash_out(word), _I128), _I128(shift))
            number = builder.or_(number, part)
        numbers.append(number)
    return numbers


def _hasher(builder: Any, key: int, factor: int) -> Callable[[Any], Any]:
    """A function that emits the hash of a 32-bit word. Its key changes with every use."""

    def emit(word: Any) -> Any:
        nonlocal key
        word = builder.xor(word, _I32(key))
        key = key * factor % 2**32
        return _folded(builder, builder.mul(word, _I32(key)))

    return emit


def _folded(builder: Any, word: Any) -> Any:
    return builder.xor(word, builder.lshr(word, _I32(16)))
