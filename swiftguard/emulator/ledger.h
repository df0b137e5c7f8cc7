/* The cards, and who holds how much of each. All processes share this through the folder $EMULATED_GPU. */
#include <stddef.h>
#include <sys/types.h>

enum { MOST_CARDS = 8, SLOTS = 64 };

/* A line of the file `cards`, which cards.py writes and explains. */
struct card {
    size_t total, usable, context, kernels;
    int parent, pid_offset, has_virtual_memory, handle_error, memory_error, processes_error;
    double release_seconds;
};
struct holder { pid_t pid; size_t bytes; };

extern struct card cards[MOST_CARDS];

int card_count(void);                        /* -1 if there is no driver */
int nth_card(int parent, int n);             /* of a card's MIG instances, or of the cards for -1; -1 if none */
int charge(int card, ssize_t bytes);         /* 0 if it does not fit */
size_t free_on(int card);
int holders(int card, struct holder *found); /* at most SLOTS + 1 */
size_t readings(size_t more);                /* how often NVML has been asked for memory */
