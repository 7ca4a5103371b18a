# @package _global_
model:
  _target_: safetrain.recipes.edgeai_mbv3lite.network.mobilenetv3_lite
  variant: x2r
  num_classes: ${if_demo:6,1000}
  bn_momentum: ${if_demo:0.1,0.01}
  inplace_dropout: ${as_reported}
