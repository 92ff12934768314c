"""The instructions that a thread carries out on its own registers."""

import operator

import numpy as np

from support.ptx.machine import decode, encode, flushed, is_float, width

_U = np.uint64


def _quotient(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_PLAIN = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert, "min": np.fmin, "max": np.fmax},
    **{"div": _quotient, "rem": np.fmod, "rcp": np.reciprocal, "sqrt": np.sqrt, "rsqrt": lambda a: a**-0.5},
    **{"ex2": np.exp2, "lg2": np.log2, "copysign": lambda a, b: np.copysign(b, a)},
    **dict.fromkeys(("fma", "mad"), lambda a, b, c: a * b + c),
}
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_KNOWN = {"rn", "ftz", "approx", "full", "lo", "wide", "hi", "relu"}


def plain(machine, name, modifiers, target, *sources):
    *options, kind = modifiers
    if name not in _PLAIN or {*options} - _KNOWN:
        raise NotImplementedError(".".join([name, *modifiers]))
    flush = flushed if "ftz" in options else np.asarray
    result_kind = f"{kind[0]}{2 * width(kind)}" if "wide" in options else kind.removesuffix("x2")
    kinds, result = [kind.removesuffix("x2")] * 2 + [result_kind], _U(0)
    for shift in (_U(0), _U(16)) if kind.endswith("x2") else (_U(0),):
        values = [flush(decode(machine.bits(x) >> shift, own)) for x, own in zip(sources, kinds, strict=False)]
        if "hi" in options:
            high = values[0].astype(object) * values[1].astype(object) >> width(kind)
            value = high.astype(values[0].dtype) + (values[2] if name == "mad" else 0)
        else:
            value = flush(_PLAIN[name](*values))
        if "relu" in options:
            value = np.maximum(value, 0)
        result = result | encode(value, result_kind) << shift
    machine.write(target, result)


def mov(machine, modifiers, target, source):
    size = width(modifiers[-1])
    if isinstance(target, list):
        size //= len(target)
        for index, part in enumerate(target):
            machine.write(part, machine.bits(source) >> _U(index * size), f"b{size}")
    else:
        parts = source if isinstance(source, list) else [source]
        size //= len(parts)
        machine.write(target, sum(machine.read(x, f"b{size}") << _U(index * size) for index, x in enumerate(parts)))


def cvt(machine, modifiers, target, *sources):
    *options, kind, source_kind = modifiers
    if {*options} - {"rn", "rz", "ftz", *_ROUNDINGS}:
        raise NotImplementedError(f"cvt.{'.'.join(modifiers)}")
    result = _U(0)
    for source in sources:  # of two, the first goes to the upper half
        values = machine.read(source, source_kind)
        for option in options:
            values = {**_ROUNDINGS, "ftz": flushed}.get(option, np.asarray)(values)
        if is_float(kind):
            values = values.astype(np.float64)
        elif is_float(source_kind):
            limits = np.iinfo(f"{'i' if kind[0] == 's' else 'u'}{width(kind) // 8}")
            values = np.nan_to_num(values).clip(limits.min, limits.max).astype(limits.dtype)
        result = result << _U(16) | encode(values, kind.removesuffix("x2"), "rz" in options)
    machine.write(target, decode(result, kind) if kind[0] == "s" else result)


def setp(machine, modifiers, target, a, b):
    test, *options, kind = modifiers
    if {*options} - {"ftz"} or kind.endswith("x2"):
        raise NotImplementedError(f"setp.{'.'.join(modifiers)}")
    a, b = ((flushed if options else np.asarray)(machine.read(x, kind)) for x in (a, b))
    is_unordered = (a != a) | (b != b)
    if test in ("nan", "num"):
        result = is_unordered == (test == "nan")
    else:
        result = np.where(is_unordered, test.endswith("u"), getattr(operator, test[:2])(a, b))
    machine.write(target, result)


def selp(machine, modifiers, target, a, b, condition):
    machine.write(target, np.where(machine.read(condition, "pred"), machine.bits(a), machine.bits(b)))


def shl(machine, modifiers, target, a, count):
    machine.write(target, machine.bits(a) << machine.read(count, "u32"), modifiers[0])


def shr(machine, modifiers, target, a, count):
    values = machine.read(a, modifiers[0])
    machine.write(target, values >> machine.read(count, "u32").astype(values.dtype), modifiers[0])


def shf(machine, modifiers, target, low, high, count):
    both, count = machine.read(high, "b32") << _U(32) | machine.read(low, "b32"), machine.read(count, "u32")
    count = count % _U(32) if "wrap" in modifiers else np.minimum(count, _U(32))
    machine.write(target, both << count >> _U(32) if "l" in modifiers else both >> count, "b32")


def bfe(machine, modifiers, target, a, start, length):
    values = machine.read(a, modifiers[0])
    start, length = (machine.read(x, "u8").astype(values.dtype) for x in (start, length))
    machine.write(target, values >> start << 64 - length >> 64 - length, modifiers[0])


def bfi(machine, modifiers, target, field, base, start, length):
    start = machine.read(start, "u8")
    mask = (_U(1) << machine.read(length, "u8")) - _U(1) << start
    machine.write(target, machine.bits(base) & ~mask | machine.bits(field) << start & mask, modifiers[0])


def popc(machine, modifiers, target, a):
    values = machine.read(a, modifiers[0])
    machine.write(target, sum(values >> _U(bit) & _U(1) for bit in range(width(modifiers[0]))))


def prmt(machine, modifiers, target, low, high, selectors):
    [_] = modifiers  # only the default mode
    both, result = machine.read(high, "b32") << _U(32) | machine.read(low, "b32"), _U(0)
    for place in range(4):
        selector = machine.bits(selectors) >> _U(4 * place)
        byte = both >> (selector & _U(7)) * _U(8) & _U(255)
        result = result | np.where(selector & _U(8), (byte >> _U(7)) * _U(255), byte) << _U(8 * place)
    machine.write(target, result)


def lop3(machine, modifiers, target, a, b, c, table):
    a, b, c = map(machine.bits, (a, b, c))
    rows = (row for row in range(8) if int(table, 0) >> row & 1)
    machine.write(target, sum((a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in rows), "b32")


INSTRUCTIONS = {each.__name__: each for each in (mov, cvt, setp, selp, shl, shr, shf, bfe, bfi, popc, prmt, lop3)}
