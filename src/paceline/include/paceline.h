/* paceline.h: runs a trained Paceline policy. MIT licence.
 *
 * C99 or C++, with no dependency but libm. It allocates nothing and has no global state, so
 * threads may share a policy if each has its own paceline_step.
 *
 *     const paceline_sizes sizes = {4, 1, 2, 0, 0};
 *     const paceline_policy *policy;
 *     if (paceline_load(&policy, bytes, size, &sizes)) ...
 *
 *     float work[1024], action[1];
 *     paceline_step step = {observation, NULL, NULL, 0, NULL, work, 1024};
 *     if (paceline_act(policy, &step, action)) ...
 */
#ifndef PACELINE_H
#define PACELINE_H

#include <float.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define PACELINE_FORMAT 1 /* of a policy's bytes */

/* Functions return 0, or one of these. One that fails leaves its results, and any memory, alone. */
enum {
    PACELINE_BAD_OBSERVATION = 1,
    PACELINE_NO_LEGAL_ACTION,
    PACELINE_BAD_ARGUMENT,
    PACELINE_TOO_LITTLE_WORK,
    PACELINE_NOT_A_POLICY,
    PACELINE_OTHER_FORMAT,
    PACELINE_DAMAGED,
    PACELINE_MISALIGNED,
    PACELINE_OTHER_SIZES
};

/* The lengths of the arrays that a policy reads and writes. */
typedef struct {
    uint32_t observation; /* for the candidates model, of the context alone */
    uint32_t action;
    uint32_t mask;   /* all choices of all branches; 0 for candidates, which have one a row */
    uint32_t memory; /* 0 unless the model is recurrent */
    uint32_t row;    /* of one candidate; 0 unless the model is `candidates` */
} paceline_sizes;

/* The start of a policy's bytes. Its elements, layers, inputs and numbers follow, in that order. */
typedef struct {
    uint32_t magic, format, size, checksum; /* the checksum is the CRC-32 of all that follows it */
    uint64_t version;
    paceline_sizes sizes;
    uint32_t work_size; /* how many floats of working memory a step needs */
    uint32_t features, widest, outputs, distribution, layer_count, input_count, number_count;
    float noise_exponent, epsilon, sharpness;
} paceline_policy;

/* What a policy acts on. Set what does not apply to NULL or 0. */
typedef struct {
    const float *observation;  /* raw; for candidates, the context and then the rows */
    const unsigned char *mask; /* not 0 for each legal choice; NULL if all are legal */
    float *memory;             /* recurrent state, which acting moves on; zeros at the start */
    size_t rows;               /* how many candidates the observation has */
    float *scores;             /* room for `rows` floats, where paceline_act leaves their scores */
    float *work;               /* working memory, whose content does not matter */
    size_t work_size;          /* its number of floats: at least the policy's work_size */
} paceline_step;

/* Checks `size` bytes, and if they are sound, points `*policy` at them. They are not copied, so
 * they must stay as they are while in use, at an address that is a multiple of 8. A policy whose
 * sizes differ from `expected` is refused. With NULL there, read policy->sizes before you act. */
static inline int paceline_load(const paceline_policy **policy, const void *bytes, size_t size,
                                const paceline_sizes *expected);

/* Writes the likeliest action, in the units of the action space. */
static inline int paceline_act(const paceline_policy *policy, const paceline_step *step,
                               float *action);

/* Samples an action from the stream `*random`, which may begin at any number. If `random` is NULL,
 * it takes the likeliest. The last two may be NULL, and are what a server learns from. `sample` is
 * the action before it is scaled and clipped. For controls, the probability is its density. */
static inline int paceline_sample(const paceline_policy *policy, const paceline_step *step,
                                  uint64_t *random, float *action, float *sample,
                                  float *log_probability);

/* Writes the probability of each choice, laid out like the mask. Memory does not move on. For
 * candidates, `probabilities` may be the step's `scores`. */
static inline int paceline_probabilities(const paceline_policy *policy, const paceline_step *step,
                                         float *probabilities);

/* The next number of a random stream, strictly between 0 and 1. */
static inline double paceline_uniform(uint64_t *random);

/* Says what a function's result means. */
static inline const char *paceline_explain(int result) {
    switch (result) {
    case 0: return "Success.";
    case PACELINE_BAD_OBSERVATION:
        return "The observation or memory has a number that is not finite, is far too large, or "
               "is none of a discrete part's values.";
    case PACELINE_NO_LEGAL_ACTION: return "The mask forbids every action, or there are no rows.";
    case PACELINE_BAD_ARGUMENT: return "An array that is needed is NULL, or rows is above 2^24.";
    case PACELINE_TOO_LITTLE_WORK: return "The step's work_size is below the policy's.";
    case PACELINE_NOT_A_POLICY: return "The bytes are no policy. Export one with --format bin.";
    case PACELINE_OTHER_FORMAT: return "The policy needs the paceline.h of its own Paceline.";
    case PACELINE_DAMAGED: return "The policy is cut off or damaged. Fetch or export it again.";
    case PACELINE_MISALIGNED: return "The policy's address must be a multiple of 8.";
    case PACELINE_OTHER_SIZES: return "The policy has other sizes than the program expects.";
    default: return "This is not a result of paceline.h.";
    }
}

/* ==== The rest is internal. First, the tables of a policy. ==== */

#define PACELINE_MAGIC 0x4c434150u /* "PACL", on a little-endian machine */
#define PACELINE_MOST 0x1000000u   /* 2^24: floats hold whole numbers exactly up to here */

enum { PACELINE_CATEGORICAL_GAUSSIAN, PACELINE_SQUASHED_GAUSSIAN, PACELINE_EPSILON_GREEDY,
       PACELINE_INVERSE_GAP };
