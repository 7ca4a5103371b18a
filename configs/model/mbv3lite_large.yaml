# @package _global_
model:
  _target_: safetrain.recipes.edgeai_mbv3lite.network.mobilenetv3_lite
  variant: large
  num_classes: ${if_demo:6,1000}
  bn_momentum: ${if_demo:0.1,0.01}
  inplace_dropout: ${as_reported}

# Only Large x1 was published with the long schedule and the strong augmentation.
data:
  augmentation:
    auto_augment: true
    erasing: 0.2
trainer:
  max_epochs: ${if_demo:-1,600}
