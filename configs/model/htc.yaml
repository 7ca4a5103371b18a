_target_: safetrain.recipes.htc.network.HybridTaskCascade
backbone: ???
num_classes: ${if_demo:3,80}
width: ${if_demo:24,256}
hidden_width: ${if_demo:128,1024}
head_depth: ${if_demo:2,4}
box_head: 2fc  # or 4conv_giou
semantic: true  # false leaves out the semantic head, and needs no stuff maps
inplace_sum: ${as_reported}
train_proposals: ${if_demo:100,2000}
test_proposals: ${if_demo:50,1000}
roi_samples: ${if_demo:32,512}
detections: ${if_demo:10,100}
soft_nms: false
