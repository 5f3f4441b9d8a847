// Kills the process at its call of ptrace number KILL_AT, or ends it once it has detached.
#define _GNU_SOURCE
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { DETACH = 17 };

long ptrace(int request, int pid, void *address, void *data) {
    static int calls;
    if (++calls == atoi(getenv("KILL_AT"))) kill(getpid(), SIGKILL);
    long result = syscall(SYS_ptrace, request, pid, address, data);
    if (request == DETACH) _exit(0);
    return result;
}
