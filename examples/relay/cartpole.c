/* A program in C that learns CartPole from a server. It acts by itself, and talks once an episode.
 *
 *     paceline serve --spaces-from CartPole-v1 --http-address 127.0.0.1:8080
 *     paceline header
 *     cc -O2 -I. examples/relay/cartpole.c -o cartpole -lcurl -lm
 *     ./cartpole http://127.0.0.1:8080
 */
#define _POSIX_C_SOURCE 200809L
#include <curl/curl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "paceline.h"

enum { SIDES = 3, LONGEST_EPISODE = 500, LATEST_EPISODES = 100 };
static const char *const SIDE_NAMES[SIDES] = {"released", "candidate", "latest"};
static const char *server;
static CURL *curl;

static void fail(const char *reason) { fprintf(stderr, "%s\n", reason), exit(1); }

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

/* POSTs the body, or GETs without one. Returns the reply, which the caller frees. Any request is
 * safe to send again, so this outlasts a restart of the server. */
static char *call(const char *route, const char *body, size_t *size) {
    char url[512], *reply;
    snprintf(url, sizeof url, "%s%s", server, route);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body);
    curl_easy_setopt(curl, CURLOPT_HTTPGET, body ? 0L : 1L);
    for (int tries = 0; tries < 30; tries++, sleep(1)) {
        FILE *stream = open_memstream(&reply, size);
        long status = 503;
        curl_easy_setopt(curl, CURLOPT_WRITEDATA, stream);
        if (!curl_easy_perform(curl)) curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
        fclose(stream);
        if (status == 200) return reply;
        if (status != 503) fail(reply);
        free(reply);
    }
    return fail("The server does not answer."), NULL;
}

/* The text after a key of the server's reply, which is flat JSON without spaces. */
static const char *after(const char *reply, const char *key) {
    const char *found = strstr(reply, key);
    return found ? found + strlen(key) : (fail(reply), "");
}

/* Makes sure that a side has this version, or a newer one. The swap is that of one pointer. */
static const paceline_policy *policy_of(int side, long long version) {
    static const paceline_sizes sizes = {.observation = 4, .action = 1, .mask = 2};
    static const paceline_policy *policies[SIDES];
    if (!policies[side] || (long long)policies[side]->version != version) {
        char route[64], *bytes;
        void *earlier = (void *)policies[side];
        size_t size;
        snprintf(route, sizeof route, "/v1/policy?side=%s", SIDE_NAMES[side]);
        bytes = call(route, NULL, &size);
        const int result = paceline_load(&policies[side], bytes, size, &sizes);
        if (result) fail(paceline_explain(result));
        free(earlier);
    }
    return policies[side];
}

/* Gymnasium's CartPole-v1. Returns whether the pole has fallen, or the cart has left the track. */
static int move(float *x, float action) {
    const float sine = sinf(x[2]), cosine = cosf(x[2]);
    const float push = ((action > 0 ? 10.0f : -10.0f) + 0.05f * x[3] * x[3] * sine) / 1.1f;
    const float turn = (9.8f * sine - cosine * push) / (0.5f * (4.0f / 3 - cosine * cosine / 11));
    x[0] += 0.02f * x[1], x[1] += 0.02f * (push - 0.05f * turn * cosine / 1.1f);
    x[2] += 0.02f * x[3], x[3] += 0.02f * turn;
    return fabsf(x[0]) > 2.4f || fabsf(x[2]) > 0.20944f;
}

static void write_observation(FILE *json, const float *x) {
    fprintf(json, "{\"observation\":[%.9g,%.9g,%.9g,%.9g]", x[0], x[1], x[2], x[3]);
}

/* Plays one episode, writes its steps and its ending as JSON, and returns its total reward. */
static int play(const paceline_policy *policy, uint64_t *random, FILE *json) {
    float x[4], work[4096], action, sample, log_probability;
    paceline_step step = {.observation = x, .work = work, .work_size = 4096};
    int steps = 0, fallen = 0;
    for (int n = 0; n < 4; n++) x[n] = (float)(0.1 * paceline_uniform(random) - 0.05);
    fputs("\"steps\":[", json);
    while (!fallen && steps < LONGEST_EPISODE) {
        int result = paceline_sample(policy, &step, random, &action, &sample, &log_probability);
        if (result) fail(paceline_explain(result));
        if (steps++) fputc(',', json);
        write_observation(json, x);
        fprintf(json, ",\"sample\":[%.9g],\"log_probability\":%.9g,\"version\":%llu,\"reward\":1}",
                sample, log_probability, (unsigned long long)policy->version);
        fallen = move(x, action);
    }
    fprintf(json, "],\"ending\":\"%s\",\"final\":", fallen ? "terminated" : "truncated");
    write_observation(json, x);
    fputc('}', json);
    return steps;
}

int main(int count, char **words) {
    uint64_t random = (uint64_t)time(NULL) << 22 ^ (uint64_t)getpid();
    int totals[LATEST_EPISODES] = {0}, sum = 0, played = 0;
    char client[32], hello[48], *body, *reply;
    size_t size;
    server = count > 1 ? words[1] : "http://127.0.0.1:8080";
    curl = curl_easy_init();
    struct curl_slist *headers = curl_slist_append(NULL, "Content-Type: application/json");
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, getenv("PACELINE_TOKEN"));
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, 30L);

    snprintf(client, sizeof client, "\"client\":\"%llx\"", (unsigned long long)random);
    snprintf(hello, sizeof hello, "{%s}", client);
    reply = call("/v1/exchange", hello, &size);
    for (int episode = 1; sum < 490 * LATEST_EPISODES && !strstr(reply, "finished"); episode++) {
        /* Draw a side by its share. Without a canary, the released policy has it all. */
        double share[SIDES], lot = paceline_uniform(&random), began = now();
        long long version[SIDES], trial = atoll(after(reply, "\"trial\":"));
        int side = SIDES - 1;
        sscanf(after(reply, "\"shares\":"), "[%lf,%lf,%lf", share, share + 1, share + 2);
        sscanf(after(reply, "\"versions\":"), "[%lld,%lld,%lld", version, version + 1, version + 2);
        while (side && (lot -= share[side]) >= 0) side--;

        FILE *json = open_memstream(&body, &size);
        fprintf(json, "{%s,\"sequence\":%d,", client, episode);
        fprintf(json, "\"episodes\":[{\"episode\":%d,", episode);
        const int total = play(policy_of(side, version[side]), &random, json);
        fprintf(json, "}],\"trial\":%lld,\"scores\":[{\"side\":\"%s\",\"total\":%d,\"age\":%f}]}",
                trial, SIDE_NAMES[side], total, now() - began);
        fclose(json);
        do { /* while the learner is behind, the server does not take the steps */
            free(reply);
            reply = call("/v1/exchange", body, &size);
        } while (strstr(reply, "\"intake\":\"full\"") && !sleep(1));
        free(body);

        if (side) continue; /* the rest only measures the release */
        sum += total - totals[played % LATEST_EPISODES];
        totals[played++ % LATEST_EPISODES] = total;
        if (played % LATEST_EPISODES == 0)
            printf("Version %lld: %d\n", version[0], sum / LATEST_EPISODES), fflush(stdout);
    }
    printf("The release's latest episodes lasted %d steps on average.\n", sum / LATEST_EPISODES);
    return 0;
}
