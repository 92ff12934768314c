"""Reading an inner loop's length and its trips to memory from machine code."""

from accelerate_awq.custom_ops.triton.loops import Loop, amd_loop, nvidia_loop


def sass(*lines):
    return "\n".join(f"/*{16 * index:04x}*/  {line} ;" for index, line in enumerate(lines))


def test_a_load_just_before_its_use_is_a_trip_of_its_own():
    first, second = "LDG.E.128 R4, desc[UR4][R2.64]", "@P1 LDG.E.128 R8, desc[UR4][R2.64+0x10]"
    uses = "LOP3.LUT R20, R7, 0xf, RZ", "LOP3.LUT R21, R8, 0xf, RZ"
    ending = "@!P0 BRA 0x10", "EXIT", "BRA 0x70"
    assert nvidia_loop(sass("NOP", first, uses[0], second, uses[1], *ending)) == Loop(5, 1, 2)
    assert nvidia_loop(sass("NOP", first, second, *uses, *ending)) == Loop(5, 2, 1)
    assert nvidia_loop(sass(first, *uses, "EXIT")) is None


def test_amd_s_waits_say_how_many_loads_may_be_out():
    def loop(*lines):
        return amd_loop("\n\t".join(["\n.LBB0_1:", *lines, "s_cbranch_scc1 .LBB0_1", "s_endpgm"]))

    load = "buffer_load_dwordx4 v[0:3], v4, s[0:3], 0 offen"
    assert loop(load, load, "s_waitcnt vmcnt(1)", "s_waitcnt vmcnt(0)") == Loop(5, 2, 1)
    assert loop("s_waitcnt vmcnt(0)", load, load) == Loop(4, 2, 1)
    assert loop(load, "s_wait_loadcnt 0x0", load, "s_wait_loadcnt 0x0") == Loop(5, 1, 2)
