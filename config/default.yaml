# TokAG for robot scenes. Its values are the settings' own defaults: see docs/settings.md.
/**:
  ros__parameters:
    preset: default
