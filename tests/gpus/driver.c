/* A simulated NVIDIA driver, built as both libnvidia-ml.so.1 and libcuda.so.1.
 *
 * Its state is the folder $SIMULATED_GPUS. "card<N>" holds "total_MiB stray_MiB graphics_MiB flags..." and
 * "machine" holds flags. A CUDA context is a file "contexts/<card>-<pid>" with the bytes that it uses, which
 * its process keeps locked: as on a real card, the memory comes back when the process dies, however it dies.
 */
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

typedef unsigned long long bytes;
#define MIB (1ULL << 20)
#define RESERVED (480 * MIB)
#define CONTEXT (520 * MIB)
#define MAX 64
enum { NOT_SUPPORTED = 3, NO_PERMISSION = 4, INSUFFICIENT_SIZE = 7, NOT_LOADED = 9, NO_FUNCTION = 13, LOST = 15, ODD = 4242 };

struct process { unsigned pid; bytes used; unsigned instances[2]; };
struct card { bytes total, used, graphics; unsigned count; struct process processes[MAX]; };

static const char *path(const char *format, int one, int other) {
    static __thread char name[64], full[4096];
    snprintf(name, sizeof name, format, one, other);
    snprintf(full, sizeof full, "%s/%s", getenv("SIMULATED_GPUS"), name);
    return full;
}

/* Card -1 is the machine. */
static const char *settings(int index) {
    static __thread char text[256];
    int file = open(path(index < 0 ? "machine" : "card%d", index, 0), O_RDONLY);
    if (file < 0) return NULL;
    text[read(file, text, sizeof text - 1)] = 0;
    close(file);
    return text;
}

static int has(int index, const char *flag) { return strstr(settings(index), flag) != NULL; }

static int count_cards(void) {
    int count = 0;
    while (settings(count)) count++;
    return count;
}

static void uuid_of(int index, char *uuid) { sprintf(uuid, "GPU-%08x-0000-4000-8000-00000000cafe", 0xa0000000 + index); }

static struct card read_card(int index) {
    struct card card = {0};
    sscanf(settings(index), "%llu %llu %llu", &card.total, &card.used, &card.graphics);
    card.total *= MIB, card.graphics *= MIB, card.used = card.used * MIB + card.graphics;
    DIR *folder = opendir(path("contexts", 0, 0));
    for (struct dirent *entry; (entry = readdir(folder)) && card.count < MAX;) {
        int on, pid;
        bytes used;
        if (sscanf(entry->d_name, "%d-%d", &on, &pid) != 2 || on != index) continue;
        int file = openat(dirfd(folder), entry->d_name, O_RDONLY);
        if (read(file, &used, sizeof used) == sizeof used && flock(file, LOCK_SH | LOCK_NB)) {
            card.processes[card.count++] = (struct process){pid, used};
            card.used += used;
        }
        close(file);
    }
    closedir(folder);
    return card;
}

/* NVML. A handle is the card's index plus one. */

#define INDEX ((int)handle - 1)
#define ANSWERING if (has(INDEX, "lost")) return LOST

