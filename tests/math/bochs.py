"""`python bochs.py PROGRAM` runs a static x86-64 program on Bochs's CPU, which has AVX-512.

QEMU has no AVX-512, and Bochs is only a CPU, so this file is the program's operating system. It
serves the few system calls that the C library makes to start, to allocate, and to use stdin and
stdout.
"""

import ctypes
import errno
import mmap
import os
import struct
import sys

import bochscpu
import bochscpu.cpu
import bochscpu.memory

PAGE, LARGE_PAGE, MEMORY_BYTES = 1 << 12, 1 << 21, 1 << 30
PAGE_TABLES, STACK_TOP, STACK_BYTES = 16 * PAGE, MEMORY_BYTES - PAGE, 1 << 23
SYSCALL = b"\x0f\x05"
READ, WRITE, MPROTECT, BRK, ARCH_PRCTL, EXIT_GROUP = 0, 1, 10, 12, 158, 231


def flat_segment(is_code=False, base=0):
    segment = bochscpu.Segment()
    segment.present, segment.base, segment.limit = True, base, 0xFFFFFFFF
    segment.selector, segment.attr = (0x33, 0x22FB) if is_code else (0x2B, 0xCF3)
    return segment


class Process:
    def __init__(self, image):
        self.memory = memoryview(mmap.mmap(-1, MEMORY_BYTES))
        self._map_addresses_to_themselves()
        self.cpu = self._user_mode()
        self._load(image)

    def _write_words(self, address, words):
        struct.pack_into(f"<{len(words)}Q", self.memory, address, *words)

    def _map_addresses_to_themselves(self):
        present_writable_user, is_large = 0b111, 0x80
        for table in (PAGE_TABLES, PAGE_TABLES + PAGE):
            self._write_words(table, [table + PAGE | present_writable_user])
        pages = range(0, MEMORY_BYTES, LARGE_PAGE)
        entries = [page | present_writable_user | is_large for page in pages]
        self._write_words(PAGE_TABLES + 2 * PAGE, entries)

    @staticmethod
    def _user_mode():
        cpu = bochscpu.State()
        bochscpu.cpu.set_long_mode(cpu)
        cpu.cr3 = PAGE_TABLES
        cpu.efer &= ~1  # `syscall` then raises an exception, which stops the CPU.
        cpu.cr4 |= 0x40600  # OSFXSR, OSXMMEXCPT and OSXSAVE
        cpu.xcr0 = 0xE7  # The registers of x87, SSE, AVX and AVX-512.
        cpu.mxcsr, cpu.mxcsr_mask, cpu.fpcw, cpu.fptw, cpu.rflags = 0x1F80, 0xFFFF, 0x37F, 0xFFFF, 2
        cpu.cs = flat_segment(is_code=True)
        cpu.ds = cpu.es = cpu.fs = cpu.gs = cpu.ss = flat_segment()
        return cpu

    def _load(self, image):
        self.cpu.rip, table, entry_bytes, count = struct.unpack_from("<24x2Q14x2H", image)
        headers = struct.iter_unpack("<I4x2Q8x2Q8x", image[table : table + count * entry_bytes])
        segments = [fields for kind, *fields in headers if kind == 1]
        for offset, address, stored, _ in segments:
            self.memory[address : address + stored] = image[offset : offset + stored]
        self.heap_end = -(-max(address + size for _, address, _, size in segments) // PAGE) * PAGE

        # No arguments and no environment, and then AT_PHDR, AT_PHNUM, AT_PAGESZ and AT_RANDOM.
        facts = {3: segments[0][1] + table, 5: count, 6: PAGE, 25: STACK_TOP + PAGE // 2}
        self._write_words(STACK_TOP, [0, 0, 0, *(word for fact in facts.items() for word in fact)])
        self.cpu.rsp = STACK_TOP

    def _serve(self, number, first, second, third):
        buffer = self.memory[second : second + third]
        if number == READ:
            return os.readv(first, [buffer])
        if number == WRITE:
            return os.write(first, buffer)
        if number == BRK:
            if 0 < first < STACK_TOP - STACK_BYTES:
                self.memory[first : self.heap_end] = bytes(max(self.heap_end - first, 0))
                self.heap_end = first
            return self.heap_end
        if number == ARCH_PRCTL:
            self.cpu.fs = flat_segment(base=second)
        if number == EXIT_GROUP:
            os._exit(first)
        return 0 if number in (ARCH_PRCTL, MPROTECT) else -errno.ENOSYS

    def run(self):
        host = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        session, hook, stops = bochscpu.Session(), bochscpu.Hook(), []

        def lend_page(address):
            page = address - address % PAGE
            bochscpu.memory.page_insert(page, host + page)

        def stop(session, _cpu, vector, _code):
            stops.append((vector, session.cpu.state))
            session.stop()

        session.missing_page_handler, hook.exception = lend_page, stop
        while True:
            stops.clear()
            session.cpu.state = self.cpu
            session.run([hook])
            # Later ones come of the first, for which the CPU finds no handler.
            vector, cpu = stops[0]
            if self.memory[cpu.rip - 2 : cpu.rip] != SYSCALL:
                sys.exit(f"the program raised exception {int(vector)} at {cpu.rip:#x}")
            self.cpu = cpu
            cpu.rax = self._serve(cpu.rax, cpu.rdi, cpu.rsi, cpu.rdx) % 2**64


if __name__ == "__main__":
    with open(sys.argv[1], "rb") as program:
        Process(program.read()).run()
