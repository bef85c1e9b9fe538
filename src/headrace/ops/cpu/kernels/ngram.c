// N-gram drafting (prompt lookup). A task is one row.
#include "kernel.h"

typedef struct {
    int32_t *proposals;
    int64_t rows;
    int64_t drafts;
    int32_t *tokens;
    int64_t tokens_stride;
    const int64_t *computed;
    const int64_t *slots;
    int64_t shortest;
    int64_t longest;
} Ngram;

static int64_t ngram_count(const void *arguments, int64_t threads) { return ((const Ngram *)arguments)->rows; }

static void ngram_run(const void *arguments, int64_t row, int64_t tasks) {
    const Ngram *search = arguments;
    int64_t slot = search->slots[row];
    if (slot < 0) return;
    int32_t *tokens = search->tokens + slot * search->tokens_stride;
    int64_t length = search->computed[slot] + 1, source = length - 1, best = 0;
    for (int64_t end = length - 1; end > best && best < search->longest; end--) {
        int64_t size = 0;
        while (size < smaller(end, search->longest) && tokens[end - 1 - size] == tokens[length - 1 - size]) size++;
        if (size > best) {
            best = size;
            source = end;
        }
    }
    int32_t *proposal = search->proposals + row * (1 + search->drafts);
    proposal[0] = best >= search->shortest ? search->drafts : 0;
    for (int64_t index = 0; index < search->drafts; index++) {
        proposal[1 + index] = tokens[length + index] = tokens[source + index];
    }
}

KERNEL(ngram_propose, Ngram, ngram_count, ngram_run);
