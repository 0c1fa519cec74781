# How the data sets' labels become part names. All of this file is model-labelled.

# Further names for a labelled part, by `object: part` or by `part`. A mask is a positive for its
# label and these names, and a negative for every name that never shares an entry with its label.
synonyms:
  handle: [handles, grip, hand grip]
  static handle: [handle, carrying handle, strap]
  telescopic handle: [handle, pull handle]
  "door: handle": [handles, knob, doorknob, door handle, lever, pull]
  "cabinet: handle": [handles, knob, knobs, door handle, pull]
  "drawer: handle": [handles, knob, knobs, drawer pull, pull]
  "refrigerator: handle": [handles, door handle]
  "oven: handle": [handles, door handle]
  "microwave: handle": [handles, door handle]
  "faucet: handle": [handles, knob, lever]
  "scissors: handle": [handles, grip, finger loops, finger holes, rings]
  "knife: handle": [handles, grip, hilt]
  blade: [blades, edge, cutting edge]
  blades: [blade, edge, cutting edge]
  tines: [prongs, teeth, head]
  head: [face]
  bowl: [scoop, head]
  inside: [interior, opening, cavity, mouth]
  interior: [inside]
  opening: [mouth, top]
  body: [side, sides, outside]
  "wine glass: body": [bowl]
  "wine glass: opening": [mouth, top, rim]
  stem: [stalk]
  cap: [lid, top, bottle cap]
  cork: [cap, stopper, top]
  lid: [cover]
  spout: [nozzle]
  seat: [seats, cushion]
  couch cushion: [seat, seats, cushion, cushions]
  sleeping surface: [mattress]
  bed frame: [frame]
  back: [backrest]
  armrest: [armrests, arm, arms]
  leg: [legs]
  wheel: [wheels]
  screen: [display]
  keyboard: [keys]
  touchpad: [trackpad]
  desktop: [tabletop, surface, top]
  shelves: [shelf]
  buttons: [button]
  knob: [knobs, dial]
  lampshade: [shade]
  switch toggle: [switch]
  lamp switch: [switch]

# UMD labels affordances. This is the part of each, by `object: action` or by `action`.
umd_parts:
  hold: handle
  cut with: blade
  fill: inside
  "ladle: fill": bowl
  pound with: head
  scoop with: bowl
  "trowel: scoop with": blade
  lift food with: blade
  wrap a hand around: body

# Object names that count as one class in cross-validation.
same_class:
  mug: cup
  shears: scissors
  mallet: hammer
  tenderizer: hammer
  ladle: spoon
  scoop: spoon
  trowel: shovel
  drawer: cabinet
  bed frame: bed
  monitor: television
  pot lid: cup lid

# RoboAfford-Eval's questions about a part, as an action and an object. Only evaluation uses them.
roboafford_requests:
  What part of a mug should be gripped to lift it?: [lift, mug]
  What part of a mug holds the liquid inside for drinking?: [contain, mug]
  Which part of the cup holds the liquid for drinking?: [contain, cup]
  Which part of the kettle holds the water for boiling?: [contain, kettle]
  Which part of the bowl can be filled with soup or salad?: [fill, bowl]
  Which part of the green can be twisted to open it?: [open, green can]
  Which part of the can should be twisted to open it?: [open, can]
  Which part of the yellow bottle can be removed to access its contents?: [open, yellow bottle]
  Which part of the bottle can be unscrewed to access its contents?: [unscrew, bottle]
  What part of a faucet should be turned to control the water flow?: [turn, faucet]
  What part of the kettle should be grasped to pour water?: [grasp, kettle]
  What part of a pan should be gripped to lift it safely?: [lift, pan]
  What part of a piano should be pressed to produce musical notes?: [press, piano]
  What part of a laptop should be pressed to type letters and numbers?: [type on, laptop]
