# Hybrid Task Cascade with two composite Swin-B backbones on COCO (bigdetection's htc_cbv2_swin_base_adamw_20e_coco)
defaults:
  - base
  - data: coco
  - model: htc
  - optimizer: adamw
  - _self_

task:
  _target_: safetrain.recipes.htc.task.InstanceSegmentation
  network: ${model}
  optimizer: ${optimizer}
  pretrained: ${if_demo:random,swin_base_patch4_window7_224.ms_in22k}
  no_decay: [norm, relative_position_bias_table]
  schedule:
    _target_: safetrain.recipes.schedule.WarmupDecay
    warmup_steps: ${if_demo:20,500}
    decay_epochs: [16, 19]
    virtual_epochs: ${if_demo:20,null}

model:
  backbone:
    _target_: safetrain.recipes.htc.composite.DualSwin
    width: ${if_demo:16,128}
    depths: ${if_demo:[2,2,2,2],[2,2,18,2]}
    heads: ${if_demo:[1,2,4,8],[4,8,16,32]}
    drop_path: ${if_demo:0.05,0.3}
    checkpointing: true
  soft_nms: true

data:
  batch_size: 1
  train_long_side: ${if_demo:160,1600}
  train_short_sides: ${if_demo:[84,96],[400,1400]}
  test_size: ${if_demo:[128,96],[1600,1400]}

optimizer:
  lr: ${if_demo:2e-3,5e-5}  # published for one image on each of 8 GPUs
  weight_decay: 0.05

trainer:
  max_epochs: ${if_demo:-1,20}
  max_steps: ${if_demo:200,-1}
  sync_batchnorm: true  # only the 4conv head has any
