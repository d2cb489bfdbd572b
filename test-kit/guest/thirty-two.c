/* A builder that is an i686 program. It runs its arguments, and needs no 32-bit C library. */

enum { EXIT = 1, FORK = 2, CLOSE = 6, WAITPID = 7, EXECVE = 11, UMASK = 60 };

static long call(long number, long first, long second, long third) {
    __asm__ volatile("int $0x80" : "+a"(number) : "b"(first), "c"(second), "d"(third) : "memory");
    return number;
}

void run(long *stack) {
    long *arguments = stack + 1, *environment = arguments + stack[0] + 1;
    long child = call(FORK, 0, 0, 0);
    int status = 1;
    if (child == 0)
        call(EXECVE, arguments[1], (long)(arguments + 1), (long)environment);
    /* For a restart to undo. */
    call(UMASK, 0777, 0, 0);
    call(CLOSE, 0, 0, 0);
    call(WAITPID, child, (long)&status, 0);
    call(EXIT, status != 0, 0, 0);
}

__asm__(".globl _start\n_start: push %esp\n call run");
