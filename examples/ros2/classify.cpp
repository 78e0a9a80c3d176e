// Usage: classify < FRAME.rgb
#include <iostream>
#include <iterator>

#include "classifier.hpp"

int main() try {
    std::cout << Classifier()({std::istreambuf_iterator<char>(std::cin), {}}) << '\n';
} catch (const std::runtime_error &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
