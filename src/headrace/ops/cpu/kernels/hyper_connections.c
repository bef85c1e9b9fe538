// Hyper-connections between residual streams. A task is one token.
#include "elementwise.h"

typedef struct {
    int64_t tokens;
    int64_t width;
    int64_t count;  // of streams
    Rows streams;
    Rows shares;  // for each source a row of targets: first the block's output, then each stream
} Streams;

typedef struct {
    Streams of;
    Rows x;
    Rows blank;
    Rows logits;
    int64_t logit_count;
    const float *scales;
    const float *bias;
    double norm_eps;
    double eps;
    int64_t rounds;
} Collapse;

INLINE float exponential_of(float x) { return exponential(splat(x))[0]; }
INLINE float sigmoid(float x) { return sigmoids(splat(x))[0]; }

// Divides each line of a square by its sum. Lines begin `apart` from each other, and their elements `step`.
static void balance(float *square, int64_t side, int64_t apart, int64_t step, float eps) {
    for (float *line = square; line < square + side * apart; line += apart) {
        float sum = 0;
        for (int64_t at = 0; at < side; at++) sum += line[at * step];
        for (int64_t at = 0; at < side; at++) line[at * step] /= sum + eps;
    }
}

static void find_moves(float *moves, const float *logits, int64_t side, int64_t rounds, float eps) {
    for (int64_t first = 0; first < side * side; first += side) {
        float peak = logits[first];
        for (int64_t at = first; at < first + side; at++) peak = logits[at] > peak ? logits[at] : peak;
        for (int64_t at = first; at < first + side; at++) moves[at] = exponential_of(logits[at] - peak);
    }
    balance(moves, side, side, 1, 0);
    for (int64_t at = 0; at < side * side; at++) moves[at] += eps;
    for (int64_t round = 0; round < rounds; round++) {
        if (round) balance(moves, side, side, 1, eps);
        balance(moves, side, 1, side, eps);
    }
}

static int64_t streams_count(const void *arguments, int64_t threads) { return ((const Streams *)arguments)->tokens; }

static void collapse_run(const void *arguments, int64_t token, int64_t tasks) {
    const Collapse *collapse = arguments;
    int64_t count = collapse->of.count, width = collapse->of.width;
    const float *streams = row_of(collapse->of.streams, token);
    float *logits = row_of(collapse->logits, token), *x = row_of(collapse->x, token);
    float gain = inverse_root_mean_square(streams, count * width, collapse->norm_eps);
    for (int64_t at = 0; at < collapse->logit_count; at++) {
        logits[at] = logits[at] * gain * collapse->scales[smaller(at / count, 2)] + collapse->bias[at];
    }
    memset(x, 0, 4 * width);
    memset(row_of(collapse->blank, token), 0, 4 * width);
    for (int64_t stream = 0; stream < count; stream++) {
        float weight = sigmoid(logits[stream]) + (float)collapse->eps;
        for (int64_t column = 0; column < width; column++) x[column] += weight * streams[stream * width + column];
    }
    if (collapse->logit_count == count) return;
    float *shares = row_of(collapse->of.shares, token);
    for (int64_t stream = 0; stream < count; stream++) shares[stream] = 2 * sigmoid(logits[count + stream]);
    find_moves(shares + count, logits + 2 * count, count, collapse->rounds, collapse->eps);
}

const Kernel collapse_streams = {streams_count, collapse_run};

typedef struct {
    Streams of;
    Rows output;
} Mix;

static void mix_run(const void *arguments, int64_t token, int64_t tasks) {
    const Mix *mix = arguments;
    int64_t count = mix->of.count, width = mix->of.width;
    float *streams = row_of(mix->of.streams, token), *shares = row_of(mix->of.shares, token);
    for (int64_t column = 0; column < width; column += LANES) {
        Floats sources[count + 1];
        sources[0] = load_some(row_of(mix->output, token) + column, width - column, 0.0f);
        for (int64_t stream = 0; stream < count; stream++) {
            sources[stream + 1] = load_some(streams + stream * width + column, width - column, 0.0f);
        }
        for (int64_t target = 0; target < count; target++) {
            Floats sum = splat(0.0f);
            for (int64_t source = 0; source <= count; source++) sum += sources[source] * shares[source * count + target];
            store_some(streams + target * width + column, width - column, sum);
        }
    }
}

const Kernel mix_streams = {streams_count, mix_run};
