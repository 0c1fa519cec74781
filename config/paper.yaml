# The paper's recipe, exactly. It refuses only an empty mask.
/**:
  ros__parameters:
    preset: paper
    open_segmenter: ""
    features: ""
    outliner: ""
    matcher: ""
    part_head: ""
    confirm_object: false
    zoom: false
    object_threshold: 0.0
    min_object_area: 0.0
    soft_mask: false
    power: 0.75
    blur: 0.05
    min_confidence: 0.0
