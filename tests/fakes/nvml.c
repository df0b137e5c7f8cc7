/* A simulated libnvidia-ml, for the real pynvml to load. Its state is the folder $SIMULATED_GPUS:
 *
 *   devices      a line for each: uuid, total bytes, a neighbour's bytes, the parent's line (MIG) or -1,
 *                the error that a memory query gives or 0, an offset to process ids, seconds until memory is released
 *   held/D.PID   the bytes that a process holds on the device of line D
 *   readings     grows by a byte with each memory query, so that a stand-in can wait to be seen
 */
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9, MOST = 64 };
typedef unsigned long long Bytes;
typedef struct { char uuid[96]; Bytes total, neighbour; int parent, error, pid_offset; double linger; } Device;
typedef struct { Bytes total, free, used; } Memory;
typedef struct { unsigned pid; Bytes used; unsigned gpu_instance, compute_instance; } Process;

static Device devices[MOST];
static int count;

static const char *path_of(const char *folder, const char *name) {
    static char path[4096];
    snprintf(path, sizeof path, "%s/%s%s", getenv("SIMULATED_GPUS"), folder, name);
    return path;
}

static int load(void) {
    FILE *file = fopen(path_of("", "devices"), "r");
    if (!file) return DRIVER_NOT_LOADED;
    Device *d = devices;
    while (d < devices + MOST && fscanf(file, "%95s %llu %llu %d %d %d %lf", d->uuid, &d->total, &d->neighbour,
                                        &d->parent, &d->error, &d->pid_offset, &d->linger) == 7)
        d++;
    count = d - devices;
    fclose(file);
    return OK;
}

static unsigned holders(const Device *device, Process *found) {
    unsigned n = 0;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    DIR *folder = opendir(path_of("held", ""));
    for (struct dirent *entry; folder && n < MOST && (entry = readdir(folder));) {
        int line, pid;
        Bytes size;
        struct stat status;
        if (sscanf(entry->d_name, "%d.%d", &line, &pid) != 2 || line != device - devices) continue;
        FILE *file = fopen(path_of("held/", entry->d_name), "r");
        if (!file) continue;
        fstat(fileno(file), &status);
        double age = now.tv_sec - status.st_mtim.tv_sec + (now.tv_nsec - status.st_mtim.tv_nsec) / 1e9;
        if (fscanf(file, "%llu", &size) == 1 && (kill(pid, 0) == 0 || age < device->linger))
            found[n++] = (Process){pid + device->pid_offset, size, 0, 0};
        fclose(file);
    }
    if (folder) closedir(folder);
    return n;
}

static int nth_child(int parent, unsigned n, Device **handle) {
    for (Device *d = devices; d < devices + count; d++)
        if (d->parent == parent && n-- == 0) return *handle = d, OK;
    return parent < 0 ? INVALID_ARGUMENT : NOT_FOUND;
}

/* Not NVML's: what the stand-in trainer allocates against. */
Bytes simulated_free(int line) {
    Process processes[MOST];
    load();
    Bytes used = devices[line].neighbour;
    for (unsigned n = holders(devices + line, processes); n--;) used += processes[n].used;
    return used < devices[line].total ? devices[line].total - used : 0;
}

int nvmlInitWithFlags(unsigned flags) { return load(); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int error) { return "simulated error"; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **handle) { return nth_child(-1, index, handle); }
int nvmlDeviceGetName(Device *d, char *text, unsigned size) { return snprintf(text, size, "Simulated GPU"), OK; }
int nvmlDeviceGetUUID(Device *d, char *text, unsigned size) { return snprintf(text, size, "%s", d->uuid), OK; }
int nvmlDeviceGetMaxMigDeviceCount(Device *d, unsigned *most) { return *most = 7, OK; }

int nvmlDeviceGetCount_v2(unsigned *cards) {
    Device *unused;
    for (*cards = 0; nth_child(-1, *cards, &unused) == OK;) ++*cards;
    return OK;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Device *d, unsigned index, Device **handle) {
    return nth_child(d - devices, index, handle);
}

int nvmlDeviceGetMigMode(Device *d, unsigned *current, unsigned *pending) {
    Device *unused;
    *current = *pending = nth_child(d - devices, 0, &unused) == OK;
    return OK;
}

int nvmlDeviceGetMemoryInfo(Device *d, Memory *memory) {
    Bytes available = simulated_free(d - devices);
    FILE *readings = fopen(path_of("", "readings"), "a");
    if (readings) fputc('.', readings), fclose(readings);
    *memory = (Memory){d->total, available, d->total - available};
    return d->error;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Device *d, unsigned *room, Process *processes) {
    Process found[MOST];
    unsigned given = *room;
    *room = holders(d, found);
    if (*room > given) return INSUFFICIENT_SIZE;
    for (unsigned n = 0; n < *room; n++) processes[n] = found[n];
    return OK;
}