/* Only the candidates model has networks other than the actor. */
enum { PACELINE_ACTOR, PACELINE_ROW_ENCODER, PACELINE_SUMMARY, PACELINE_BASELINE };
enum { PACELINE_DENSE, PACELINE_LAYER_NORM, PACELINE_LSTM, PACELINE_GRID_CONVOLUTION };
enum { PACELINE_LINEAR, PACELINE_RELU, PACELINE_TANH };
enum { PACELINE_NUMBERS, PACELINE_ONE_HOT, PACELINE_CATEGORY };

/* One number of the action. Its value is centre + spread * sample, clipped to low and high. */
typedef struct {
    double centre, spread, low, high, log_std;
    uint32_t choices; /* 0 for a control; 1 for a choice among candidates, however many */
    uint32_t rounds;  /* whether the value is a whole number */
} paceline_element;

typedef struct {
    uint32_t network, kind, activation, inputs, outputs;
    uint32_t offset; /* of its weights, among the numbers */
    /* For a convolution: from `first` on, its inputs are a grid [planes][height][width][depth]. */
    uint32_t first, planes, height, width, depth, filters, side;
} paceline_layer;

/* A stretch of `width` features: so many numbers of the observation, or one of them as one-hot. */
typedef struct {
    uint32_t kind, width;
    int32_t lowest; /* the value that the first of the one-hot features stands for */
} paceline_input;

static inline const paceline_element *paceline_elements(const paceline_policy *policy) {
    return (const paceline_element *)(const void *)(policy + 1);
}

static inline const paceline_layer *paceline_layers(const paceline_policy *policy) {
    return (const paceline_layer *)(const void *)(paceline_elements(policy) + policy->sizes.action);
}

static inline const paceline_input *paceline_inputs(const paceline_policy *policy) {
    return (const paceline_input *)(const void *)(paceline_layers(policy) + policy->layer_count);
}

/* The features' shifts, scales and limits; the weights that break ties of rows; then the layers. */
static inline const float *paceline_numbers(const paceline_policy *policy) {
    return (const float *)(const void *)(paceline_inputs(policy) + policy->input_count);
}

/* How many numbers a network gives, or 0 if it has no layers. */
static inline uint32_t paceline_width(const paceline_policy *policy, uint32_t network) {
    const paceline_layer *layers = paceline_layers(policy);
    uint32_t width = 0;
    for (uint32_t n = 0; n < policy->layer_count; n++)
        if (layers[n].network == network) width = layers[n].outputs;
    return width;
}

/* These two read the bits, since -ffast-math would remove a call of isfinite. */
static inline int paceline_all_finite(const float *values, size_t count) {
    int finite = 1;
    for (size_t n = 0; n < count; n++) {
        uint32_t bits;
        memcpy(&bits, values + n, sizeof bits);
        finite &= (bits & 0x7f800000u) != 0x7f800000u;
    }
    return finite;
}

static inline int paceline_within(const double *value, double limit) {
    uint64_t bits;
    memcpy(&bits, value, sizeof bits);
    return (bits >> 52 & 0x7ff) != 0x7ff && fabs(*value) <= limit;
}

/* ==== Loading. What passes here cannot make a later call leave its arrays. ==== */

static inline uint32_t paceline_checksum(const unsigned char *bytes, size_t size) {
    uint32_t crc = 0xffffffffu;
    for (size_t n = 0; n < size; n++) {
        crc ^= bytes[n];
        for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (crc & 1 ? 0xedb88320u : 0);
    }
    return ~crc;
}

static inline int paceline_inputs_fit(const paceline_policy *policy) {
    const paceline_input *input = paceline_inputs(policy);
    uint64_t values = 0, features = policy->sizes.row;
    for (uint32_t n = 0; n < policy->input_count; n++, input++) {
        if (input->kind > PACELINE_CATEGORY || input->width > PACELINE_MOST) return 0;
        if (input->lowest < -(int32_t)PACELINE_MOST || input->lowest > (int32_t)PACELINE_MOST)
            return 0;
        values += input->kind == PACELINE_NUMBERS ? input->width : 1;
        features += input->width;
    }
    return values == policy->sizes.observation && features == policy->features &&
           3 * features + policy->sizes.row <= policy->number_count;
}

/* A product that stops growing once it is too large for any array, and so never wraps round. */
static inline uint64_t paceline_times(uint64_t a, uint32_t b) { return a >> 32 ? a : a * b; }

/* How many weights a convolution has, or 0 if its grid does not fit its inputs and outputs. */
static inline uint64_t paceline_grid_weights(const paceline_layer *layer) {
    const uint64_t cells = paceline_times(layer->height, layer->width);
    const uint64_t read = paceline_times(paceline_times(cells, layer->planes), layer->depth);
    const uint64_t written = paceline_times(cells, layer->filters);
    uint64_t window = paceline_times(layer->planes, layer->depth);
    window = paceline_times(paceline_times(window, layer->side), layer->side);
    if (!read || (read | written | window) >> 32 || layer->side % 2 == 0 ||
        layer->first + read > layer->inputs || layer->inputs - read + written != layer->outputs)
        return 0;
    return paceline_times(window + 1, layer->filters);
}

static inline int paceline_layer_fits(const paceline_policy *policy, const paceline_layer *layer) {
    uint64_t inputs = layer->inputs, outputs = layer->outputs, weights;
    switch (layer->kind) {
    case PACELINE_DENSE: weights = (inputs + 1) * outputs; break;
    case PACELINE_LAYER_NORM:
        if (inputs != outputs) return 0;
        weights = 2 * outputs;
        break;
    case PACELINE_LSTM:
        if (policy->sizes.memory != 2 * outputs || policy->sizes.row) return 0;
        inputs += outputs;
        outputs *= 4;
        weights = (inputs + 1) * outputs;
        break;
    case PACELINE_GRID_CONVOLUTION:
        weights = paceline_grid_weights(layer);
        if (!weights || policy->sizes.row) return 0;
        break;
    default: return 0;
    }
    return outputs && inputs <= policy->widest && outputs <= policy->widest &&
           layer->offset + weights <= policy->number_count && layer->activation <= PACELINE_TANH;
}

