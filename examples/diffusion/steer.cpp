// Usage: steer [SEED [LOG]]
#include <cstdio>
#include <cstdlib>
#include <random>

#include "policy.h"

constexpr int kSteps = 10, kHorizon = POLICY_ACT_SAMPLE_SIZE / 2;
constexpr int kPlans = 7, kMovesPerPlan = 8;  // it plans again before it has used all of a plan
constexpr float kMetresPerAction = 0.05f;

struct Plan { float moves[kHorizon][2]; };

// Sees once, and then turns the noise in `plan` into moves. What it saw stays inside the model.
bool make_plan(policy_model *model, const float *position, Plan &plan) {
    const policy_see_inputs seen = {position};
    if (policy_see(model, &seen, nullptr)) return false;
    for (int step = 0; step < kSteps; step++) {
        const Plan sample = plan;  // an output may not overlap an input
        const float time = float(step) / kSteps;
        const policy_act_inputs given = {sample.moves[0], &time};
        const policy_act_outputs taken = {plan.moves[0]};
        if (policy_act(model, &given, &taken)) return false;
    }
    return true;
}

int main(int count, char **arguments) {
    std::FILE *log = count > 2 ? std::fopen(arguments[2], "wb") : nullptr;
    if (count > 2 && !log) return std::perror(arguments[2]), 1;
    policy_model *model = policy_open(1);
    if (!model || policy_self_test(model)) return std::fprintf(stderr, "%s\n", policy_error()), 1;

    std::mt19937 random(count > 1 ? std::atoi(arguments[1]) : 0);
    std::normal_distribution<float> normal;
    float position[2] = {0, -1};
    for (int number = 0; number < kPlans; number++) {
        struct { float position[2]; Plan noise, plan; } record = {{position[0], position[1]}, {}, {}};
        for (auto &move : record.noise.moves) move[0] = normal(random), move[1] = normal(random);
        record.plan = record.noise;
        if (!make_plan(model, position, record.plan)) return std::fprintf(stderr, "%s\n", policy_error()), 1;
        if (log) std::fwrite(&record, sizeof record, 1, log);
        // In a robot, this sends each move to the motors and reads the sensors.
        for (int move = 0; move < kMovesPerPlan; move++) {
            for (int axis = 0; axis < 2; axis++) position[axis] += kMetresPerAction * record.plan.moves[move][axis];
            std::printf("%.3f %.3f\n", position[0], position[1]);
        }
    }
    policy_close(model);
    if (log && std::fclose(log)) return std::perror(arguments[2]), 1;
}
