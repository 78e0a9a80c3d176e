#pragma once
#include <algorithm>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "squeezenet.h"

// Gives the ImageNet class that an RGB frame most likely shows.
class Classifier {
  public:
    Classifier() {
        if (!model_ || squeezenet_self_test(model_.get())) throw std::runtime_error(squeezenet_error());
    }

    int operator()(const std::vector<uint8_t> &frame) {
        if (frame.size() != SQUEEZENET_DATA_0_SIZE)  // the library cannot see how large an array is
            throw std::runtime_error("A frame must have " + std::to_string(SQUEEZENET_DATA_0_SIZE) + " bytes.");
        squeezenet_inputs inputs = {frame.data()};
        squeezenet_outputs outputs = {scores_};
        if (squeezenet_run(model_.get(), &inputs, &outputs)) throw std::runtime_error(squeezenet_error());
        return int(std::max_element(std::begin(scores_), std::end(scores_)) - scores_);
    }

  private:
    std::unique_ptr<squeezenet_model, void (*)(squeezenet_model *)> model_{squeezenet_open(0), squeezenet_close};
    float scores_[SQUEEZENET_SOFTMAXOUT_1_SIZE];
};