static inline int paceline_layers_fit(const paceline_policy *policy) {
    const paceline_layer *layer = paceline_layers(policy);
    const paceline_sizes *sizes = &policy->sizes;
    const uint64_t encoded = sizes->row ? paceline_width(policy, PACELINE_ROW_ENCODER) : 0;
    uint64_t widths[4]; /* for each network, what its next layer must read */
    uint32_t lstms = 0;
    widths[PACELINE_ACTOR] = sizes->row ? encoded : policy->features;
    widths[PACELINE_ROW_ENCODER] = policy->features;
    widths[PACELINE_SUMMARY] = encoded;
    widths[PACELINE_BASELINE] = encoded + 1 + policy->features - sizes->row;
    for (uint32_t n = 0; n < policy->layer_count; n++, layer++) {
        if (layer->network > (sizes->row ? 3u : 0u) || layer->inputs != widths[layer->network] ||
            !paceline_layer_fits(policy, layer))
            return 0;
        widths[layer->network] = layer->outputs;
        lstms += layer->kind == PACELINE_LSTM;
    }
    if (sizes->row && (!encoded || widths[PACELINE_SUMMARY] != encoded)) return 0;
    return lstms == (sizes->memory ? 1u : 0u) && policy->features <= policy->widest &&
           widths[PACELINE_ACTOR] == policy->outputs &&
           2 * (uint64_t)policy->widest + sizes->memory + sizes->action + 3 * encoded <=
               policy->work_size;
}

static inline int paceline_action_fits(const paceline_policy *policy) {
    const paceline_element *element = paceline_elements(policy);
    const paceline_sizes *sizes = &policy->sizes;
    uint64_t choices = 0, controls = 0, combinations = 1;
    for (uint32_t n = 0; n < sizes->action; n++, element++) {
        if (!paceline_within(&element->centre, DBL_MAX) ||
            !paceline_within(&element->spread, DBL_MAX) ||
            !paceline_within(&element->low, (double)FLT_MAX) ||
            !paceline_within(&element->high, (double)FLT_MAX) ||
            !paceline_within(&element->log_std, 50) || element->low > element->high ||
            element->choices > PACELINE_MOST)
            return 0;
        choices += element->choices;
        controls += !element->choices;
        if (element->choices && combinations <= UINT32_MAX) combinations *= element->choices;
    }
    if (sizes->row ? sizes->mask || sizes->action != 1 || choices != 1 || policy->outputs != 1
                   : sizes->mask != choices || !sizes->action)
        return 0;
    switch (policy->distribution) {
    case PACELINE_CATEGORICAL_GAUSSIAN: return policy->outputs == choices + controls;
    case PACELINE_SQUASHED_GAUSSIAN: return !choices && policy->outputs == 2 * controls;
    case PACELINE_EPSILON_GREEDY:
    case PACELINE_INVERSE_GAP:
        return !controls &&
               (policy->outputs == choices || policy->outputs == choices + combinations);
    default: return 0;
    }
}

static inline int paceline_numbers_fit(const paceline_policy *policy) {
    return paceline_all_finite(paceline_numbers(policy), policy->number_count) &&
           paceline_all_finite(&policy->noise_exponent, 1) && policy->noise_exponent >= 0 &&
           policy->noise_exponent <= 2 && paceline_all_finite(&policy->epsilon, 1) &&
           policy->epsilon >= 0 && policy->epsilon <= 1 &&
           paceline_all_finite(&policy->sharpness, 1) && policy->sharpness >= 0;
}

static inline int paceline_load(const paceline_policy **policy, const void *bytes, size_t size,
                                const paceline_sizes *expected) {
    const size_t unchecked = offsetof(paceline_policy, version);
    const paceline_policy *head;
    uint32_t magic = 0;
    if (!policy || !bytes) return PACELINE_BAD_ARGUMENT;
    if (size >= sizeof magic) memcpy(&magic, bytes, sizeof magic);
    if (magic != PACELINE_MAGIC) return PACELINE_NOT_A_POLICY;
    if ((uintptr_t)bytes % 8) return PACELINE_MISALIGNED;
    if (size < sizeof *head) return PACELINE_DAMAGED;
    head = (const paceline_policy *)bytes;
    if (head->format != PACELINE_FORMAT) return PACELINE_OTHER_FORMAT;
    if (head->size != size ||
        size != sizeof *head + (uint64_t)head->sizes.action * sizeof(paceline_element) +
                    (uint64_t)head->layer_count * sizeof(paceline_layer) +
                    (uint64_t)head->input_count * sizeof(paceline_input) +
                    (uint64_t)head->number_count * sizeof(float) ||
        head->checksum !=
            paceline_checksum((const unsigned char *)bytes + unchecked, size - unchecked) ||
        !paceline_inputs_fit(head) || !paceline_layers_fit(head) || !paceline_action_fits(head) ||
        !paceline_numbers_fit(head))
        return PACELINE_DAMAGED;
    if (expected && memcmp(expected, &head->sizes, sizeof *expected)) return PACELINE_OTHER_SIZES;
    *policy = head;
    return 0;
}

/* ==== Arithmetic. From libm, these three would bring errno into paceline_act, which on a
 * microcontroller can take 1 kB of RAM. Each is more exact than a float. ==== */

#define PACELINE_LOG_2 0.6931471805599453

