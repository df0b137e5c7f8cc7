/* As much of NVML as pynvml and torch need. A handle points into `cards`. */
#include <stdint.h>
#include <stdio.h>

#include "ledger.h"

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9, MOST_INSTANCES = 7 };
struct memory { uint64_t total, free, used; };
struct process { unsigned pid; uint64_t used; unsigned instance, compute_instance; };

int nvmlInit(void) { return card_count() < 0 ? DRIVER_NOT_LOADED : OK; }
int nvmlInit_v2(void) { return nvmlInit(); }
int nvmlInitWithFlags(unsigned flags) { return nvmlInit(); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int error) { return "emulated error"; }

static int handle_of(int card, int if_none, struct card **handle) {
    if (card < 0) return if_none;
    *handle = &cards[card];
    return cards[card].handle_error;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    for (*count = 0; nth_card(-1, *count) >= 0;) ++*count;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct card **handle) {
    return handle_of(nth_card(-1, index), INVALID_ARGUMENT, handle);
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, struct card **handle) {
    int bus = 0;
    sscanf(id, "%*x:%x", &bus);
    return handle_of(bus <= card_count() ? bus - 1 : -1, NOT_FOUND, handle);
}

int nvmlDeviceGetMigDeviceHandleByIndex(struct card *card, unsigned index, struct card **handle) {
    return handle_of(nth_card(card - cards, index), NOT_FOUND, handle);
}

int nvmlDeviceGetMaxMigDeviceCount(struct card *card, unsigned *most) { return *most = MOST_INSTANCES, OK; }

int nvmlDeviceGetMigMode(struct card *card, unsigned *current, unsigned *pending) {
    *current = *pending = nth_card(card - cards, 0) >= 0;
    return OK;
}

int nvmlDeviceGetName(struct card *card, char *text, unsigned size) {
    snprintf(text, size, "Emulated GPU %.3gGiB", (double)card->total / (1 << 30));
    return OK;
}

int nvmlDeviceGetUUID(struct card *card, char *text, unsigned size) {
    const char *kind = card->parent < 0 ? "GPU" : "MIG";
    snprintf(text, size, "%s-%04xbeef-0000-0000-0000-000000000000", kind, (unsigned)(card - cards));
    return OK;
}

int nvmlDeviceGetMemoryInfo(struct card *card, struct memory *memory) {
    size_t free = free_on(card - cards);
    readings(1);
    *memory = (struct memory){card->total, free, card->total - free};
    return card->memory_error;
}

int nvmlDeviceGetComputeRunningProcesses_v3(struct card *card, unsigned *count, struct process *processes) {
    struct holder found[SLOTS + 1];
    unsigned room = *count;
    if (card->processes_error) return card->processes_error;
    *count = holders(card - cards, found);
    if (*count > room) return INSUFFICIENT_SIZE;
    for (unsigned n = 0; n < *count; n++)
        processes[n] = (struct process){found[n].pid + card->pid_offset, found[n].bytes, -1, -1};
    return OK;
}

/* As torch calls it. */
int nvmlDeviceGetComputeRunningProcesses(struct card *card, unsigned *count, struct process *processes) {
    return nvmlDeviceGetComputeRunningProcesses_v3(card, count, processes);
}