int nvmlInitWithFlags(unsigned flags) { return has(-1, "unloaded") ? NOT_LOADED : 0; }
int nvmlShutdown(void) { return 0; }
const char *nvmlErrorString(int code) { return code == ODD ? "\xf8" : "simulated error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = has(-1, "countless") ? -1 : count_cards(); return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *out) { long handle = *out = index + 1; ANSWERING; return 0; }
int nvmlDeviceGetComputeMode(long handle, unsigned *mode) { *mode = has(INDEX, "prohibited") ? 2 : has(INDEX, "exclusive") ? 3 : 0; return 0; }

int nvmlDeviceGetUUID(long handle, char *uuid, unsigned size) {
    ANSWERING;
    uuid_of(has(INDEX, "uuid_twin") ? 0 : INDEX, uuid);
    if (has(INDEX, "uuid_bytes")) uuid[0] = 0xf8;
    if (has(INDEX, "uuid_path")) uuid[6] = '/';
    return has(INDEX, "odd_error") ? ODD : 0;
}

int nvmlDeviceGetName(long handle, char *name, unsigned size) {
    ANSWERING;
    strcpy(name, has(INDEX, "name_bytes") ? "\xf8\x95\xa0" : "NVIDIA Simulated");
    return has(INDEX, "name_fails") ? NOT_SUPPORTED : 0;
}

int nvmlDeviceGetMigMode(long handle, unsigned *current, unsigned *pending) {
    *current = *pending = has(INDEX, "mig");
    return has(-1, "old") ? NOT_SUPPORTED : 0;
}

int nvmlDeviceGetMemoryInfo(long handle, struct { bytes total, free, used; } *memory) {
    ANSWERING;
    if (has(INDEX, "mig")) return NO_PERMISSION;
    if (has(INDEX, "unified")) return NOT_SUPPORTED;
    struct card card = read_card(INDEX);
    memory->total = card.total, memory->used = card.used + RESERVED, memory->free = card.total - memory->used;
    return 0;
}

int nvmlDeviceGetMemoryInfo_v2(long handle, struct { unsigned version; bytes total, reserved, free, used; } *memory) {
    if (has(-1, "old")) return NO_FUNCTION;
    bytes first[3];
    int error = nvmlDeviceGetMemoryInfo(handle, (void *)first);
    memory->total = first[0], memory->reserved = RESERVED, memory->free = first[1], memory->used = first[2] - RESERVED;
    if (has(INDEX, "used_wraps")) memory->used = -MIB;
    if (has(INDEX, "total_zero")) memory->total = 0;
    return error;
}

static int list(struct process *found, unsigned count, unsigned *room, struct process *out) {
    int fits = count <= *room;
    *room = count;
    if (fits && count) memcpy(out, found, count * sizeof *found);
    return fits ? 0 : INSUFFICIENT_SIZE;
}

int nvmlDeviceGetComputeRunningProcesses_v2(long handle, unsigned *room, struct process *out) {
    ANSWERING;
    struct card card = read_card(INDEX);
    if (has(-1, "host_pids"))
        for (unsigned i = 0; i < card.count; i++) card.processes[i].pid += 5000000;
    if (card.count && has(INDEX, "usage_huge")) card.processes[0].used = 1ULL << 60;
    if (card.count && has(INDEX, "pid_huge")) card.processes[0].pid = -1;
    if (has(INDEX, "count_grows")) return *room = out ? 1000 : 1, out ? 0 : INSUFFICIENT_SIZE;
    return list(card.processes, has(-1, "no_pids") ? 0 : card.count, room, out);
}

int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *room, struct process *out) {
    return has(-1, "old") ? NO_FUNCTION : nvmlDeviceGetComputeRunningProcesses_v2(handle, room, out);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(long handle, unsigned *room, struct process *out) {
    struct process shell = {4999999, read_card(INDEX).graphics};
    return has(INDEX, "drawing_fails") ? ODD : list(&shell, shell.used > 0, room, out);
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(long handle, unsigned *room, struct process *out) {
    struct process client = {4999998, MIB};
    return list(&client, has(INDEX, "mps_client"), room, out);
}

int nvmlDeviceGetUtilizationRates(long handle, unsigned rates[2]) {
    rates[0] = rates[1] = has(INDEX, "load_huge") ? -1 : read_card(INDEX).count ? 87 : 0;
    return 0;
}

/* Pairs share a PCIe switch and fours a socket. Cards flagged "nvlink" are bridged. */
int nvmlDeviceGetTopologyCommonAncestor(long one, long other, unsigned *level) {
    *level = (one - 1) / 2 == (other - 1) / 2 ? 10 : (one - 1) / 4 == (other - 1) / 4 ? 40 : 50;
    return 0;
}

int nvmlDeviceGetP2PStatus(long one, long other, int capability, unsigned *status) {
    *status = capability == 2 && has(one - 1, "nvlink") && has(other - 1, "nvlink") ? 0 : 5;
    return 0;
}

/* CUDA. Unless told to follow the PCI bus it counts the cards backwards, as it may on a mixed machine. */

enum { OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, UNAVAILABLE = 46, NO_DEVICE = 100, INVALID_DEVICE = 101 };
static int visible[MAX], visible_count, contexts[MAX], current;
static bytes allocated[MAX];

int cuInit(unsigned flags) {
    if (visible_count) return 0;
    const char *names = getenv("CUDA_VISIBLE_DEVICES"), *order = getenv("CUDA_DEVICE_ORDER");
    int by_bus = order && !strcmp(order, "PCI_BUS_ID"), cards[MAX], count = 0, all = count_cards();
    for (int i = 0; i < all; i++) {
        int card = by_bus ? i : all - 1 - i;
        if (!has(card, "lost") && !has(card, "mig")) cards[count++] = card;
    }
    if (!names) memcpy(visible, cards, sizeof cards), visible_count = count;
    for (char *name = names ? strtok(strdup(names), ",") : NULL, uuid[64], number[16]; name; name = strtok(NULL, ","))
        for (int i = 0; i < count; i++) {
            uuid_of(cards[i], uuid), sprintf(number, "%d", i);
            if (!strcmp(name, uuid) || !strcmp(name, number)) visible[visible_count++] = cards[i];
        }
    return visible_count ? 0 : NO_DEVICE;
}

int cuDeviceGetCount(int *count) { *count = visible_count; return visible_count ? 0 : NOT_INITIALIZED; }
int cuDeviceGet(int *device, int ordinal) { *device = visible[ordinal]; return ordinal < visible_count ? 0 : INVALID_DEVICE; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = attribute == 18 && has(device, "integrated"); return 0; }
int cuCtxSetCurrent(long context) { current = context - 1; return 0; }

int cuGetErrorName(int code, const char **name) {
    *name = code == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : code == UNAVAILABLE ? "CUDA_ERROR_DEVICE_UNAVAILABLE" : NULL;
    return !*name;
}

static int take(int device, bytes amount) {
    struct card card = read_card(device);
    if (card.used + RESERVED + amount > card.total) return OUT_OF_MEMORY;
    allocated[device] += amount;
    return pwrite(contexts[device], &allocated[device], sizeof(bytes), 0) != sizeof(bytes);
}

int cuDevicePrimaryCtxRetain(long *context, int device) {
    if (has(device, "prohibited") || has(device, "unavailable") || (has(device, "exclusive") && read_card(device).count)) return UNAVAILABLE;
    contexts[device] = open(path("contexts/%d-%d", device, getpid()), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
    flock(contexts[device], LOCK_EX);
    *context = device + 1;
    return take(device, CONTEXT);
}

int cuMemAlloc_v2(bytes *pointer, size_t amount) { *pointer = 1; return take(current, amount); }
