"""What the ImageNet recipes share: class folders, the demo's images and the classification task."""
