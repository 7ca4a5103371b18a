"""MobileNetV3Lite on ImageNet."""