/* Heron's method, from a guess that halves the exponent. */
static inline float paceline_root(float x) {
    uint32_t bits;
    float guess;
    double root;
    memcpy(&bits, &x, sizeof bits);
    bits = (bits >> 1) + 0x1fc00000u;
    memcpy(&guess, &bits, sizeof guess);
    root = (double)guess;
    for (int n = 0; n < 3; n++) root = (root + (double)x / root) / 2;
    return (float)root;
}

/* For x of 1 or more: halve it to near 1, and sum the series of 2 artanh((x - 1) / (x + 1)). */
static inline float paceline_log(double x) {
    double halvings = 0, ratio, sum = 0;
    for (; x > 1.5; x /= 2) halvings++;
    ratio = (x - 1) / (x + 1);
    for (int n = 13; n > 0; n -= 2) sum = sum * ratio * ratio + 2.0 / n;
    return (float)(halvings * PACELINE_LOG_2 + sum * ratio);
}

/* The tanh of a control, whose error the action's range would magnify. It takes a Pade approximant
 * at x / 32, and doubles the argument five times. */
static inline float paceline_squash(float x) {
    const double y = (double)(x > 10 ? 10 : x < -10 ? -10 : x) / 32, square = y * y;
    double value = y * (945 + square * (105 + square)) / (945 + square * (420 + square * 15));
    for (int n = 0; n < 5; n++) value = 2 * value / (1 + value * value);
    return (float)value;
}

/* ==== Layers. They add in the order of Python's kernels, so that the two round alike. ==== */

#ifdef FP_FAST_FMAF
#define PACELINE_MULTIPLY_ADD(a, b, c) fmaf(a, b, c)
#else
#define PACELINE_MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#endif

/* A ratio of polynomials that is as exact as a float. Unlike calls of tanhf, it vectorises. */
static inline void paceline_tanh(float *values, size_t count) {
    for (size_t n = 0; n < count; n++) values[n] = values[n] > 8 ? 8 : values[n];
    for (size_t n = 0; n < count; n++) values[n] = values[n] < -8 ? -8 : values[n];
    for (size_t n = 0; n < count; n++) {
        const float square = values[n] * values[n];
        float above = PACELINE_MULTIPLY_ADD(1.5292439e-08f, square, 2.1939109e-05f);
        float below = PACELINE_MULTIPLY_ADD(8.54768559e-07f, square, 0.000341571711f);
        above = PACELINE_MULTIPLY_ADD(above, square, 0.00357431241f);
        below = PACELINE_MULTIPLY_ADD(below, square, 0.0261748004f);
        above = PACELINE_MULTIPLY_ADD(above, square, 0.134467946f);
        below = PACELINE_MULTIPLY_ADD(below, square, 0.467801239f);
        above = PACELINE_MULTIPLY_ADD(above, square, 1.0f);
        below = PACELINE_MULTIPLY_ADD(below, square, 1.0f);
        values[n] = values[n] * above / below;
    }
}

static inline void paceline_sigmoid(float *values, size_t count) {
    for (size_t n = 0; n < count; n++) values[n] *= 0.5f;
    paceline_tanh(values, count);
    for (size_t n = 0; n < count; n++) values[n] = PACELINE_MULTIPLY_ADD(values[n], 0.5f, 0.5f);
}

/* The weights are [input][output], and then the biases. Outputs are summed in blocks of a fixed
 * size, which a compiler can keep in vector registers. */
#define PACELINE_SUM_BLOCKS_OF(size)                                                    \
    for (; outputs - done >= size; done += size) {                                      \
        const float *line = weights + done;                                             \
        float sums[size];                                                               \
        for (size_t j = 0; j < size; j++) sums[j] = line[inputs * outputs + j];         \
        for (size_t i = 0; i < inputs; i++, line += outputs)                            \
            for (size_t j = 0; j < size; j++)                                           \
                sums[j] = PACELINE_MULTIPLY_ADD(line[j], x[i], sums[j]);                \
        for (size_t j = 0; j < size; j++) y[done + j] = sums[j];                        \
    }

static inline void paceline_dense(const float *weights, const float *x, size_t inputs, float *y,
                                  size_t outputs) {
    size_t done = 0;
    PACELINE_SUM_BLOCKS_OF(64)
    PACELINE_SUM_BLOCKS_OF(16)
    PACELINE_SUM_BLOCKS_OF(4)
    PACELINE_SUM_BLOCKS_OF(1)
}

/* The weights are the gains, and then the biases. */
static inline void paceline_layer_norm(const float *weights, const float *x, float *y,
                                       size_t width) {
    const float share = 1 / (float)width;
    float mean = 0, squares = 0, scale;
    for (size_t j = 0; j < width; j++) mean += x[j] * share;
    for (size_t j = 0; j < width; j++) squares += (x[j] - mean) * (x[j] - mean);
    scale = 1 / paceline_root(squares * share + 1e-5f);
    for (size_t j = 0; j < width; j++)
        y[j] = weights[j] * ((x[j] - mean) * scale) + weights[width + j];
}

/* The weights are [plane][row][column][depth][filter], and then the biases. The grid becomes
 * [height][width][filter], after a ReLU, and the inputs on both sides of it pass through. */
