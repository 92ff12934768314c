"""What a kernel's machine code shows of its inner loop: how long it is, and how often it waits for memory."""

import re
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Loop:
    instructions: int
    loads_in_flight: int  # the most that a thread issues without waiting
    trips: int  # to memory, one after another, in one turn


class _Loads:
    """A trip takes so long that, once a thread has waited for one load, all that it issued before have arrived."""

    def __init__(self) -> None:
        self.issued = self.arrived = self.most_in_flight = self.trips = 0

    def through(self, body: list[str]) -> Iterator[str]:
        """Two turns, of which the second counts: a loop may wait at its start for what it loaded at its end."""
        yield from body
        self.trips = 0
        yield from body

    def issue(self) -> int:
        self.issued += 1
        self.most_in_flight = max(self.most_in_flight, self.issued - self.arrived)
        return self.issued

    def wait_for(self, load: int) -> None:
        if load > self.arrived:
            self.arrived, self.trips = self.issued, self.trips + 1


def nvidia_loop(sass: str) -> Loop | None:
    """From `cuobjdump -sass`. A thread waits for a load where it first names one of the load's registers."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d+ )?(.*?);", sass)
    places = {f"0x{int(address, 16):x}": index for index, (address, _) in enumerate(lines)}
    body = _inner_loop([text for _, text in lines], places, r"BRA.* (0x[0-9a-f]+)")
    loads, filled_by = _Loads(), dict[int, int]()
    for instruction in loads.through(body):
        registers = [int(number) for number in re.findall(r"\bR(\d+)", instruction)]
        for register in registers:
            loads.wait_for(filled_by.get(register, 0))
        if instruction.startswith("LDG."):
            count = 4 if ".128 " in instruction else 2 if ".64 " in instruction else 1
            filled_by |= dict.fromkeys(range(registers[0], registers[0] + count), loads.issue())
    copies = sum(instruction.startswith("LDGSTS") for instruction in body)  # to shared memory, for a later turn
    return Loop(len(body), loads.most_in_flight + copies, loads.trips) if body else None


def amd_loop(assembly: str) -> Loop | None:
    """Loads arrive in order, and a wait says how many may still be out."""
    instructions, places = list[str](), dict[str, int]()
    for line in assembly.splitlines():
        if label := re.match(r"(\.LBB\w+):", line):
            places[label[1]] = len(instructions)
        elif re.match(r"\s+[a-z]\w*_", line):
            instructions.append(line.strip())
    body = _inner_loop(instructions, places, r"s_c?branch\w* (\.LBB\w+)")
    loads = _Loads()
    for instruction in loads.through(body):
        if re.match(r"(buffer|global)_load", instruction):
            loads.issue()
        elif wait := re.search(r"vmcnt\((\d+)\)|s_wait_loadcnt (\w+)", instruction):
            loads.wait_for(loads.issued - int(wait[1] or wait[2], 0))
    return Loop(len(body), loads.most_in_flight, loads.trips) if body else None


def _inner_loop(instructions: list[str], places: dict[str, int], branch: str) -> list[str]:
    """The longest loop: in our kernels, the one over the weights."""
    return max(_loops(instructions, places, branch), key=len, default=[])


def _loops(instructions: list[str], places: dict[str, int], branch: str) -> Iterator[list[str]]:
    for index, instruction in enumerate(instructions):
        if (jump := re.match(branch, instruction)) and places[jump[1]] < index:
            body = instructions[places[jump[1]] : index + 1]
            if not any(line.startswith(("EXIT", "s_endpgm")) for line in body):  # else a way back from cold code
                yield body
