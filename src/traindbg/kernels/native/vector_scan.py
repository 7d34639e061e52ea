"""The inner loop, as vector IR that names no instruction set: LLVM's own vectorizer does not find this form.

Extremes and zeros are taken from the bits as integers, so they are exact even when the CPU flushes subnormals.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from traindbg.kernels.native.formats import FORMATS, FloatFormat
from traindbg.kernels.native.linker import host_features

# Elements an iteration. The same on every CPU, so that sums are added in the same order.
LANES = 16
# A lane adds this many values in float32 before they move to float64, which bounds the rounding error.
_BLOCK_ITERATIONS = 128
# The loop is too busy for the CPU's own prefetcher to keep up with main memory.
_PREFETCH_ITERATIONS = 32

_WORD = ir.IntType(64)
_DOUBLE = ir.DoubleType()
# nan, pos_inf, neg_inf, zeros, the lowest and highest key, and the sums of x, |x| and x².
_RESULT = types.Tuple([types.int64] * 6 + [types.float64] * 3)


def _register_bits() -> int:
    features = host_features().split(",")
    return 512 if "+avx512bw" in features else 256 if "+avx2" in features else 128


def _splat(vector: Any, value: float) -> Any:
    return ir.Constant(vector, [value] * vector.count)


def _indices(start: int, count: int) -> Any:
    return ir.Constant(ir.VectorType(ir.IntType(32), count), list(range(start, start + count)))


class _Scan:
    """Emits the loop for one format."""

    def __init__(self, builder: Any, format: FloatFormat, skip_non_finite: bool, shift: Any) -> None:
        self.builder = builder
        self.format = format
        self.skip_non_finite = skip_non_finite
        self.shift = shift
        self.sign = 1 << (format.bits - 1)
        self.infinity = self.sign - (1 << format.fraction_bits)
        # Integer accumulators are one register wide, and sums 64 bytes: wider ones would spill on AVX2.
        self.bits = ir.VectorType(ir.IntType(format.bits), min(LANES, _register_bits() // format.bits))
        self.reals = ir.VectorType(_DOUBLE, 8) if format.bits == 64 else ir.VectorType(ir.FloatType(), 16)
        # Among floats of one sign, the bits grow with the magnitude. So the largest bits, as signed and as unsigned
        # integers, and the least magnitude hold both extremes, in fewer instructions than keys would take.
        self.neutral = {"smax": -self.sign, "umax": 0, "umin": -1}
        self.extremes = {name: self._variable(_splat(self.bits, start)) for name, start in self.neutral.items()}
        # These last for one block.
        self.counts = {name: self._variable(_splat(self.bits, 0)) for name in ("nan", "pos_inf", "neg_inf", "zeros")}
        self.sums = [self._variable(_splat(self.reals, 0.0)) for _ in range(3)]

    def emit(self, address: Any, iterations: Any) -> list[Any]:
        builder = self.builder
        data = builder.inttoptr(address, ir.VectorType(self.bits.element, LANES).as_pointer())
        counts = [self._variable(_WORD(0)) for _ in self.counts]
        wide = ir.VectorType(_DOUBLE, 4)
        sums = [self._variable(_splat(wide, 0.0)) for _ in self.sums]
        with cgutils.for_range_slice(builder, _WORD(0), iterations, _WORD(_BLOCK_ITERATIONS)) as (first, _):
            length = self._llvm("smin", builder.sub(iterations, first), _WORD(_BLOCK_ITERATIONS))
            self._scan_block(builder.gep(data, [first]), length)
            for total, block in zip(counts, self.counts.values(), strict=True):
                self._update(total, builder.add, self._reduce("add", self._drain(block)))
            for total, block in zip(sums, self.sums, strict=True):
                values = self._fold(builder.fadd, self._drain(block), wide.count)
                self._update(total, builder.fadd, builder.fpext(values, wide))
        totals = [builder.extract_element(self._fold(builder.fadd, builder.load(each), 1), _WORD(0)) for each in sums]
        return [*map(builder.load, counts), *self._keys(), *totals]

    def _scan_block(self, data: Any, length: Any) -> None:
        if self.skip_non_finite:
            # One loop would run out of registers, and the block stays in the first-level cache.
            self._loop(data, length, self._add_largest, self._add_least)
            self._loop(data, length, self._add_zeros, self._add_non_finite)
            with self.builder.if_else(cgutils.is_null(self.builder, self.shift)) as (plain, rescaled):
                with plain:
                    self._loop(data, length, self._add_finite_sums)
                with rescaled:
                    self._loop(data, length, self._add_rescaled_sums)
            return
        always = self._add_all_sums, self._add_largest
        # The loop is bound by instructions. Until a zero comes there are none to count, and after it no less magnitude.
        with self.builder.if_else(self._has_seen_zero()) as (seen, unseen):
            with seen:
                self._loop(data, length, *always, self._add_zeros)
            with unseen:
                self._loop_without_zeros(data, length, *always, self._add_least)
                with self.builder.if_then(self._has_seen_zero()):
                    self._loop(data, length, self._add_zeros)

    def _loop_without_zeros(self, data: Any, length: Any, *steps: Callable[[Any], None]) -> None:
        """A multiply-add takes longer than an iteration, so where registers allow, two sums of squares take turns."""
        if self.format.name != "float32":
            self._loop(data, length, *steps)
            return
        builder, squares = self.builder, self.sums[2]
        resting = self._variable(_splat(self.reals, 0.0))

        def swap(_lanes: Any) -> None:
            worked, rested = builder.load(squares), builder.load(resting)
            builder.store(rested, squares)
            builder.store(worked, resting)

        self._loop(data, length, *steps, swap, unrolled=2)
        self._update(squares, builder.fadd, self._drain(resting))

    def _loop(self, data: Any, length: Any, *steps: Callable[[Any], None], unrolled: int = 1) -> None:
        builder = self.builder
        with cgutils.for_range(builder, length) as loop:
            lanes = builder.load(builder.gep(data, [loop.index]), align=1)
            self._prefetch(builder.gep(data, [builder.add(loop.index, _WORD(_PREFETCH_ITERATIONS))]))
            for step in steps:
                step(lanes)
            body = builder.block
        # Unrolled as far as LLVM likes, it runs out of registers. A loop's metadata must name itself first.
        module = builder.module
        unrolling = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.count"), ir.IntType(32)(unrolled)])
        options = ir.MDValue(module, [], name=str(len(module.metadata)))
        options.operands = (options, unrolling)
        body.terminator.set_metadata("llvm.loop", options)

    def _add_all_sums(self, lanes: Any) -> None:
        # Where decoding is free, the integer accumulators' magnitudes serve here too.
        self._add_sums(self._decode(lanes), self._decode(self._magnitude(lanes)) if self.format.bits > 16 else None)

    def _add_finite_sums(self, lanes: Any) -> None:
        self._add_sums(self._decode(self._finite_or(lanes, lanes, 0)))

    def _add_rescaled_sums(self, lanes: Any) -> None:
        """Adds values in units of 2**shift, and gives no subnormal to an instruction that might flush it."""
        builder = self.builder
        values = self._decode(self._finite_or(lanes, lanes, 0))
        width, fraction_bits, bias = (64, 52, 1023) if self.format.bits == 64 else (32, 23, 127)
        words = ir.VectorType(ir.IntType(width), LANES)
        sign = -1 << (width - 1)

        def exponent_field(unshifted: int) -> Any:
            field = self._llvm("smax", builder.sub(_WORD(unshifted), self.shift), _WORD(0))
            word = builder.trunc(builder.shl(field, _WORD(fraction_bits)), words.element)
            first = builder.insert_element(_splat(words, 0), word, _WORD(0))
            return builder.shuffle_vector(first, first, _splat(_indices(0, LANES).type, 0))

        # With an exponent, a subnormal's bits are a normal float, too large by the implicit leading one.
        bits, least_exponent = builder.bitcast(values, words), exponent_field(1)
        too_large = builder.bitcast(builder.or_(bits, least_exponent), values.type)
        excess = builder.bitcast(builder.or_(builder.and_(bits, _splat(words, sign)), least_exponent), values.type)
        magnitude = builder.and_(bits, _splat(words, ~sign))
        is_subnormal = builder.icmp_signed("<", magnitude, _splat(words, 1 << fraction_bits))
        normal = builder.fmul(values, builder.bitcast(exponent_field(bias), values.type))
        self._add_sums(builder.select(is_subnormal, builder.fsub(too_large, excess), normal))

    def _add_sums(self, decoded: Any, absolute: Any = None) -> None:
        builder = self.builder
        total, abs_total, squares = self.sums
        absolute = absolute or self._llvm("fabs", decoded)
        for values in self._split(decoded, self.reals.count):
            self._update(total, builder.fadd, values)
            builder.store(self._llvm("fmuladd", values, values, builder.load(squares)), squares)
        for values in self._split(absolute, self.reals.count):
            self._update(abs_total, builder.fadd, values)

    def _add_largest(self, lanes: Any) -> None:
        self._extend("smax", lanes, lanes)
        self._extend("umax", lanes, lanes)

    def _add_least(self, lanes: Any) -> None:
        self._extend("umin", lanes, self._magnitude(lanes))

    def _add_zeros(self, lanes: Any) -> None:
        self._count("zeros", "==", self._magnitude(lanes), 0)

    def _add_non_finite(self, lanes: Any) -> None:
        self._count("nan", ">", self._magnitude(lanes), self.infinity)
        self._count("pos_inf", "==", lanes, self.infinity)
        self._count("neg_inf", "==", lanes, self.infinity - self.sign)

    def _has_seen_zero(self) -> Any:
        zeros = self.builder.icmp_signed("==", self.builder.load(self.extremes["umin"]), _splat(self.bits, 0))
        return cgutils.is_not_null(self.builder, self.builder.bitcast(zeros, ir.IntType(self.bits.count)))

    def _keys(self) -> tuple[Any, Any]:
        """The lowest and highest value as keys: the bits of the magnitude, negated for a negative value."""
        builder = self.builder
        smax, umax, least = (self._reduce(name, builder.load(each)) for name, each in self.extremes.items())
        low = builder.select(cgutils.is_neg_int(builder, umax), builder.sub(_WORD(-self.sign), umax), least)
        return low, builder.select(cgutils.is_neg_int(builder, smax), builder.neg(least), smax)

    def _decode(self, lanes: Any) -> Any:
        builder = self.builder
        reals = ir.VectorType(self.reals.element, LANES)
        if self.format.name == "float16":
            return builder.fpext(builder.bitcast(lanes, ir.VectorType(ir.HalfType(), LANES)), reals)
        if self.format.name == "bfloat16":
            # It is the top half of a float32. Even elements go first, then odd ones, which takes no shuffling.
            pairs = builder.bitcast(lanes, ir.VectorType(ir.IntType(32), LANES // 2))
            halves = builder.shl(pairs, _splat(pairs.type, 16)), builder.and_(pairs, _splat(pairs.type, -1 << 16))
            lanes = builder.shuffle_vector(*halves, _indices(0, LANES))
        return builder.bitcast(lanes, reals)

    def _magnitude(self, bits: Any) -> Any:
        return self.builder.and_(bits, _splat(bits.type, self.sign - 1))

    def _finite_or(self, bits: Any, value: Any, neutral: int) -> Any:
        if not self.skip_non_finite:
            return value
        is_finite = self.builder.icmp_signed("<", self._magnitude(bits), _splat(bits.type, self.infinity))
        return self.builder.select(is_finite, value, _splat(bits.type, neutral))

    def _extend(self, name: str, lanes: Any, values: Any) -> None:
        extreme = partial(self._llvm, name)
        candidates = self._finite_or(lanes, values, self.neutral[name])
        self._update(self.extremes[name], extreme, self._fold(extreme, candidates, self.bits.count))

    def _count(self, name: str, comparison: str, lanes: Any, value: int) -> None:
        for bits in self._split(lanes, self.bits.count):
            matches = self.builder.icmp_signed(comparison, bits, _splat(self.bits, value))
            self._update(self.counts[name], self.builder.add, self.builder.zext(matches, self.bits))

    def _drain(self, variable: Any) -> Any:
        value = self.builder.load(variable)
        self.builder.store(ir.Constant(value.type, None), variable)
        return value

    def _prefetch(self, pointer: Any) -> None:
        """Never faults, even past the end of the memory."""
        flag = ir.IntType(32)
        args = [self.builder.bitcast(pointer, cgutils.voidptr_t), flag(0), flag(3), flag(1)]  # Read, keep, data.
        prototype = ir.FunctionType(ir.VoidType(), [each.type for each in args])
        self.builder.call(cgutils.get_or_insert_function(self.builder.module, prototype, "llvm.prefetch.p0"), args)

    def _variable(self, start: Any) -> Any:
        return cgutils.alloca_once_value(self.builder, start)

    def _update(self, variable: Any, operation: Any, value: Any) -> None:
        self.builder.store(operation(self.builder.load(variable), value), variable)

    def _split(self, vector: Any, width: int) -> list[Any]:
        starts = range(0, vector.type.count, width)
        return [self.builder.shuffle_vector(vector, vector, _indices(start, width)) for start in starts]

    def _fold(self, operation: Any, vector: Any, width: int) -> Any:
        while vector.type.count > width:
            vector = operation(*self._split(vector, vector.type.count // 2))
        return vector

    def _reduce(self, name: str, vector: Any) -> Any:
        return self.builder.sext(self._llvm(f"vector.reduce.{name}", vector, result=vector.type.element), _WORD)

    def _llvm(self, name: str, *args: Any, result: Any = None) -> Any:
        """Calls one of LLVM's intrinsics, whose full name ends with its operands' type."""
        operand = args[0].type
        is_vector = isinstance(operand, ir.VectorType)
        suffix = f"v{operand.count}{operand.element.intrinsic_name}" if is_vector else operand.intrinsic_name
        prototype = ir.FunctionType(operand if result is None else result, [each.type for each in args])
        function = cgutils.get_or_insert_function(self.builder.module, prototype, f"llvm.{name}.{suffix}")
        return self.builder.call(function, args)


def _scanner(skip_non_finite: bool) -> Any:
    @intrinsic
    def scan(_typing: Any, format_index: Any, address: Any, iterations: Any, shift: Any) -> Any:
        def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            result = cgutils.alloca_once(builder, context.get_value_type(_RESULT))
            for index, format in enumerate(FORMATS):
                with builder.if_then(builder.icmp_signed("==", args[0], _WORD(index))):
                    values = _Scan(builder, format, skip_non_finite, args[3]).emit(args[1], args[2])
                    builder.store(context.make_tuple(builder, _RESULT, values), result)
            return builder.load(result)

        return _RESULT(*[types.int64] * 4), emit

    return scan


# Right only if all values are finite. If one is not, the keys show it. Ignores `shift`.
scan_all = _scanner(skip_non_finite=False)
# Leaves NaN and Inf out of the extremes and sums, and gives sums in units of 2**shift.
scan_finite = _scanner(skip_non_finite=True)
