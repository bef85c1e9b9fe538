// Top-k, top-p and min-p sampling with no sort, as ops/cuda/sampler.py explains. A task is one sample.
#include <stdbool.h>

#include "kernel.h"

#define GOLDEN 0x9E3779B9u
#define NO_TOKEN (-2)
#define SERIES_BELOW 0.25f

typedef struct {
    int32_t *output;
    Rows logits;
    Rows noisy;  // scratch, padded to whole vectors
    int64_t samples;
    int64_t vocab;
    const int64_t *slots;
    const int64_t *positions;
    const float (*settings)[4];
    const int64_t *seeds;
} Sample;

// Each lane's best score so far, and its token.
typedef struct {
    Floats scores;
    Ints tokens;
} Argmax;

INLINE Argmax empty_argmax(void) { return (Argmax){splat(-INFINITY), (Ints){0}}; }

INLINE void update_argmax(Argmax *argmax, Floats scores, Ints tokens) {
    Ints better = scores > argmax->scores;
    argmax->scores = choose(better, scores, argmax->scores);
    argmax->tokens = (better & tokens) | (~better & argmax->tokens);
}

// Returns `otherwise` if no score was above minus infinity.
INLINE int32_t winner(Argmax argmax, int32_t otherwise) {
    float best = max_lanes(argmax.scores);
    int32_t token = INT32_MAX;
    for (int lane = 0; lane < LANES; lane++) {
        if (argmax.scores[lane] == best) token = smaller(token, argmax.tokens[lane]);
    }
    return best > -INFINITY ? token : otherwise;
}

INLINE Words mix(Words word) {
    word = (word ^ word >> 16) * 0x85EBCA6Bu;
    word = (word ^ word >> 13) * 0xC2B2AE35u;
    return word ^ word >> 16;
}

INLINE Floats gumbel(Words inner, Words outer, Ints tokens) {
    Words words = mix(mix((Words)tokens ^ inner) + outer);
    Floats uniform = minimum((__builtin_convertvector(words, Floats) + 0.5f) * 0x1p-32f, splat(1.0f - 0x1p-24f));
    // -log(1 - u), without losing the digits of a small u
    Floats waiting = choose(uniform < SERIES_BELOW, log_ratio(uniform / (2.0f - uniform)), -logarithm(1.0f - uniform));
    return -logarithm(waiting);
}

static int32_t sample_token(const Sample *sample, int64_t index) {
    const float *logits = row_of(sample->logits, index);
    float *noisy = row_of(sample->noisy, index);
    int32_t vocab = sample->vocab;
    int64_t slot = sample->slots[index];
    float inverse_temperature = sample->settings[slot][0];
    float top_k = sample->settings[slot][1];
    float top_p = sample->settings[slot][2];
    float min_p = sample->settings[slot][3];
#define LOGITS(first) load_some(logits + first, vocab - first, -INFINITY)

    Argmax argmax = empty_argmax();
    Ints is_nan = {0};
    for (int32_t first = 0; first < vocab; first += LANES) {
        Floats scores = LOGITS(first);
        is_nan |= scores != scores;
        update_argmax(&argmax, scores, lane_numbers() + first);
    }
    if (max_lanes(choose(is_nan, splat(1.0f), splat(0.0f))) > 0) return NO_TOKEN;
    if (inverse_temperature == 0) return winner(argmax, 0);
    float peak = max_lanes(argmax.scores) * inverse_temperature;

    uint64_t seed = sample->seeds[slot];
    Words step = (Words){0} + (uint32_t)sample->positions[index];
    Words inner = mix(mix((Words){0} + (uint32_t)seed) ^ mix(step + GOLDEN));
    Words outer = mix(mix((uint32_t)(seed >> 32) ^ inner) + step);
    Floats masses = splat(0.0f);
    argmax = empty_argmax();
    for (int32_t first = 0; first < vocab; first += LANES) {
        Floats scores = LOGITS(first) * inverse_temperature;
        if (top_p < 1) masses += exponential(scores - peak);
        scores += gumbel(inner, outer, lane_numbers() + first);
        store(noisy + first, scores);
        update_argmax(&argmax, scores, lane_numbers() + first);
    }
    int32_t candidate = winner(argmax, 0);

    while (top_k < vocab || top_p < 1 || min_p > 0) {
        float threshold = logits[candidate] * inverse_temperature;
        Floats ranks = splat(0.0f);
        Floats masses_above = splat(0.0f);
        argmax = empty_argmax();
        for (int32_t first = 0; first < vocab; first += LANES) {
            Ints tokens = lane_numbers() + first;
            Floats scores = LOGITS(first) * inverse_temperature;
            Ints above = (scores > threshold) | ((scores == threshold) & (tokens < candidate));
            ranks += choose(above, splat(1.0f), splat(0.0f));
            if (top_p < 1) masses_above += choose(above, exponential(scores - peak), splat(0.0f));
            update_argmax(&argmax, choose(above, load(noisy + first), splat(-INFINITY)), tokens);
        }
        bool rejected = sum_lanes(ranks) >= top_k || sum_lanes(masses_above) > top_p * sum_lanes(masses) ||
                        expf(threshold - peak) < min_p;
        int32_t next = winner(argmax, candidate);
        if (!rejected || next == candidate) break;
        candidate = next;
    }
    return candidate;
}

static int64_t sample_count(const void *arguments, int64_t threads) { return ((const Sample *)arguments)->samples; }

static void sample_run(const void *arguments, int64_t task, int64_t tasks) {
    const Sample *sample = arguments;
    sample->output[task] = sample_token(sample, task);
}

KERNEL(sample, Sample, sample_count, sample_run);

typedef struct {
    Rows logits;
    int64_t vocab;
    const int32_t *numbers;
    const uint32_t *bits;
    int64_t samples;
    int64_t words;
} Mask;

static int64_t mask_count(const void *arguments, int64_t threads) { return ((const Mask *)arguments)->samples; }

static void mask_run(const void *arguments, int64_t task, int64_t tasks) {
    const Mask *mask = arguments;
    int64_t number = mask->numbers[task];
    if (number < 0) return;
    float *logits = row_of(mask->logits, task);
    for (int64_t first = 0; first < mask->vocab; first += LANES) {
        Words word = (Words){0} + (mask->bits[number * mask->words + first / 32] >> first % 32);
        Ints allowed = (word >> (Words)lane_numbers() & 1) != 0;
        Floats kept = load_some(logits + first, mask->vocab - first, 0.0f);
        store_some(logits + first, mask->vocab - first, choose(allowed, kept, splat(-INFINITY)));
    }
}

KERNEL(mask, Mask, mask_count, mask_run);
