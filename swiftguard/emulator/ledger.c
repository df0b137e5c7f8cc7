/* A process locks one byte of the ledger for its slot, so its memory is free as soon as it dies. */
#define _GNU_SOURCE
#include "ledger.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { NEIGHBOUR_PID = 4200000 }; /* above any real one */

struct slot { pid_t pid; double changed; size_t bytes[MOST_CARDS]; };
static struct {
    size_t peaks[MOST_CARDS], neighbours[MOST_CARDS]; /* cards.py reads the first, and writes the second */
    size_t readings;
    struct slot slots[SLOTS];
} *ledger;

struct card cards[MOST_CARDS];
static int ledger_file, own_slot;
static pid_t owner;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static int open_state(const char *name, int flags) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("EMULATED_GPU"), name);
    return open(path, flags | O_CLOEXEC);
}

int card_count(void) {
    static int count = -1;
    pthread_mutex_lock(&mutex);
    FILE *file = count < 0 ? fdopen(open_state("cards", O_RDONLY), "r") : NULL;
    if (file) {
        struct card *c = cards;
        while (c < cards + MOST_CARDS &&
               fscanf(file, "%zu %zu %zu %zu %d %d %d %d %d %d %lf", &c->total, &c->usable, &c->context, &c->kernels,
                      &c->parent, &c->pid_offset, &c->has_virtual_memory, &c->handle_error, &c->memory_error,
                      &c->processes_error, &c->release_seconds) == 11)
            c++;
        count = c - cards;
        fclose(file);
    }
    pthread_mutex_unlock(&mutex);
    return count;
}

int nth_card(int parent, int n) {
    for (int card = 0; card < card_count(); card++)
        if (cards[card].parent == parent && n-- == 0) return card;
    return -1;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int lock(int byte, int command, short type) {
    struct flock range = {.l_type = type, .l_start = byte, .l_len = 1};
    return fcntl(ledger_file, command, &range) ? -1 : range.l_type;
}

static void enter(void) {
    card_count();
    pthread_mutex_lock(&mutex);
    if (!ledger) {
        ledger_file = open_state("ledger", O_RDWR);
        if (ledger_file < 0 || ftruncate(ledger_file, sizeof *ledger)) perror("emulator: the ledger"), abort();
        ledger = mmap(NULL, sizeof *ledger, PROT_READ | PROT_WRITE, MAP_SHARED, ledger_file, 0);
    }
    while (lock(SLOTS, F_SETLKW, F_WRLCK) < 0) {}
}

static void leave(void) {
    lock(SLOTS, F_SETLK, F_UNLCK);
    pthread_mutex_unlock(&mutex);
}

static size_t held(int slot, int card) {
    const struct slot *entry = &ledger->slots[slot];
    if (!entry->bytes[card]) return 0;
    int is_alive = (owner == getpid() && slot == own_slot) || lock(slot, F_GETLK, F_WRLCK) != F_UNLCK;
    return is_alive || now() - entry->changed < cards[card].release_seconds ? entry->bytes[card] : 0;
}

static size_t all_held(int card) {
    size_t sum = ledger->neighbours[card];
    for (int slot = 0; slot < SLOTS; slot++) sum += held(slot, card);
    return sum;
}

static int try_slot(int slot) {
    for (int card = 0; card < MOST_CARDS; card++)
        if (held(slot, card)) return 0;
    return lock(slot, F_SETLK, F_WRLCK) >= 0;
}

int charge(int card, ssize_t bytes) {
    enter();
    if (owner != getpid()) {
        for (own_slot = 0; !try_slot(own_slot);)
            if (++own_slot == SLOTS) fputs("emulator: too many processes\n", stderr), abort();
        ledger->slots[own_slot] = (struct slot){.pid = owner = getpid()};
    }
    size_t after = all_held(card) + bytes;
    int fits = bytes <= 0 || after <= cards[card].usable;
    if (fits) {
        ledger->slots[own_slot].bytes[card] += bytes;
        ledger->slots[own_slot].changed = now();
        if (after > ledger->peaks[card]) ledger->peaks[card] = after;
    }
    leave();
    return fits;
}

size_t free_on(int card) {
    enter();
    size_t used = all_held(card);
    leave();
    return used < cards[card].usable ? cards[card].usable - used : 0;
}

int holders(int card, struct holder *found) {
    int count = 0;
    enter();
    if (ledger->neighbours[card]) found[count++] = (struct holder){NEIGHBOUR_PID, ledger->neighbours[card]};
    for (int slot = 0; slot < SLOTS; slot++) {
        size_t bytes = held(slot, card);
        if (bytes) found[count++] = (struct holder){ledger->slots[slot].pid, bytes};
    }
    leave();
    return count;
}

size_t readings(size_t more) {
    enter();
    size_t count = ledger->readings += more;
    leave();
    return count;
}
