/* osc-bench's kmer over MPI: counts the k-mers of a read of BYTES bases on each rank. */
#define ITEM uint64_t
#define ITEM_TYPE MPI_UINT64_T
#include "buckets.h"

/* Buckets are exchanged after this many k-mers, so that they stay in the cache. */
enum { K = 31, BATCH = 1 << 15 };

static struct slot { uint64_t kmer, count; } *table;
static size_t slots = 1;
static uint8_t *bases;

static void make_read(size_t of_rank) {
    for (size_t i = 0; i < bytes + K - 1; i++) bases[i] = mix(of_rank * bytes / 2 + i + 1) & 3;
}

static inline uint64_t shift(uint64_t kmer, uint8_t base) { return (kmer << 2 | base) & ((1ull << 2 * K) - 1); }

static inline struct slot *find(uint64_t kmer) {
    size_t mask = slots - 1, at = mix(kmer) & mask;
    while (table[at].count && table[at].kmer != kmer) at = (at + 1) & mask;
    return &table[at];
}

static void count_all(int thread, uint64_t round) {
    (void)thread, (void)round;
    memset(table, 0, slots * sizeof *table);
    uint64_t kmer = 0;
    for (int i = 0; i < K - 1; i++) kmer = shift(kmer, bases[i]);
    for (size_t first = 0; first < bytes; first += BATCH) {
        empty_buckets();
        for (size_t i = first, end = first + BATCH < bytes ? first + BATCH : bytes; i < end; i++) {
            kmer = shift(kmer, bases[i + K - 1]);
            push(owner_of(mix(kmer)), kmer);
        }
        exchange();
        FOR_EACH_RECEIVED(at) {
            uint64_t arrived = incoming[at];
            struct slot *slot = find(arrived);
            *slot = (struct slot){arrived, slot->count + 1};
        }
    }
}

/* Takes every rank's k-mers off the counts. A slot's high bit keeps it in use meanwhile. */
static int is_wrong(void) {
    const uint64_t used = 1ull << 63;
    int wrong = 0;
    for (size_t i = 0; i < slots; i++) table[i].count |= table[i].count ? used : 0;
    for (int r = 0; r < ranks; r++) {
        make_read(r);
        uint64_t kmer = 0;
        for (size_t i = 0; i < bytes + K - 1; i++) {
            kmer = shift(kmer, bases[i]);
            if (i < K - 1 || owner_of(mix(kmer)) != rank) continue;
            struct slot *slot = find(kmer);
            if (slot->count > used) slot->count--;
            else wrong = 1;
        }
    }
    for (size_t i = 0; i < slots; i++) wrong |= table[i].count > used;
    return wrong;
}

int main(int argc, char **argv) {
    start(argc, argv);
    require(threads == 1, "this program has one thread");
    while (slots < 2 * bytes + 256) slots *= 2;
    table = zeroed(slots * sizeof *table);
    bases = zeroed(bytes + K);
    make_read(rank);
    open_buckets(BATCH);
    time_rounds(count_all, 0);
    return finish("kmer", bytes, is_wrong(), BUCKET_WINDOW);
}