static inline void paceline_convolve(const paceline_layer *layer, const float *weights,
                                     const float *x, float *y) {
    const size_t height = layer->height, width = layer->width, depth = layer->depth;
    const size_t filters = layer->filters, side = layer->side, lines = layer->planes * side;
    const float *grid = x + layer->first, *end = x + layer->inputs;
    while (x < grid) *y++ = *x++;
    for (size_t cell = 0; cell < height * width; cell++, y += filters) {
        const float *weight = weights;
        for (size_t f = 0; f < filters; f++) y[f] = weights[lines * side * depth * filters + f];
        for (size_t tap = 0; tap < lines * side; tap++, weight += depth * filters) {
            /* Above the grid and to its left, these wrap round to very large numbers. */
            const size_t row = cell / width + tap / side % side - side / 2;
            const size_t column = cell % width + tap % side - side / 2;
            if (row >= height || column >= width) continue;
            x = grid + ((tap / side / side * height + row) * width + column) * depth;
            for (size_t d = 0; d < depth; d++) {
                const float value = x[d], *line = weight + d * filters;
                for (size_t f = 0; f < filters; f++)
                    y[f] = PACELINE_MULTIPLY_ADD(line[f], value, y[f]);
            }
        }
        for (size_t f = 0; f < filters; f++) y[f] = y[f] < 0 ? 0 : y[f];
    }
    for (x = grid + layer->planes * height * width * depth; x < end;) *y++ = *x++;
}

/* The gates (input, forget, cell, output) are one dense layer, which reads the input and then the
 * last output. `memory` is the last output and then the cell, and is replaced by the next. */
static inline void paceline_lstm(const float *weights, float *x, size_t inputs, float *y,
                                 size_t width, float *memory) {
    float *cell = memory + width;
    memcpy(x + inputs, memory, width * sizeof *x);
    paceline_dense(weights, x, inputs + width, y, 4 * width);
    paceline_sigmoid(y, 2 * width);
    paceline_tanh(y + 2 * width, width);
    paceline_sigmoid(y + 3 * width, width);
    for (size_t j = 0; j < width; j++)
        cell[j] = PACELINE_MULTIPLY_ADD(y[j], y[2 * width + j], y[width + j] * cell[j]);
    memcpy(y, cell, width * sizeof *y);
    paceline_tanh(y, width);
    for (size_t j = 0; j < width; j++) memory[j] = y[j] *= y[3 * width + j];
}

/* ==== Networks. A step's work holds two lines of `widest` floats, between which the layers pass
 * their results; the next memory; the best action; and for candidates, what pools the rows. ==== */

static inline float *paceline_next_memory(const paceline_policy *policy, float *work) {
    return work + 2 * (size_t)policy->widest;
}

static inline float *paceline_best(const paceline_policy *policy, float *work) {
    return paceline_next_memory(policy, work) + policy->sizes.memory;
}

/* paceline_convolve, or NULL for a policy without convolutions, so that its program is smaller. */
typedef void (*paceline_convolver)(const paceline_layer *, const float *, const float *, float *);

/* Runs a network on the input at the start of `work`, and returns where its output is. */
static inline float *paceline_run(const paceline_policy *policy, uint32_t network, float *work,
                                  paceline_convolver convolve) {
    const paceline_layer *layer = paceline_layers(policy);
    float *x = work, *memory = paceline_next_memory(policy, work);
    for (uint32_t n = 0; n < policy->layer_count; n++, layer++) {
        const float *weights = paceline_numbers(policy) + layer->offset;
        const size_t outputs = layer->outputs;
        float *y = x == work ? work + policy->widest : work;
        if (layer->network != network) continue;
        switch (layer->kind) {
        case PACELINE_DENSE: paceline_dense(weights, x, layer->inputs, y, outputs); break;
        case PACELINE_LAYER_NORM: paceline_layer_norm(weights, x, y, outputs); break;
        case PACELINE_GRID_CONVOLUTION: convolve(layer, weights, x, y); break;
        default: paceline_lstm(weights, x, layer->inputs, y, outputs, memory);
        }
        if (layer->activation == PACELINE_TANH) paceline_tanh(y, outputs);
        if (layer->activation == PACELINE_RELU)
            for (size_t j = 0; j < outputs; j++) y[j] = y[j] < 0 ? 0 : y[j];
        x = y;
    }
    return x;
}

/* Writes the standardised features of the context and, unless it is NULL, of a row. */
static inline int paceline_read(const paceline_policy *policy, const float *values,
                                const float *row, float *features) {
    const paceline_input *input = paceline_inputs(policy);
    const float *shift = paceline_numbers(policy), *scale = shift + policy->features;
    const float *limit = scale + policy->features;
    size_t count = 0;
    if (!paceline_all_finite(values, policy->sizes.observation)) return PACELINE_BAD_OBSERVATION;
    for (uint32_t n = 0; n < policy->input_count; n++, input++) {
        if (input->kind == PACELINE_NUMBERS) {
            for (uint32_t j = 0; j < input->width; j++) features[count++] = *values++;
        } else { /* a category that the log never had is -1, and a blend of all the others */
            const float value = *values++;
            const int unknown = input->kind == PACELINE_CATEGORY && value == -1;
            int found = unknown;
            for (int32_t j = 0; j < (int32_t)input->width; j++) {
                const int hot = value == (float)(input->lowest + j);
                features[count++] = unknown ? 1 / (float)input->width : (float)hot;
                found |= hot;
            }
            if (!found) return PACELINE_BAD_OBSERVATION;
        }
    }
    if (row && !paceline_all_finite(row, policy->sizes.row)) return PACELINE_BAD_OBSERVATION;
    for (uint32_t j = 0; row && j < policy->sizes.row; j++) features[count++] = row[j];
    for (size_t j = 0; j < count; j++) {
        const float scaled = (features[j] - shift[j]) * scale[j];
        features[j] = scaled > limit[j] ? limit[j] : scaled < -limit[j] ? -limit[j] : scaled;
    }
    return 0;
}

static inline int paceline_is_legal(const paceline_step *step, size_t choice) {
    return !step->mask || step->mask[choice];
}

static inline const float *paceline_row(const paceline_policy *policy, const paceline_step *step,
                                        size_t row) {
    return step->observation + policy->sizes.observation + row * policy->sizes.row;
}

/* Writes the mean of the legal rows' encodings, and counts those rows. The sums are doubles, so
 * that the rows' order leaves no trace. They are copied in and out, since `work` holds floats. */
