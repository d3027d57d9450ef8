/* A fuzzing target for paceline.h. It loads any bytes, and acts with those that are accepted.
 *
 * Every array has exactly the size that the policy declares, so AddressSanitizer sees any overrun.
 * With -DREPLAY it needs no libFuzzer: it reads inputs from stdin, each after its 32-bit length. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "paceline.h"

enum { ROWS = 3, MOST_FLOATS = 1 << 20 };
static size_t accepted, acted;

static float *floats(size_t count) { return (float *)calloc(count ? count : 1, sizeof(float)); }

static void check_action(const paceline_policy *policy, const float *action) {
    for (uint32_t n = 0; n < policy->sizes.action; n++) {
        const paceline_element *element = paceline_elements(policy) + n;
        assert(action[n] >= (float)element->low && action[n] <= (float)element->high);
    }
}

static void act_with(const paceline_policy *policy, uint64_t random) {
    const paceline_sizes sizes = policy->sizes;
    const size_t numbers = sizes.observation + (size_t)ROWS * sizes.row;
    const size_t choices = sizes.row ? (size_t)ROWS : sizes.mask;
    float *observation = floats(numbers), *action = floats(sizes.action), log_probability;
    float *sample = floats(sizes.action), *probabilities = floats(choices);
    unsigned char *mask = (unsigned char *)malloc(choices ? choices : 1);
    paceline_step step = {observation,  NULL, floats(sizes.memory), ROWS, floats(ROWS),
                          floats(policy->work_size), policy->work_size};
    for (int round = 0; round < 3; round++) {
        if (!paceline_act(policy, &step, action)) check_action(policy, action), acted++;
        if (!paceline_sample(policy, &step, &random, action, sample, &log_probability))
            check_action(policy, action);
        paceline_probabilities(policy, &step, probabilities);
        for (size_t n = 0; n < numbers; n++)
            observation[n] = (float)(paceline_uniform(&random) < 0.5) * (round ? 3e38f : 1);
        for (size_t n = 0; n < choices; n++) mask[n] = paceline_uniform(&random) < 0.8;
        step.mask = mask;
    }
    free(observation), free(action), free(sample), free(probabilities), free(mask);
    free(step.memory), free(step.scores), free(step.work);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    unsigned char *bytes = (unsigned char *)malloc(size ? size : 1);
    const paceline_policy *policy = NULL;
    memcpy(bytes, data, size);
    paceline_load(&policy, bytes, size, NULL);
    if (size >= sizeof *policy) { /* mend what an attacker would, to reach the checks behind it */
        paceline_policy *head = (paceline_policy *)bytes;
        head->size = (uint32_t)size;
        head->checksum = paceline_checksum(bytes + 16, size - 16);
        if (!paceline_load(&policy, bytes, size, NULL) && policy->work_size < MOST_FLOATS) {
            accepted++;
            act_with(policy, head->checksum);
        }
    }
    free(bytes);
    return 0;
}

#ifdef REPLAY
int main(void) {
    static uint8_t data[1 << 20];
    uint32_t size;
    while (fread(&size, sizeof size, 1, stdin) && fread(data, 1, size, stdin) == size)
        LLVMFuzzerTestOneInput(data, size);
    printf("%zu %zu\n", accepted, acted);
    return 0;
}
#endif
