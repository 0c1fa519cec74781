# Small models, for laptops, the demo and CI.
/**:
  ros__parameters:
    preset: cpu
    vlm: HuggingFaceTB/SmolVLM-500M-Instruct
    segmenter: google/owlvit-base-patch32
    open_segmenter: ""
    cpu_int8: true
    # SmolVLM's graphs have not run on a GPU.
    cuda_graphs: false
    # So low a threshold is safe only with the matcher and the confirmation.
    object_threshold: 0.01
    max_instances: 2
    min_image_size: 384
    max_image_size: 384
    system_prompt: ""
    questions: ["Which part of the {object} is used to {action}?"]
    name_candidates: 10
    layers: 50-87%