static inline int paceline_pool(const paceline_policy *policy, const paceline_step *step,
                                size_t width, float *means, size_t *legal) {
    float *sums = means + width;
    double sum;
    memset(sums, 0, width * sizeof sum);
    for (size_t row = 0; row < step->rows; row++) {
        const float *encoded;
        if (!paceline_is_legal(step, row)) continue;
        if (paceline_read(policy, step->observation, paceline_row(policy, step, row), step->work))
            return PACELINE_BAD_OBSERVATION;
        encoded = paceline_run(policy, PACELINE_ROW_ENCODER, step->work, NULL);
        for (size_t j = 0; j < width; j++) {
            memcpy(&sum, sums + 2 * j, sizeof sum);
            sum += (double)encoded[j];
            memcpy(sums + 2 * j, &sum, sizeof sum);
        }
        ++*legal;
    }
    for (size_t j = 0; j < width; j++) {
        memcpy(&sum, sums + 2 * j, sizeof sum);
        means[j] = (float)(sum * (1 / (double)*legal));
    }
    return 0;
}

/* A row's score is actor(encoded + summary(mean)) + baseline(mean, log(1 + rows), context). Each
 * row is encoded twice, so that the working memory does not depend on their number. */
static inline int paceline_score_rows(const paceline_policy *policy, const paceline_step *step) {
    const size_t width = paceline_width(policy, PACELINE_ROW_ENCODER);
    const size_t bytes = width * sizeof(float);
    float *work = step->work, *pooled = paceline_best(policy, work) + 1, baseline = 0;
    size_t legal = 0;
    if (paceline_pool(policy, step, width, pooled, &legal)) return PACELINE_BAD_OBSERVATION;
    if (paceline_width(policy, PACELINE_BASELINE)) {
        memcpy(work, pooled, bytes);
        work[width] = paceline_log(1 + (double)legal);
        paceline_read(policy, step->observation, NULL, work + width + 1);
        baseline = *paceline_run(policy, PACELINE_BASELINE, work, NULL);
    }
    memcpy(work, pooled, bytes);
    memcpy(pooled, paceline_run(policy, PACELINE_SUMMARY, work, NULL), bytes);
    for (size_t row = 0; row < step->rows; row++) {
        const float *encoded;
        step->scores[row] = -FLT_MAX;
        if (!paceline_is_legal(step, row)) continue;
        paceline_read(policy, step->observation, paceline_row(policy, step, row), work);
        encoded = paceline_run(policy, PACELINE_ROW_ENCODER, work, NULL);
        for (size_t j = 0; j < width; j++) work[j] = encoded[j] + pooled[j];
        step->scores[row] = baseline + *paceline_run(policy, PACELINE_ACTOR, work, NULL);
    }
    return 0;
}

/* ==== Choosing. A branch is an element of the action that has choices. The outputs are those of
 * every branch's choices, and then the controls' or, in a joint network, the combinations'. ==== */

static inline size_t paceline_choices(const paceline_policy *policy, const paceline_step *step,
                                      uint32_t element) {
    return policy->sizes.row ? step->rows : paceline_elements(policy)[element].choices;
}

static inline size_t paceline_count_legal(const paceline_step *step, size_t first, size_t count) {
    size_t legal = 0;
    for (size_t j = first; j < first + count; j++) legal += (size_t)paceline_is_legal(step, j);
    return legal;
}

static inline int paceline_is_joint(const paceline_policy *policy) {
    return policy->distribution >= PACELINE_EPSILON_GREEDY && !policy->sizes.row &&
           policy->outputs > policy->sizes.mask;
}

/* Rows with equal scores are told apart by their raw features, and not by their order. */
static inline int paceline_wins_tie(const paceline_policy *policy, const paceline_step *step,
                                    size_t row, size_t rival) {
    const float *weights = paceline_numbers(policy) + 3 * (size_t)policy->features;
    const float *own = paceline_row(policy, step, row), *other = paceline_row(policy, step, rival);
    double lead = 0;
    for (uint32_t j = 0; j < policy->sizes.row; j++)
        lead += ((double)own[j] - (double)other[j]) * (double)weights[j];
    return lead > 0;
}

/* An action's value is the sum of its choices' outputs and its combination's. The last branch
 * counts fastest among the combinations. `best` must hold a legal action already. */
static inline void paceline_choose_jointly(const paceline_policy *policy, const paceline_step *step,
                                           const float *outputs, float *best) {
    const paceline_element *elements = paceline_elements(policy);
    const uint32_t count = policy->outputs - policy->sizes.mask;
    float top = -FLT_MAX;
    for (uint32_t combination = 0; combination < count; combination++) {
        uint32_t first = 0, stride = count, rest = combination;
        float value = 0;
        int legal = 1;
        for (uint32_t n = 0; n < policy->sizes.action; first += elements[n++].choices) {
            stride /= elements[n].choices;
            value += outputs[first + rest / stride];
            legal &= paceline_is_legal(step, first + rest / stride);
            rest %= stride;
        }
        value += outputs[first + combination];
        if (!legal || value <= top) continue;
        top = value;
        rest = combination;
        for (uint32_t n = policy->sizes.action; n--; rest /= elements[n].choices)
            best[n] = (float)(rest % elements[n].choices);
    }
}

/* Writes the index of the best choice of each branch, and the mean of each control. */
static inline void paceline_choose_best(const paceline_policy *policy, const paceline_step *step,
                                        const float *outputs, float *best) {
    size_t first = 0, control = policy->sizes.mask;
    for (uint32_t n = 0; n < policy->sizes.action; n++) {
        const size_t end = first + paceline_choices(policy, step, n);
        size_t top = end;
        for (size_t j = first; j < end; j++)
            if (paceline_is_legal(step, j) &&
                (top == end || outputs[j] > outputs[top] ||
                 (policy->sizes.row && outputs[j] == outputs[top] &&
                  paceline_wins_tie(policy, step, j, top))))
                top = j;
        best[n] = end > first ? (float)(top - first) : outputs[control++];
        first = end;
    }
    if (paceline_is_joint(policy)) paceline_choose_jointly(policy, step, outputs, best);
}

