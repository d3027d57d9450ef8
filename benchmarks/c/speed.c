/* Prints the nanoseconds of one policy_act. Each observation depends on the action before it, so
 * that calls cannot overlap in the processor, and none can be optimised away. */
#define _POSIX_C_SOURCE 199309L
#include <stdio.h>
#include <time.h>

#include "policy.h"

enum { CALLS = 100000, OBSERVATIONS = 256 };

int main(void) {
    static float observations[OBSERVATIONS][POLICY_OBSERVATION_SIZE];
    float action[POLICY_ACTION_SIZE] = {0};
    uint64_t random = 0;
    struct timespec start, end;
    for (int n = 0; n < OBSERVATIONS; n++)
        for (int j = 0; j < POLICY_OBSERVATION_SIZE; j++)
            observations[n][j] = (float)paceline_normal(&random);
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int n = 0; n < CALLS; n++)
        if (policy_act(observations[(n + (action[0] > 0)) % OBSERVATIONS], NULL, action)) return 1;
    clock_gettime(CLOCK_MONOTONIC, &end);
    end.tv_nsec += 1000000000 * (end.tv_sec - start.tv_sec);
    printf("%f\n", (double)(end.tv_nsec - start.tv_nsec) / CALLS);
    return 0;
}
