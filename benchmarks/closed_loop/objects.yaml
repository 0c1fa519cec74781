# Each key is a directory of mujoco_scanned_objects (capitalized) or of YCB_Dataset.
# `handle` is model-labelled: its axis as x0, y0, x1, y1 in the mesh's frame, in metres. An object
# without one may be held anywhere. An object without `action` is never a target. `preposition`
# marks a destination for other objects. The masses are YCB's, or estimates.
#
# `tuning` has every object that YCB-Video shows, since other stages were fitted on its frames.
tuning:
  ACE_Coffee_Mug_Kristen_16_oz_cup: {name: mug, mass_kg: 0.35, action: hold, handle: [0.027, 0, 0.07, 0]}
  Cole_Hardware_Hammer_Black: {name: mallet, mass_kg: 0.45, action: hold, handle: [-0.15, -0.009, 0.08, -0.009]}
  phillips_screwdriver: {name: screwdriver, mass_kg: 0.097, action: hold, handle: [-0.045, 0, 0.058, 0.052]}
  spatula: {name: spatula, mass_kg: 0.052, action: hold, handle: [-0.185, -0.044, 0.015, -0.1]}
  power_drill: {name: drill, mass_kg: 0.895, action: hold, handle: [-0.025, 0.05, -0.01, -0.045]}
  scissors: {name: scissors, mass_kg: 0.082, action: hold, handle: [0.02, 0.025, -0.002, -0.07]}
  banana: {name: banana, mass_kg: 0.066, action: pick up}
  lemon: {name: lemon, mass_kg: 0.029, action: pick up}
  mustard_bottle: {name: mustard bottle, mass_kg: 0.603, action: pick up}
  tomato_soup_can: {name: can, mass_kg: 0.349, action: pick up}
  Schleich_Lion_Action_Figure: {name: toy lion, mass_kg: 0.08, action: pick up}
  Room_Essentials_Bowl_Turquiose: {name: bowl, mass_kg: 0.15, action: pick up, preposition: in}
  Threshold_Salad_Plate_Square_Rim_Porcelain: {name: plate, mass_kg: 0.5, preposition: "on"}
held_out:
  Cole_Hardware_Mug_Classic_Blue: {name: mug, mass_kg: 0.4, action: hold, handle: [0.043, 0.005, 0.09, 0.007]}
  Room_Essentials_Mug_White_Yellow: {name: mug, mass_kg: 0.35, action: hold, handle: [0.031, 0.008, 0.075, 0.017]}
  Threshold_Porcelain_Coffee_Mug_All_Over_Bead_White: {name: mug, mass_kg: 0.33, action: hold, handle: [-0.03, -0.001, -0.072, -0.001]}
  hammer: {name: hammer, mass_kg: 0.665, action: hold, handle: [-0.07, 0.095, 0.04, -0.19]}
  Craftsman_Grip_Screwdriver_Phillips_Cushion: {name: screwdriver, mass_kg: 0.13, action: hold, handle: [0.015, 0.005, 0.135, 0.005]}
  flat_screwdriver: {name: screwdriver, mass_kg: 0.098, action: hold, handle: [-0.015, 0.014, 0.066, -0.066]}
  OXO_Cookie_Spatula: {name: spatula, mass_kg: 0.06, action: hold, handle: [-0.125, -0.001, 0.03, -0.001]}
  Chefmate_8_Frypan: {name: frying pan, mass_kg: 0.4, action: hold, handle: [0.03, 0.008, 0.182, 0.009]}
  knife: {name: knife, mass_kg: 0.031, action: hold, handle: [-0.015, -0.028, 0.092, -0.028]}
  Diamond_Visions_Scissors_Red: {name: scissors, mass_kg: 0.06, action: hold, handle: [0.01, 0, 0.024, 0.105]}
  pear: {name: pear, mass_kg: 0.049, action: pick up}
  strawberry: {name: strawberry, mass_kg: 0.018, action: pick up}
  tennis_ball: {name: tennis ball, mass_kg: 0.058, action: pick up}
  rubiks_cube: {name: cube, mass_kg: 0.094, action: pick up}
  Schleich_African_Black_Rhino: {name: toy rhino, mass_kg: 0.13, action: pick up}
  Shurtape_Tape_Purple_CP28: {name: roll of tape, mass_kg: 0.2, action: pick up}
  Threshold_Bead_Cereal_Bowl_White: {name: bowl, mass_kg: 0.4, action: pick up, preposition: in}
  Room_Essentials_Salad_Plate_Turquoise: {name: plate, mass_kg: 0.2, preposition: "on"}