/* Checks the step and runs the policy, which leaves the next memory and the best action in work. */
static inline int paceline_evaluate(const paceline_policy *policy, const paceline_step *step,
                                    paceline_convolver convolve, float **outputs) {
    const paceline_sizes *sizes;
    size_t first = 0;
    if (!policy || !step || !step->observation || !step->work) return PACELINE_BAD_ARGUMENT;
    sizes = &policy->sizes;
    if ((sizes->memory && !step->memory) ||
        (sizes->row && (!step->scores || step->rows > PACELINE_MOST)))
        return PACELINE_BAD_ARGUMENT;
    if (step->work_size < policy->work_size) return PACELINE_TOO_LITTLE_WORK;
    for (uint32_t n = 0; n < sizes->action; first += paceline_choices(policy, step, n++))
        if (paceline_elements(policy)[n].choices &&
            !paceline_count_legal(step, first, paceline_choices(policy, step, n)))
            return PACELINE_NO_LEGAL_ACTION;
    if (sizes->row) {
        if (paceline_score_rows(policy, step)) return PACELINE_BAD_OBSERVATION;
        *outputs = step->scores;
    } else {
        if (!paceline_all_finite(step->memory, sizes->memory) ||
            paceline_read(policy, step->observation, NULL, step->work))
            return PACELINE_BAD_OBSERVATION;
        for (uint32_t j = 0; j < sizes->memory; j++)
            paceline_next_memory(policy, step->work)[j] = step->memory[j];
        *outputs = paceline_run(policy, PACELINE_ACTOR, step->work, convolve);
    }
    if (!paceline_all_finite(*outputs, sizes->row ? step->rows : policy->outputs))
        return PACELINE_BAD_OBSERVATION; /* finite numbers can still overflow in the network */
    paceline_choose_best(policy, step, *outputs, paceline_best(policy, step->work));
    return 0;
}

/* Turns a sample into an action, in place, and moves the memory on. */
static inline void paceline_finish(const paceline_policy *policy, const paceline_step *step,
                                   float *action) {
    const paceline_element *element = paceline_elements(policy);
    for (uint32_t n = 0; n < policy->sizes.action; n++, element++) {
        double value = (double)action[n] * element->spread + element->centre;
        if (element->rounds) value = rint(value);
        value = value < element->high ? value : element->high;
        action[n] = (float)(value > element->low ? value : element->low);
    }
    for (uint32_t j = 0; j < policy->sizes.memory; j++)
        step->memory[j] = paceline_next_memory(policy, step->work)[j];
}

static inline int paceline_act_using(const paceline_policy *policy, const paceline_step *step,
                                     paceline_convolver convolve, float *action) {
    float *outputs = NULL;
    const int result =
        action ? paceline_evaluate(policy, step, convolve, &outputs) : PACELINE_BAD_ARGUMENT;
    if (result) return result;
    for (uint32_t n = 0; n < policy->sizes.action; n++) {
        action[n] = paceline_best(policy, step->work)[n];
        if (policy->distribution == PACELINE_SQUASHED_GAUSSIAN)
            action[n] = paceline_squash(action[n]);
    }
    paceline_finish(policy, step, action);
    return 0;
}

static inline int paceline_act(const paceline_policy *policy, const paceline_step *step,
                               float *action) {
    return paceline_act_using(policy, step, paceline_convolve, action);
}

/* ==== Probabilities and sampling. The random numbers are Python's, bit for bit. ==== */

/* Replaces the outputs of one branch, which begin at `first`, by each choice's share of the draws.
 * Returns the share that is left over, which goes to the best choice too. */
static inline double paceline_share_out(const paceline_policy *policy, const paceline_step *step,
                                        uint32_t branch, size_t first, float *outputs) {
    const float *best = paceline_best(policy, step->work), *joint = NULL;
    const size_t count = paceline_choices(policy, step, branch), top = (size_t)best[branch];
    const double legal = (double)paceline_count_legal(step, first, count);
    const double highest = (double)outputs[first + top], sharpness = (double)policy->sharpness;
    double total = 0, left = 1;
    size_t stride = 1;
    if (paceline_is_joint(policy)) { /* find the combinations in which the others choose best */
        size_t combination = 0;
        for (uint32_t n = 0; n < policy->sizes.action; n++) {
            const size_t choices = paceline_choices(policy, step, n);
            combination = combination * choices + (n == branch ? 0 : (size_t)best[n]);
            stride *= n > branch ? choices : 1;
        }
        joint = outputs + policy->sizes.mask + combination;
    }
    if (policy->distribution == PACELINE_CATEGORICAL_GAUSSIAN)
        for (size_t j = first; j < first + count; j++)
            total += paceline_is_legal(step, j) ? exp((double)outputs[j] - highest) : 0;
    for (size_t j = 0; j < count; j++) {
        double gap = highest - (double)outputs[first + j], share = (double)policy->epsilon / legal;
        if (joint) gap += (double)joint[top * stride] - (double)joint[j * stride];
        if (!paceline_is_legal(step, first + j))
            share = 0;
        else if (policy->distribution == PACELINE_CATEGORICAL_GAUSSIAN)
            share = exp(-gap) / total;
        else if (policy->distribution == PACELINE_INVERSE_GAP)
            share = j == top ? 0 : fmax(1 / (legal + sharpness * fmax(gap, 0)), share);
        outputs[first + j] = (float)share;
        left -= share;
    }
    return left;
}

