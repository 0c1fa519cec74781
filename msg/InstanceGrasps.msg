# The grasps on one instance of the object.

# The same index as Region.instance. The grasps are on the first region with this index.
uint32 instance
# In descending order of score.
Grasp[] grasps
# Why no grasp is feasible. Empty if there are grasps.
string why_no_grasp
