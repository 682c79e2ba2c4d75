/* Preloaded into a process: while the file $FULL_DISK exists, no plain file takes a byte. Each refusal adds one to it. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t write(int file, const void *data, size_t size) {
    struct stat status;
    int tally = !fstat(file, &status) && S_ISREG(status.st_mode) ? open(getenv("FULL_DISK"), O_WRONLY | O_APPEND) : -1;
    if (tally < 0) return syscall(SYS_write, file, data, size);
    syscall(SYS_write, tally, "x", 1);
    close(tally);
    errno = ENOSPC;
    return -1;
}
