/* Prints what three calls return through x86's 32-bit entry, and one through the x32 ABI. */
#include <stdio.h>

static long call32(long number, long first, long second) {
    long result;
    __asm__ volatile("int $0x80" : "=a"(result) : "a"(number), "b"(first), "c"(second), "d"(0) : "memory");
    return (int)result;
}

int main(void) {
    long x32;
    __asm__ volatile("syscall" : "=a"(x32) : "a"(0x40000000 + 42) : "rcx", "r11", "memory");
    printf("getpid %d socketcall %ld connect %ld x32 %ld\n", call32(20, 0, 0) > 0, call32(102, 3, 0), call32(362, 0, 0), x32);
    return 0;
}
