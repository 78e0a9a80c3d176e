// Publishes on `class` the ImageNet class of each frame on `image_raw`.
#include <rclcpp/rclcpp.hpp>
#include <sensor_msgs/msg/image.hpp>
#include <std_msgs/msg/int32.hpp>

#include "classifier.hpp"

int main(int count, char **arguments) {
    rclcpp::init(count, arguments);
    Classifier classify;
    auto node = rclcpp::Node::make_shared("classifier");
    auto publisher = node->create_publisher<std_msgs::msg::Int32>("class", 10);
    auto on_frame = [&](sensor_msgs::msg::Image::ConstSharedPtr image) {
        if (image->encoding != "rgb8" || image->width != SQUEEZENET_DATA_0_WIDTH ||
            image->height != SQUEEZENET_DATA_0_HEIGHT || image->step != SQUEEZENET_DATA_0_STRIDE) {
            RCLCPP_ERROR_ONCE(node->get_logger(), "The frames are not of the format that IMAGES gives in CMakeLists.txt.");
            return;
        }
        std_msgs::msg::Int32 message;
        message.data = classify(image->data);
        publisher->publish(message);
    };
    auto subscription = node->create_subscription<sensor_msgs::msg::Image>("image_raw", rclcpp::SensorDataQoS(), on_frame);
    rclcpp::spin(node);
    rclcpp::shutdown();
}
