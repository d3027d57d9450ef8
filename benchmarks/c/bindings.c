/* An exported policy.h as a shared library, with the same functions for every model. */
#include "policy.h"

#if defined(POLICY_ROW_SIZE)
#define CALL(name, ...) policy_##name##_with_rows(observation, mask, rows, scores, __VA_ARGS__)
#elif defined(POLICY_MEMORY_SIZE)
#define CALL(name, ...) policy_##name##_with_memory(observation, mask, memory, __VA_ARGS__)
#else
#define CALL(name, ...) policy_##name(observation, mask, __VA_ARGS__)
#endif
#define STEP \
    const float *observation, const unsigned char *mask, float *memory, size_t rows, float *scores
#define USE_STEP (void)observation, (void)mask, (void)memory, (void)rows, (void)scores

int act(STEP, float *action) { return USE_STEP, CALL(act, action); }

int sample(STEP, uint64_t *random, float *action, float *log_probability) {
    return USE_STEP, CALL(sample, random, action, log_probability);
}

#if defined(POLICY_ROW_SIZE) || POLICY_MASK_SIZE
int probabilities(STEP, float *results) { return USE_STEP, CALL(probabilities, results); }
#endif

const paceline_policy *model(void) { return policy_model(); }

int load(const paceline_policy **policy, const void *bytes, size_t size,
         const paceline_sizes *sizes) {
    return paceline_load(policy, bytes, size, sizes);
}

/* Samples from loaded bytes, which may be of any policy of the exported one's sizes. */
int sample_loaded(STEP, const paceline_policy *policy, uint64_t *random, float *action,
                  float *unscaled, float *log_probability) {
    float work[POLICY_WORK_SIZE];
    paceline_step step = {observation, mask, memory, rows, scores, work, POLICY_WORK_SIZE};
    return paceline_sample(policy, &step, random, action, unscaled, log_probability);
}