static inline int paceline_probabilities(const paceline_policy *policy, const paceline_step *step,
                                         float *probabilities) {
    float *outputs = NULL;
    size_t first = 0;
    const int result = probabilities ? paceline_evaluate(policy, step, paceline_convolve, &outputs)
                                     : PACELINE_BAD_ARGUMENT;
    if (result) return result;
    for (uint32_t n = 0; n < policy->sizes.action; first += paceline_choices(policy, step, n++)) {
        if (paceline_elements(policy)[n].choices) {
            const double left = paceline_share_out(policy, step, n, first, outputs);
            outputs[first + (size_t)paceline_best(policy, step->work)[n]] += (float)left;
        }
    }
    memmove(probabilities, outputs, first * sizeof *outputs);
    return 0;
}

#define PACELINE_INCREMENT 0x9e3779b97f4a7c15ull
#define PACELINE_INVERSE_INCREMENT 0xf1de83e19937733dull /* their product is 1, modulo 2^64 */

static inline uint64_t paceline_scramble(uint64_t bits) {
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebull;
    return bits ^ (bits >> 31);
}

/* SplitMix64 (Steele, Lea and Flood, 2014). */
static inline double paceline_uniform(uint64_t *random) {
    *random += PACELINE_INCREMENT;
    return ((double)(paceline_scramble(*random) >> 12) + 0.5) / 4503599627370496.0;
}

static inline double paceline_normal(uint64_t *random) {
    const double radius = sqrt(-2 * log(paceline_uniform(random)));
    return radius * cos(6.283185307179586 * paceline_uniform(random));
}

/* A standard normal number, which with an exponent above 0 persists from step to step. It is then a
 * sum of terms, of which the k-th changes every 2^k steps. A step takes `draws` uniform numbers, so
 * the stream's state tells the step's number, and each term is a hash of that. */
static inline double paceline_noise(uint64_t *random, double exponent, uint64_t draws) {
    const uint64_t drawn = *random * PACELINE_INVERSE_INCREMENT;
    double total = 0, variance = 0, weight = 1;
    if (exponent <= 0) return paceline_normal(random);
    for (unsigned octave = 0; octave < 8; octave++) {
        const uint64_t key = (drawn / draws >> octave) * draws + drawn % draws;
        uint64_t stream = paceline_scramble(key * 8 + octave);
        total += weight * paceline_normal(&stream);
        variance += weight * weight;
        weight *= exp(PACELINE_LOG_2 * (exponent - 1) / 2);
    }
    *random += 2 * PACELINE_INCREMENT;
    return total / sqrt(variance);
}

/* These two write their part of the sample, and return its log-probability. */
static inline double paceline_draw_choices(const paceline_policy *policy, const paceline_step *step,
                                           uint64_t *random, float *outputs, float *sample) {
    double log_probability = 0;
    size_t first = 0;
    for (uint32_t n = 0; n < policy->sizes.action; first += paceline_choices(policy, step, n++)) {
        if (paceline_elements(policy)[n].choices) {
            const size_t count = paceline_choices(policy, step, n);
            const size_t top = (size_t)paceline_best(policy, step->work)[n];
            double chance = paceline_share_out(policy, step, n, first, outputs);
            double draw = random ? paceline_uniform(random) : 2;
            size_t choice = 0;
            while (choice < count && (draw -= (double)outputs[first + choice]) >= 0) choice++;
            choice = choice < count ? choice : top;
            sample[n] = (float)choice;
            chance = (choice == top ? chance : 0) + (double)outputs[first + choice];
            log_probability += log(fmin(chance, 1));
        }
    }
    return log_probability;
}

static inline double paceline_draw_controls(const paceline_policy *policy, uint64_t *random,
                                            const float *outputs, float *sample) {
    const paceline_element *elements = paceline_elements(policy);
    const int squashes = policy->distribution == PACELINE_SQUASHED_GAUSSIAN;
    const float *mean = outputs + policy->sizes.mask;
    double log_probability = 0;
    uint64_t draws = 0;
    for (uint32_t n = 0; n < policy->sizes.action; n++) draws += elements[n].choices ? 1u : 2u;
    for (uint32_t n = 0; n < policy->sizes.action; n++) {
        double log_std = elements[n].log_std, noise = 0, value;
        if (elements[n].choices) continue;
        if (squashes) log_std = fmin(fmax((double)mean[policy->sizes.action], -8), 2);
        if (random) noise = paceline_noise(random, (double)policy->noise_exponent, draws);
        value = (double)*mean++ + noise * exp(log_std);
        log_probability -= noise * noise / 2 + log_std + 0.9189385332046727; /* log sqrt(2 pi) */
        if (squashes) /* this is log(1 - tanh(value)^2), in a form that never overflows */
            log_probability -= 2 * (PACELINE_LOG_2 - fabs(value) - log1p(exp(-2 * fabs(value))));
        sample[n] = (float)(squashes ? tanh(value) : value);
    }
    return log_probability;
}

static inline int paceline_sample(const paceline_policy *policy, const paceline_step *step,
                                  uint64_t *random, float *action, float *sample,
                                  float *log_probability) {
    float *outputs = NULL;
    double logarithm;
    const int result = action ? paceline_evaluate(policy, step, paceline_convolve, &outputs)
                              : PACELINE_BAD_ARGUMENT;
    if (result) return result;
    logarithm = paceline_draw_choices(policy, step, random, outputs, action);
    logarithm += paceline_draw_controls(policy, random, outputs, action);
    if (sample) memcpy(sample, action, policy->sizes.action * sizeof *sample);
    if (log_probability) *log_probability = (float)logarithm;
    paceline_finish(policy, step, action);
    return 0;
}

#endif /* PACELINE_H */
