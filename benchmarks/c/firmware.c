/* A whole program for a Cortex-M4, as QEMU's board mps2-an386 has it. It acts on the observations
 * that QEMU has put at CASES, prints each action's bits, and then the most stack that it used. */
#include "policy.h"

#define CASES ((const uint32_t *)0x20100000) /* their number, and then the observations */
#define PAINT 0xdeadbeefu
enum { PRINT = 4, EXIT = 0x18, STACK_WORDS = 4096 };

extern uint32_t stack_top[], data_start[], data_end[], data_source[], bss_end[];

static void call_host(uint32_t operation, uintptr_t argument) {
    __asm__ volatile("mov r0, %0; mov r1, %1; bkpt 0xab" ::"r"(operation), "r"(argument)
                     : "r0", "r1", "memory");
}

static void print(uint32_t word) {
    char text[10] = "00000000\n";
    for (int n = 7; n >= 0; n--, word >>= 4) text[n] = "0123456789abcdef"[word & 15];
    call_host(PRINT, (uintptr_t)text);
}

__attribute__((noinline)) static void act_on_cases(void) {
    const float *observation = (const float *)(CASES + 1);
    for (uint32_t n = 0; n < CASES[0]; n++, observation += POLICY_OBSERVATION_SIZE) {
        float action[POLICY_ACTION_SIZE];
        uint32_t bits;
        if (policy_act(observation, NULL, action)) return;
        for (int j = 0; j < POLICY_ACTION_SIZE; j++) memcpy(&bits, action + j, 4), print(bits);
    }
}

void reset(void) {
    volatile uint32_t *const lowest = (uint32_t *)((uintptr_t)stack_top - 4 * STACK_WORDS);
    const size_t data = (size_t)(data_end - data_start), all = (size_t)(bss_end - data_start);
    uint32_t unused = 0;
    for (size_t n = 0; n < all; n++) data_start[n] = n < data ? data_source[n] : 0;
    *(volatile uint32_t *)0xe000ed88 |= 0xfu << 20; /* switch the floating-point unit on */
    for (int n = 0; n < STACK_WORDS - 32; n++) lowest[n] = PAINT;
    act_on_cases();
    while (lowest[unused] == PAINT) unused++;
    print(4 * (STACK_WORDS - unused));
    call_host(EXIT, 0x20026);
}

__attribute__((used, section(".vectors"))) static const struct {
    uint32_t *stack;
    void (*start)(void);
} vectors = {stack_top, reset};
