"""The instructions that reach memory or other threads. Asynchronous ones finish at once."""

import re

import numpy as np

from support.ptx.machine import Fault, decode, width

_LANE = np.arange(32)
_ROW, _MEMBER = _LANE[:, None] // 4, _LANE[:, None] % 4  # a lane's place in a matrix of 8 by 8


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]


def _space(modifiers):
    [space] = {"global", "shared"} & {*modifiers}
    return space


def _need_whole(machine, threads, what):
    groups = machine.active.reshape(-1, threads)
    if (groups.any(1) != groups.all(1)).any():
        raise Fault(f"only some threads reach a {what}")


def ld(machine, modifiers, targets, source, *_):
    kind, targets = modifiers[-1], _listed(targets)
    if "param" in modifiers:
        words = machine.parameters[np.where(machine.active, machine.address(source), 0) // 8, None]
    else:
        size = width(kind) // 8
        data = machine.load(_space(modifiers), machine.address(source), size * len(targets), machine.active)
        words = data.view(f"u{size}").astype(np.uint64)
    for target, bits in zip(targets, words.T, strict=True):
        machine.write(target, decode(bits, kind) if kind[0] == "s" else bits)


def st(machine, modifiers, target, sources):
    words = np.stack([machine.bits(source) for source in _listed(sources)], 1).astype(f"u{width(modifiers[-1]) // 8}")
    machine.store(_space(modifiers), machine.address(target), words.view(np.uint8))


def cp(machine, modifiers, *operands):
    if modifiers[1] not in ("commit_group", "wait_group"):
        target, source, size, *taken = operands
        size, taken = int(size, 0), machine.read(taken[0] if taken else size, "u32")
        data = machine.load("global", machine.address(source), size, machine.active & (taken > 0))
        machine.store("shared", machine.address(target), data * (np.arange(size) < taken[:, None]))


def bar(machine, modifiers, *_):
    _need_whole(machine, 32 if "warp" in modifiers else machine.threads, "barrier")


def shfl(machine, modifiers, target, source, other, clamp, _):
    lane, other, clamp = machine.index % 32, machine.read(other, "s32") % 32, machine.read(clamp, "s32")
    segment = clamp >> 8 & 31
    bound, mode = lane & segment | clamp & 31 & ~segment, modifiers[1]
    origin = {"up": lane - other, "down": lane + other, "bfly": lane ^ other, "idx": lane & segment | other & ~segment}
    is_valid = origin[mode] >= bound if mode == "up" else origin[mode] <= bound
    machine.write(target, machine.bits(source)[machine.index + np.where(is_valid, origin[mode] - lane, 0)])


def redux(machine, modifiers, target, source, members):
    assert (machine.read(members, "s32") == -1).all()
    reduce = {"add": np.sum, "min": np.min, "max": np.max}[modifiers[1]]
    machine.write(target, reduce(machine.read(source, modifiers[-1]).reshape(-1, 32), 1).repeat(32), modifiers[-1])


def ldmatrix(machine, modifiers, targets, source):
    """Lanes 0 to 7 name the rows of the first matrix, lanes 8 to 15 those of the second, and so on."""
    naming = machine.active & (machine.index % 32 < 8 * len(targets))
    matrices = machine.load("shared", machine.address(source), 16, naming).view(np.uint16).reshape(-1, 4, 8, 8)
    matrices = matrices.swapaxes(2, 3).copy() if "trans" in modifiers else matrices
    for index, target in enumerate(targets):
        machine.write(target, matrices.view(np.uint32)[:, index].ravel())


def stmatrix(machine, modifiers, target, sources):
    matrices = np.zeros((machine.size // 32, 4, 8, 8), np.uint16)
    for index, source in enumerate(sources):
        matrices[:, index] = machine.bits(source).astype(np.uint32).view(np.uint16).reshape(-1, 8, 8)
    matrices = matrices.swapaxes(2, 3).copy() if "trans" in modifiers else matrices
    machine.active = machine.active & (machine.index % 32 < 8 * len(sources))
    machine.store("shared", machine.address(target), matrices.reshape(-1, 8).view(np.uint8))


def _fragments(machine, registers, kind):
    """`[warps, 32, numbers]`"""
    shifts = range(0, 32, width(kind))
    numbers = [decode(machine.bits(register) >> np.uint64(shift), kind) for register in registers for shift in shifts]
    return np.stack(numbers, 1).reshape(-1, 32, len(numbers))


def _places(count, run=2):
    """Where a lane's numbers lie in a left operand or a result: in runs of neighbours, in a warp's 16 rows."""
    number = np.arange(count)
    return _ROW + number // run % 2 * 8, (_MEMBER + number // (2 * run) * 4) * run + number % run


def _left(machine, registers, kind):
    fragments = _fragments(machine, registers, kind)
    (warps, _, count), (rows, columns) = fragments.shape, _places(fragments.shape[2], 32 // width(kind))
    matrices = np.empty((warps, 16, 2 * count))
    matrices[:, rows, columns] = fragments
    return matrices


def _add_product(machine, targets, left, right, addends, kind):
    rows, columns = _places(len(targets))
    results = (left @ right)[:, rows, columns] + addends
    for target, values in zip(targets, results.reshape(machine.size, -1).T, strict=True):
        machine.write(target, values.astype(np.int64) if kind == "s32" else values, kind)


def mma(machine, modifiers, targets, a, b, c):
    known = r"m16n8k(8|16) row col f32 b?f16 b?f16 f32|m16n8k32 row col (satfinite )?s32 s8 s8 s32"
    if not re.search(known, " ".join(modifiers)):
        raise NotImplementedError(f"mma.{'.'.join(modifiers)}")
    _need_whole(machine, 32, "matrix instruction")
    kind, sum_kind = modifiers[-2:]
    run = 32 // width(kind)
    fragments, number = _fragments(machine, b, kind), np.arange(run * len(b))
    right = np.empty((len(fragments), 4 * len(number), 8))
    right[:, (_MEMBER + number // run * 4) * run + number % run, _ROW] = fragments
    _add_product(machine, targets, _left(machine, a, kind), right, _fragments(machine, c, sum_kind), sum_kind)


def _described(machine, descriptor, outer, kind, is_transposed):
    """`[warps, outer, k]` from shared memory. `outer` has each warp's rows of a left operand, or a right's columns."""
    size = width(kind) // 8  # only 16-bit operands can be transposed
    bits = machine.bits(descriptor)[::32, None, None]
    start, leading, stride = ((bits >> np.uint64(at) & np.uint64(0x3FFF)).astype(np.int64) * 16 for at in (0, 16, 32))
    [mode] = np.unique(machine.bits(descriptor)[machine.active] >> np.uint64(62))
    line, outer, k = (16, 128, 64, 32)[int(mode)], outer[:, :, None], np.arange(32 // size)
    if not mode:
        within = outer % 8 * 2 + k % 8 * 16 if is_transposed else outer % 8 * 16 + k * size % 16
        at = start + outer // 8 * stride + k * size // 16 * leading + within
    elif is_transposed:
        at = start + outer * 2 // line * leading + outer * 2 % line + k // 8 * stride + k % 8 * line
    else:
        at = start + outer // 8 * stride + outer % 8 * line + k * size
    at ^= (at >> 7) % (line // 16) << 4
    data = machine.load("shared", at.reshape(machine.size, -1), size, machine.active)
    return decode(data.view(f"u{size}").astype(np.uint64), kind).reshape(at.shape)


def wgmma(machine, modifiers, *operands):
    if modifiers[0] != "mma_async":
        return
    targets, a, b, keeps, *options = operands
    sign_a, sign_b, *transposed = options or (1, 1, 0)  # integers have none
    found = re.search(r"m64n\d+k(?:16|32) (?:satfinite )?(f32|s32) (b?f16|s8) \2", " ".join(modifiers))
    if found is None:
        raise NotImplementedError(f"wgmma.{'.'.join(modifiers)}")
    _need_whole(machine, 128, "matrix instruction")
    sum_kind, kind = found.groups()
    rows = np.arange(machine.size // 32)[:, None] % 4 * 16 + np.arange(16)
    left = _left(machine, a, kind) if isinstance(a, list) else _described(machine, a, rows, kind, int(transposed[0]))
    right = _described(machine, b, np.arange(2 * len(targets))[None], kind, int(transposed[-1]))
    addends = np.where(machine.read(keeps, "pred").reshape(-1, 32, 1), _fragments(machine, targets, sum_kind), 0)
    _add_product(machine, targets, left * int(sign_a), right.swapaxes(1, 2) * int(sign_b), addends, sum_kind)


def fence(machine, modifiers):
    """All threads run in step, so each write is seen at once."""


def prefetch(machine, modifiers, address):
    """It reads no value, and cannot fault."""


def createpolicy(machine, modifiers, *_):
    """A hint for the caches, which a load then names."""


def griddepcontrol(machine, modifiers):
    if modifiers == ["wait"]:
        machine.may_be_early &= ~machine.active


_ALL = ld, st, cp, bar, shfl, redux, ldmatrix, stmatrix, mma, wgmma, fence, prefetch, createpolicy, griddepcontrol
INSTRUCTIONS = {each.__name__: each for each in _ALL}
