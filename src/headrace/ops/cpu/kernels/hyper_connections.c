// Hyper-connections, before and after a block. A task is one token.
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
} Pre;

INLINE float exponential_of(float x) { return exponential(splat(x))[0]; }
INLINE float sigmoid(float x) { return sigmoids(splat(x))[0]; }

// A Sinkhorn step: divides each line of a square by its sum.
// Lines begin `apart` from each other, and their elements `step`.
static void normalize_lines(float *square, int64_t side, int64_t apart, int64_t step, float eps) {
    for (float *line = square; line < square + side * apart; line += apart) {
        float sum = 0;
        for (int64_t at = 0; at < side; at++) sum += line[at * step];
        for (int64_t at = 0; at < side; at++) line[at * step] /= sum + eps;
    }
}

static void sinkhorn(float *mixing, const float *logits, int64_t side, int64_t rounds, float eps) {
    for (int64_t first = 0; first < side * side; first += side) {
        float peak = logits[first];
        for (int64_t at = first; at < first + side; at++) peak = logits[at] > peak ? logits[at] : peak;
        for (int64_t at = first; at < first + side; at++) mixing[at] = exponential_of(logits[at] - peak);
    }
    normalize_lines(mixing, side, side, 1, 0);
    for (int64_t at = 0; at < side * side; at++) mixing[at] += eps;
    for (int64_t round = 0; round < rounds; round++) {
        if (round) normalize_lines(mixing, side, side, 1, eps);
        normalize_lines(mixing, side, 1, side, eps);
    }
}

static int64_t streams_count(const void *arguments, int64_t threads) { return ((const Streams *)arguments)->tokens; }

static void pre_run(const void *arguments, int64_t token, int64_t tasks) {
    const Pre *pre = arguments;
    int64_t count = pre->of.count, width = pre->of.width;
    const float *streams = row_of(pre->of.streams, token);
    float *logits = row_of(pre->logits, token), *x = row_of(pre->x, token);
    float gain = inverse_root_mean_square(streams, count * width, pre->norm_eps);
    for (int64_t at = 0; at < pre->logit_count; at++) {
        logits[at] = logits[at] * gain * pre->scales[smaller(at / count, 2)] + pre->bias[at];
    }
    memset(x, 0, 4 * width);
    memset(row_of(pre->blank, token), 0, 4 * width);
    for (int64_t stream = 0; stream < count; stream++) {
        float weight = sigmoid(logits[stream]) + (float)pre->eps;
        for (int64_t column = 0; column < width; column++) x[column] += weight * streams[stream * width + column];
    }
    if (pre->logit_count == count) return;
    float *shares = row_of(pre->of.shares, token);
    for (int64_t stream = 0; stream < count; stream++) shares[stream] = 2 * sigmoid(logits[count + stream]);
    sinkhorn(shares + count, logits + 2 * count, count, pre->rounds, pre->eps);
}

KERNEL(hyper_connections_pre, Pre, streams_count, pre_run);

typedef struct {
    Streams of;
    Rows output;
} Post;

static void post_run(const void *arguments, int64_t token, int64_t tasks) {
    const Post *post = arguments;
    int64_t count = post->of.count, width = post->of.width;
    float *streams = row_of(post->of.streams, token), *shares = row_of(post->of.shares, token);
    for (int64_t column = 0; column < width; column += LANES) {
        Floats sources[count + 1];
        sources[0] = load_some(row_of(post->output, token) + column, width - column, 0.0f);
        for (int64_t stream = 0; stream < count; stream++) {
            sources[stream + 1] = load_some(streams + stream * width + column, width - column, 0.0f);
        }
        for (int64_t target = 0; target < count; target++) {
            Floats sum = splat(0.0f);
            for (int64_t source = 0; source <= count; source++) {
                sum += sources[source] * shares[source * count + target];
            }
            store_some(streams + target * width + column, width - column, sum);
        }
    }
}

KERNEL(hyper_connections_post, Post, streams_count, post_run);
